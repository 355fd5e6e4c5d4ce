//! Asks a driver whether it can run XDP, without attaching anything. Linux answers from 6.3 on.

use std::io;

use nix::libc::{
    CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_CMD_GETFAMILY, GENL_ID_CTRL, NLM_F_REQUEST,
};
use rtnetlink::packet_core::NlasIterator;
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_GENERIC;
use tidegate_common::InterfaceIndex;

// From linux/netdev.h.
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_BASIC: u64 = 1;

/// Those of netlink and of generic netlink.
const HEADERS: usize = 20;

/// `None` if the kernel does not say.
pub fn driver_has_xdp(index: InterfaceIndex) -> Option<bool> {
    let socket = Socket::new(NETLINK_GENERIC).ok()?;
    let name = (CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0".as_slice());
    let family = ask(&socket, (GENL_ID_CTRL as u16, CTRL_CMD_GETFAMILY as u8), name).ok()?;
    let family = u16::from_ne_bytes(attribute(&family, CTRL_ATTR_FAMILY_ID as u16)?);
    let device =
        ask(&socket, (family, NETDEV_CMD_DEV_GET), (NETDEV_A_DEV_IFINDEX, &index.id.to_ne_bytes())).ok()?;
    Some(u64::from_ne_bytes(attribute(&device, NETDEV_A_DEV_XDP_FEATURES)?) & NETDEV_XDP_ACT_BASIC != 0)
}

/// Sends a command with one attribute, and returns the attributes of the answer.
fn ask(socket: &Socket, (family, command): (u16, u8), (kind, value): (u16, &[u8])) -> io::Result<Vec<u8>> {
    let attribute_length = 4 + value.len();
    let length = HEADERS + attribute_length.next_multiple_of(4);
    let mut request = Vec::from((length as u32).to_ne_bytes());
    request.extend([family, NLM_F_REQUEST as u16].map(u16::to_ne_bytes).as_flattened());
    // No sequence number and no port; then the command and its version.
    request.extend([0; 8].into_iter().chain([command, 1, 0, 0]));
    request.extend([attribute_length as u16, kind].map(u16::to_ne_bytes).as_flattened());
    request.extend(value);
    request.resize(length, 0);
    socket.send(&request, 0)?;

    let (answer, _) = socket.recv_from_full()?;
    let is_refusal = answer.get(4..6) != Some(&family.to_ne_bytes());
    Ok(answer.get(HEADERS..).filter(|_| !is_refusal).ok_or(io::ErrorKind::Unsupported)?.into())
}

fn attribute<const N: usize>(attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    NlasIterator::new(attributes)
        .map_while(Result::ok)
        .find(|found| found.kind() == kind)?
        .value()
        .try_into()
        .ok()
}
