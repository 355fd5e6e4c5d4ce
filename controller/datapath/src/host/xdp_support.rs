//! Asks a driver what it can do and what it offloads, without attaching anything.

use nix::libc::{CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_CMD_GETFAMILY, GENL_ID_CTRL, NLA_F_NESTED};
use tidegate_common::InterfaceIndex;

use super::call::{self, Request, attribute, attributes, find, find_text, text_attribute};

// From linux/netdev.h.
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_BASIC: u64 = 1;
pub(super) const NETDEV_XDP_ACT_REDIRECT: u64 = 2;
pub(super) const NETDEV_XDP_ACT_NDO_XMIT: u64 = 4;
const NETDEV_XDP_ACT_RX_SG: u64 = 32;
pub(super) const NETDEV_XDP_ACT_NDO_XMIT_SG: u64 = 64;

// From linux/ethtool_netlink.h.
const ETHTOOL_MSG_FEATURES_GET: u8 = 11;
const ETHTOOL_A_HEADER_DEV_INDEX: u16 = 1;
const ETHTOOL_A_FEATURES_HEADER: u16 = 1;
const ETHTOOL_A_FEATURES_WANTED: u16 = 3;
const ETHTOOL_A_FEATURES_ACTIVE: u16 = 4;
const ETHTOOL_A_BITSET_BITS: u16 = 3;
const ETHTOOL_A_BITSET_BIT_NAME: u16 = 2;

/// `None` if the kernel does not say. Linux does from 6.3 on.
pub(super) fn driver_has_xdp(index: InterfaceIndex) -> Option<bool> {
    Some(xdp_features(index)? & NETDEV_XDP_ACT_BASIC != 0)
}

/// Whether XDP can take a frame that spans several buffers.
pub(super) fn has_multi_buffer(index: InterfaceIndex) -> bool {
    xdp_features(index).is_some_and(|features| features & NETDEV_XDP_ACT_RX_SG != 0)
}

pub(super) fn xdp_features(index: InterfaceIndex) -> Option<u64> {
    let question = attribute(NETDEV_A_DEV_IFINDEX, index.id.to_ne_bytes());
    let device = ask(family("netdev")?, NETDEV_CMD_DEV_GET, &question)?;
    find(&device, NETDEV_A_DEV_XDP_FEATURES)?.try_into().ok().map(u64::from_ne_bytes)
}

/// Whether the card merges the segments that it receives, or would without XDP. `None` if the kernel does not say.
pub(super) fn coalesces(index: InterfaceIndex) -> Option<bool> {
    has_any(index, &["rx-gro-hw", "rx-lro"])
}

/// Whether it takes VLAN tags out of the frames that it receives.
pub(super) fn strips_tags(index: InterfaceIndex) -> Option<bool> {
    has_any(index, &["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"])
}

fn has_any(index: InterfaceIndex, offloads: &[&str]) -> Option<bool> {
    let device = attribute(ETHTOOL_A_HEADER_DEV_INDEX, index.id.to_ne_bytes());
    let question = attribute(ETHTOOL_A_FEATURES_HEADER | NLA_F_NESTED as u16, &device);
    let features = ask(family("ethtool")?, ETHTOOL_MSG_FEATURES_GET, &question)?;
    let sets = [ETHTOOL_A_FEATURES_WANTED, ETHTOOL_A_FEATURES_ACTIVE];
    let mut names = sets.into_iter().filter_map(|set| find(&features, set)).flat_map(names_in);
    Some(names.any(|name| offloads.contains(&name)))
}

fn names_in(set: &[u8]) -> impl Iterator<Item = &str> {
    let bits = attributes(find(set, ETHTOOL_A_BITSET_BITS).unwrap_or_default());
    bits.filter_map(|(_, bit)| find_text(bit, ETHTOOL_A_BITSET_BIT_NAME))
}

fn family(name: &str) -> Option<u16> {
    let question = text_attribute(CTRL_ATTR_FAMILY_NAME as u16, name);
    let family = ask(GENL_ID_CTRL as u16, CTRL_CMD_GETFAMILY as u8, &question)?;
    find(&family, CTRL_ATTR_FAMILY_ID as u16)?.try_into().ok().map(u16::from_ne_bytes)
}

/// Returns the attributes of the answer.
fn ask(family: u16, command: u8, attributes: &[u8]) -> Option<Vec<u8>> {
    // The command and its version.
    let header = [command, 1, 0, 0];
    let request = Request { kind: family, flags: 0, body: [&header, attributes].concat() };
    Some(call::generic(&request).ok()?.first()?.get(header.len()..)?.into())
}
