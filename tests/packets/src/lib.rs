//! The real programs on real maps, fed with crafted packets by `BPF_PROG_TEST_RUN`. Nothing is transmitted.

pub mod conversation;
pub mod craft;
pub mod inspect;
pub mod manifest;
mod rig;
mod yardsticks;

pub use rig::{Action, Device, Hook, Rig, Run};
pub use tidegate_common::Family;
pub use yardsticks::Yardsticks;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// A host with an address in each family. The IPv6 one is `fd00::` plus the IPv4 one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host(pub Ipv4Addr);

pub const NODE: Host = Host(Ipv4Addr::new(192, 0, 2, 1));
/// The next hop to everything that is not on this node.
pub const ROUTER: Host = Host(Ipv4Addr::new(192, 0, 2, 254));
pub const OUTSIDE: Host = Host(Ipv4Addr::new(198, 51, 100, 7));
/// The two local pods.
pub const CLIENT: Host = Host(Ipv4Addr::new(10, 1, 0, 2));
pub const SERVER: Host = Host(Ipv4Addr::new(10, 1, 0, 3));
/// A pod on another node.
pub const REMOTE: Host = Host(Ipv4Addr::new(10, 2, 0, 2));
pub const SERVICE: Host = Host(Ipv4Addr::new(10, 96, 0, 10));

impl Host {
    pub fn ip(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.0.into(),
            Family::V6 => Ipv6Addr::from(0xfd00 << 112 | u128::from(self.0.to_bits())).into(),
        }
    }

    pub fn ips(self) -> [IpAddr; 2] {
        Family::ALL.map(|family| self.ip(family))
    }

    pub fn at(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }
}
