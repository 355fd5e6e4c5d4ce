//! Turns direct server return on once a Service asks for it, and keeps the programs' list of nodes current.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use tidegate_core::Engine;
use tidegate_datapath::bpf::{Dsr, Stalled};

use super::devices::Devices;
use super::shared::Shared;
use crate::config::Options;

const KEY: &str = "direct server return";
const NO_ADDRESS: &str = "direct server return needs a Node object for each node, and none lists an address of this \
                          one: its clients get SNAT";
const TRANSFORMED: &str =
    "direct server return cannot pass IPsec or a route's `encap`: this node's clients get SNAT";
const MOST_NAMED: usize = 3;

pub struct DirectReturn {
    maps: Dsr,
    /// It stays so: other nodes may send here, whatever this one's flags and Services come to say.
    is_wanted: bool,
    is_due: bool,
    /// The addresses that it sends from.
    sources: Vec<IpAddr>,
}

impl DirectReturn {
    pub fn open(options: &Options) -> Result<Self> {
        let maps = Dsr::open(&options.folders.pin_dir)?;
        Ok(Self { is_wanted: maps.is_on()?, maps, is_due: true, sources: Vec::new() })
    }

    pub fn sources(&self) -> &[IpAddr] {
        &self.sources
    }

    pub fn want(&mut self) {
        self.is_due |= !self.is_wanted;
        self.is_wanted = true;
    }

    /// After a change of the Nodes or the network, and at each drift check.
    pub fn doubt(&mut self) {
        self.is_due = true;
    }

    pub fn follow(&mut self, options: &Options, engine: &Engine, devices: &mut Devices, shared: &Shared) {
        if !self.is_wanted || !std::mem::take(&mut self.is_due) {
            return;
        }
        shared.api.iter().for_each(|api| api.follow_all_nodes());
        let nodes =
            BTreeSet::from_iter(engine.peer_nodes().flat_map(|(_, node)| node.addresses.iter().copied()));
        // Until they have been listed, the last agent's stay.
        if nodes.is_empty() {
            return shared.problems.set(KEY, options.manifests.as_ref().map(|_| NO_ADDRESS.into()));
        }
        let topology = devices.topology();
        let is_transformed = topology.routing.transforms_packets();
        self.sources = topology.origin.sources.clone();
        self.sources.retain(|own| nodes.contains(own) && !is_transformed);
        let problem =
            match self.maps.turn_on(&nodes, &self.sources).and_then(|()| devices.programs().follow_dsr()) {
                Err(error) => Some(format!("{error:#}; retrying")),
                Ok(()) if is_transformed => Some(TRANSFORMED.into()),
                Ok(()) => self.sources.is_empty().then(|| NO_ADDRESS.into()),
            };
        shared.problems.set(KEY, problem);
    }
}

/// What a network that checks source addresses, or drops GRE, looks like from this node.
pub fn symptoms(Stalled { remote, local, .. }: Stalled) -> impl Iterator<Item = String> {
    let kinds = [
        (
            remote,
            "clients get no answer from",
            "policy may deny the clients' own addresses, or the network drop GRE, or replies with a Service's address",
        ),
        (
            local,
            "no client acknowledges",
            "the network may drop packets with a client's or a Service's address",
        ),
    ];
    kinds.into_iter().filter(|(backends, ..)| !backends.is_empty()).map(|(backends, symptom, cause)| {
        let named = Vec::from_iter(backends.iter().take(MOST_NAMED).map(IpAddr::to_string)).join(", ");
        let others = if backends.len() > MOST_NAMED { " and other backends" } else { "" };
        format!("under direct server return, {symptom} {named}{others}: {cause}. Let those pass, or use snat")
    })
}
