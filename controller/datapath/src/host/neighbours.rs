//! Asks the kernel to check a neighbour.

use std::io;
use std::net::IpAddr;

use nix::libc::{ENODEV, ENOENT, RTM_GETNEIGH, RTM_NEWNEIGH};
use rtnetlink::packet_core::Parseable;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use tidegate_common::InterfaceIndex;

use super::call::{self, Request};

/// Has the kernel ask again for a neighbour that it takes for reachable. An entry that somebody else keeps, as
/// an overlay or an EVPN daemon does, is left alone.
pub fn probe(device: InterfaceIndex, address: IpAddr) -> io::Result<()> {
    let mut message = NeighbourMessage::default();
    let (family, destination) = match address {
        IpAddr::V4(address) => (AddressFamily::Inet, NeighbourAddress::Inet(address)),
        IpAddr::V6(address) => (AddressFamily::Inet6, NeighbourAddress::Inet6(address)),
    };
    (message.header.family, message.header.ifindex) = (family, device.id);
    message.attributes.push(NeighbourAttribute::Destination(destination));
    let mut ask = || {
        let answers = call::route(&Request::of(RTM_GETNEIGH, 0, &message))?;
        if answers.iter().any(|bytes| NeighbourMessage::parse(bytes).is_ok_and(|entry| is_trusted(&entry))) {
            message.header.state = NeighbourState::Probe;
            call::route(&Request::of(RTM_NEWNEIGH, 0, &message))?;
        }
        io::Result::Ok(())
    };
    match ask() {
        Err(error) if matches!(error.raw_os_error(), Some(ENOENT | ENODEV)) => Ok(()),
        outcome => outcome,
    }
}

fn is_trusted(entry: &NeighbourMessage) -> bool {
    let is_managed = entry.attributes.iter().any(|it| matches!(it, NeighbourAttribute::ExtFlags(_)));
    entry.header.state == NeighbourState::Reachable
        && NeighbourFlags::Router.contains(entry.header.flags)
        && !is_managed
}
