//! Names for the addresses and numbers in the kernel's tables.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use tidegate_common::{InterfaceIndex, RuleId};
use tidegate_core::Engine;
use tidegate_core::model::{Name, Protocol};

/// How many things one request may ask about, so that the sync loop is soon free again.
pub const BATCH: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Thing {
    PodAt(IpAddr),
    PodBehind(u32),
    /// With the protocol's name.
    Service(SocketAddr, String),
    Rule(u32),
}

pub(super) fn look_up(engine: &Engine, things: &[Thing]) -> Vec<Option<String>> {
    let name = |thing: &Thing| match thing {
        &Thing::PodAt(address) => engine.pod_at(address).map(Name::to_string),
        &Thing::PodBehind(id) => engine.pod_behind(InterfaceIndex { id }).map(Name::to_string),
        Thing::Service(address, protocol) => {
            let protocol = Protocol::ALL.into_iter().find(|known| known.as_str() == protocol)?;
            let (key, _) = engine.tables().frontend(address.ip(), address.port(), protocol)?;
            engine.service_of(&key).map(Name::to_string)
        }
        &Thing::Rule(id) => engine.rule(RuleId { id }).map(|rule| rule.to_string()),
    };
    things.iter().take(BATCH).map(name).collect()
}
