//! What the kernel says of the hardware behind an uplink.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Context, Result};
use nix::libc::{IFLA_MASTER, IFLA_MAX_MTU, IFLA_MTU, IFLA_XDP, NLM_F_DUMP, RTM_GETLINK, RTM_SETLINK};
use tidegate_common::{Interface, InterfaceIndex};

use super::call::{self, attribute, attributes, find, find_u32, link_request};
use super::drivers::{DRIVERS, Driver, VIRTIO, WITHOUT_XDP};
use super::xdp_support::{
    NETDEV_XDP_ACT_NDO_XMIT, NETDEV_XDP_ACT_NDO_XMIT_SG, NETDEV_XDP_ACT_REDIRECT, coalesces, driver_has_xdp,
    has_multi_buffer, xdp_features,
};
use crate::sys;

/// The size of `struct ifinfomsg`.
const LINK_HEADER: usize = 16;
const IFLA_XDP_PROG_ID: u16 = 4;
/// `IFLA_XDP_DRV_PROG_ID`, and those for the generic and the offloaded mode.
const PROGRAM_IDS: [u16; 3] = [5, 6, 7];

/// Where the kernel gives no answer, each field has the value that rules XDP out.
#[derive(Clone, Debug)]
pub struct Card {
    /// Empty if there is none.
    pub driver_name: String,
    /// `None` if only attaching would show.
    pub has_xdp: Option<bool>,
    pub has_multi_buffer: bool,
    pub coalesces: bool,
    pub max_mtu: u32,
}

impl Card {
    pub fn of(index: InterfaceIndex) -> Self {
        let driver_name = sys::driver_name(index).unwrap_or_default();
        let max_mtu = link_number(index, IFLA_MAX_MTU).filter(|&mtu| mtu != 0);
        let mut card = Self {
            has_xdp: driver_has_xdp(index).or(WITHOUT_XDP.contains(&&*driver_name).then_some(false)),
            has_multi_buffer: false,
            coalesces: coalesces(index).unwrap_or(true),
            max_mtu: max_mtu.unwrap_or(u32::MAX),
            driver_name,
        };
        card.has_multi_buffer = card.driver().is_some() && has_multi_buffer(index);
        card
    }

    /// Those that a program on this device runs on: a bond's members, or else the device itself.
    pub fn all_behind(index: InterfaceIndex) -> Vec<Self> {
        nics_behind(index).into_iter().map(Self::of).collect()
    }

    pub fn driver(&self) -> Option<&'static Driver> {
        DRIVERS.iter().find(|driver| driver.name == self.driver_name)
    }

    /// The MTU above which it would lose frames under our program, if it does not refuse that itself.
    pub fn loses_frames_above(&self) -> Option<u32> {
        let limit = self.driver()?.loses_frames_above.filter(|_| !self.has_multi_buffer)?;
        Some(limit + sys::page_size().saturating_sub(4096))
    }
}

/// What a device can do with XDP frames of another, or for another. Most drivers tell only once they have a program.
#[derive(Clone, Copy, Debug)]
pub struct Redirects {
    hands_over: bool,
    /// Flags of [`Interface`].
    transmits: u16,
}

impl Redirects {
    pub fn of(index: InterfaceIndex) -> Self {
        let plain = NETDEV_XDP_ACT_REDIRECT | NETDEV_XDP_ACT_NDO_XMIT;
        let features = |nic| {
            let card = Card::of(nic);
            // A veth has a program only if the user vouches for its far end.
            let is_veth = card.driver_name == "veth";
            let by_name = if is_veth || card.driver().is_some_and(|it| it.redirects) { plain } else { 0 };
            xdp_features(nic).map_or(by_name, |features| features | if is_veth { plain } else { 0 })
        };
        let shared = nics_behind(index).into_iter().map(features).reduce(|all, one| all & one).unwrap_or(0);
        let flag = |feature, flag| if shared & feature != 0 { flag } else { 0 };
        Self {
            hands_over: shared & NETDEV_XDP_ACT_REDIRECT != 0,
            transmits: flag(NETDEV_XDP_ACT_NDO_XMIT, Interface::XDP_TRANSMIT)
                | flag(NETDEV_XDP_ACT_NDO_XMIT_SG, Interface::XDP_TRANSMIT_BUFFERS),
        }
    }

