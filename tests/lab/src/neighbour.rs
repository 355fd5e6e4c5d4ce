//! A host on a link of its own to another: for second uplinks, and for clients behind a router.

use std::net::Ipv4Addr;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;

use crate::address::Range;
use crate::cluster::{EVERYWHERE, add_address, bring_up, notice_carrier, quiet_namespace, route};
use crate::tun::TunPair;
use crate::{Host, Netns};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cable {
    /// The neighbour's end is prepared to receive XDP frames.
    Veth,
    /// Without Ethernet headers.
    Tun,
}

/// Dropping it removes the link.
pub struct Neighbour {
    host: Host,
    _tun: Option<TunPair>,
}

impl Neighbour {
    /// Both ends are called `device`, and so is the neighbour. The first address of `range` goes to `router`,
    /// which is its default gateway, and it takes the second.
    pub fn new(router: &Arc<Netns>, device: &str, cable: Cable, range: Range) -> Result<Self> {
        let netns = quiet_namespace(false)?;
        let tun = match cable {
            Cable::Tun => Some(TunPair::new(device, [router.clone(), netns.clone()])?),
            Cable::Veth => {
                let path = netns.path();
                router.ip(&format!(
                    "link add {device} type veth peer name {device} netns {}",
                    path.display()
                ))?;
                netns.offloads(device, "gro on tx off")?;
                None
            }
        };
        router.ip_batch(&bring_up(device, Range(range.host(1), range.1)))?;
        netns.ip_batch(&bring_up(device, Range(range.host(2), range.1)))?;
        netns.ip_batch(&route(EVERYWHERE, range.host(1)))?;
        notice_carrier(router, device)?;
        Ok(Self { host: Host::start(device, netns, range.host(2))?, _tun: tun })
    }

    /// Gives it another address, with servers of its own.
    pub fn add_address(&self, name: &str, address: Ipv4Addr) -> Result<Host> {
        add_address(self, name, address)
    }
}

impl Deref for Neighbour {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        let _ = self.netns.ip(&format!("link delete {}", self.name));
    }
}