    /// Of the devices that forward in XDP, those that the others may redirect to, with their flags. One program serves
    /// them all, so there is none if one of them would drop such a frame.
    pub fn targets(devices: &BTreeMap<InterfaceIndex, Self>) -> BTreeMap<InterfaceIndex, u16> {
        let all_hand_over = devices.values().all(|it| it.hands_over);
        let targets =
            devices.iter().filter(|(_, it)| all_hand_over && it.transmits & Interface::XDP_TRANSMIT != 0);
        targets.map(|(&index, it)| (index, it.transmits)).collect()
    }
}

fn nics_behind(index: InterfaceIndex) -> Vec<InterfaceIndex> {
    if !sys::driver_name(index).is_ok_and(|name| name == "bonding") {
        return vec![index];
    }
    let members = numbers(IFLA_MASTER).unwrap_or_default().into_iter().filter(|&(_, bond)| bond == index.id);
    members.map(|(id, _)| InterfaceIndex { id }).collect()
}

/// Ours or another owner's.
pub(crate) fn has_xdp_program(index: InterfaceIndex) -> bool {
    link_attributes(index)
        .is_some_and(|link| find(&link, IFLA_XDP).and_then(|xdp| find(xdp, IFLA_XDP_PROG_ID)).is_some())
}

/// The ids of the device's XDP programs.
pub fn xdp_programs(index: InterfaceIndex) -> Result<Vec<u32>> {
    let link = link_attributes(index).context("the interface is gone")?;
    let ids =
        attributes(find(&link, IFLA_XDP).unwrap_or_default()).filter(|(kind, _)| PROGRAM_IDS.contains(kind));
    Ok(ids.filter_map(|(_, id)| id.try_into().ok().map(u32::from_ne_bytes)).collect())
}

/// Before Linux 6.3, virtio refuses to detach a program under an MTU that is too great for one, and it would
/// then run until the next boot. So there the MTU is lower while `detach` runs.
pub(crate) fn while_xdp_can_detach(index: InterfaceIndex, detach: impl FnOnce() -> Result<()>) -> Result<()> {
    let affected =
        Card::all_behind(index).into_iter().find(|it| it.driver_name == VIRTIO && it.has_xdp.is_none());
    let is_exceeded = |&limit: &u32| link_number(index, IFLA_MTU) > Some(limit);
    let Some(limit) = affected.and_then(|card| card.loses_frames_above()).filter(is_exceeded) else {
        return detach();
    };

    let before = numbers(IFLA_MTU)?;
    set_mtu(index.id, limit).context("cannot lower the MTU, which the driver needs to detach XDP")?;
    // The VLANs on it have followed, and will not follow it back.
    let lowered =
        numbers(IFLA_MTU).unwrap_or_default().into_iter().filter(|&(id, mtu)| id != index.id && mtu == limit);
    let detached = detach();
    for id in [index.id].into_iter().chain(lowered.map(|(id, _)| id)) {
        if let Some(&mtu) = before.get(&id) {
            set_mtu(id, mtu).with_context(|| format!("cannot give interface {id} its MTU of {mtu} again"))?;
        }
    }
    detached
}

fn link_attributes(index: InterfaceIndex) -> Option<Vec<u8>> {
    let links = call::route(&link_request(RTM_GETLINK, 0, index.id, &[])).ok()?;
    Some(links.first()?.get(LINK_HEADER..)?.into())
}

fn link_number(index: InterfaceIndex, attribute: u16) -> Option<u32> {
    find_u32(&link_attributes(index)?, attribute)
}

/// One attribute of each device that has it, by index.
fn numbers(attribute: u16) -> io::Result<BTreeMap<u32, u32>> {
    let links = call::route(&link_request(RTM_GETLINK, NLM_F_DUMP, 0, &[]))?;
    let entry = |link: &Vec<u8>| {
        let id = u32::from_ne_bytes(*link.get(4..)?.first_chunk()?);
        Some((id, find_u32(link.get(LINK_HEADER..)?, attribute)?))
    };
    Ok(links.iter().filter_map(entry).collect())
}

fn set_mtu(id: u32, mtu: u32) -> io::Result<()> {
    call::route(&link_request(RTM_SETLINK, 0, id, &attribute(IFLA_MTU, mtu.to_ne_bytes()))).map(drop)
}

/// The only uplink of a node.
#[cfg(test)]
pub(crate) fn example_card() -> super::Device {
    let link =
        super::network::Link { mac: Some([2; 6]), mtu: 1500, has_default_route: true, ..Default::default() };
    let network = super::Network { links: [(InterfaceIndex { id: 2 }, link)].into(), ..Default::default() };
    super::Topology::default().next(&network, &[], &[]).devices.into_values().next().expect("it is an uplink")
}
