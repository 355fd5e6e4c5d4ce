//! Makes a frame look as it would on the device where tc would see it, and undoes that if XDP passes it on.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::xdp_md;
use tidegate_common::routing::hazard;
use tidegate_common::upper::{Selector, kind};
use tidegate_common::{Address, InterfaceIndex, protocol};

use crate::checksum::Sum;
use crate::kernel::frame::{Frame, Xdp};
use crate::kernel::global;
use crate::kernel::maps::{Table, hazards, longest_match};
use crate::kernel::upper::{ARRIVALS, UPPER_DEVICES, notes};
use crate::wire::{Be16, Ipv4, Ipv6, Vxlan, ecn, ethernet, traffic_class};

type Ethernet = [u16; 7];

/// Returns the device, or none if XDP must pass the frame. With any other than the NIC, [`pass`] is due.
#[inline(always)]
pub fn open(frame: Xdp) -> InterfaceIndex {
    match hazards() & (hazard::UPPER_DEVICES | hazard::BONDS) {
        0 => frame.interface(),
        _ => InterfaceIndex { id: open_frame(frame.context().cast()) },
    }
}

global! {
    pub fn open_frame(context: *mut xdp_md) -> u32 {
        try_to_open(Xdp::at(context)).unwrap_or(InterfaceIndex::NONE).id
    }
}

/// Where a frame's IP packet has got to.
#[derive(Clone, Copy)]
struct Layer {
    device: InterfaceIndex,
    /// The offset of its header.
    network: u32,
}

#[inline(always)]
fn try_to_open(frame: Xdp) -> Option<InterfaceIndex> {
    let mut layer = Layer { device: frame.interface(), network: ethernet::LENGTH };
    if hazards() & hazard::BONDS != 0
        && let Some(bond) = ARRIVALS.entry(&Selector::new(kind::PLAIN, layer.device, 0, 0))
    {
        layer.device = Some(bond.read(|it| it.device)).filter(|&it| it != InterfaceIndex::NONE)?;
    }
    let mut link: Ethernet = frame.load(0).ok()?;
    if let tag_type @ (ethernet::VLAN | ethernet::PROVIDER_VLAN) = u16::from_be(link[6]) {
        let [tag, ether_type]: [u16; 2] = frame.load(ethernet::LENGTH).ok()?;
        let selector = Selector::new(kind::VLAN, layer.device, (u16::from_be(tag) & 0xfff).into(), tag_type);
        layer.device = ARRIVALS.entry(&selector)?.read(|it| it.device);
        (layer.network, link[6]) = (layer.network + ethernet::TAG_LENGTH, ether_type);
    }
    layer = enter_tunnel(frame, layer, &mut link).unwrap_or(layer);

    let notes = notes()?;
    notes.skipped = layer.network - ethernet::LENGTH;
    if notes.skipped != 0 {
        notes.covered = frame.load(notes.skipped).ok()?;
        frame.skip(notes.skipped).ok()?;
        // The same bytes have just been read.
        let _ = frame.store(0, &link);
    }
    Some(layer.device)
}

/// If the packet is for one of the node's tunnels, makes `link` the header of the one inside.
#[inline(always)]
fn enter_tunnel(frame: Xdp, outer: Layer, link: &mut Ethernet) -> Option<Layer> {
    let (protocol, payload, source, destination) = match u16::from_be(link[6]) {
        ethernet::IPV4 => {
            let header: Ipv4 = frame.load(outer.network).ok()?;
            let is_plain = header.version_and_length == Ipv4::WITHOUT_OPTIONS && !header.is_fragment();
            (is_plain && Sum::words::<5>(bytemuck::cast(header)).checksum() == 0).then_some(())?;
            (header.protocol, size_of::<Ipv4>(), header.source, Address::from_v4_word(header.destination))
        }
        ethernet::IPV6 => {
            let header: Ipv6 = frame.load(outer.network).ok()?;
            (header.next_header == protocol::UDP).then_some(())?;
            (header.next_header, size_of::<Ipv6>(), 0, header.destination)
        }
        _ => return None,
    };
    let payload = outer.network + payload as u32;
    let ipip = |remote| ARRIVALS.entry(&Selector::new(kind::IPIP, InterfaceIndex::NONE, remote, 0));
    let (arrival, network) = match protocol {
        protocol::IPIP => (ipip(source).or_else(|| ipip(0))?, payload),
        protocol::UDP => {
            let header = frame.load::<Vxlan>(payload).ok().filter(|it| it.flags == Vxlan::HAS_VNI)?;
            // A reserved bit makes it no VNI at all.
            let vni = u32::from_be(header.vni).rotate_right(8);
            let is_ipv6 = u16::from_be(link[6]) == ethernet::IPV6;
            let arrival =
                ARRIVALS.entry(&Selector::vxlan(is_ipv6, vni, header.udp.ports.destination.get()))?;
            (arrival, payload + size_of::<Vxlan>() as u32 + ethernet::LENGTH)
        }
        _ => return None,
    };
    let is_ours = match arrival.read(|it| it.address.is(&Address::NONE)) {
        true => longest_match(&UPPER_DEVICES, outer.device)?.local.is(&destination),
        false => arrival.read(|it| it.address.is(&destination)),
    };
    // The kernel would carry these two values of ECN over to the packet inside.
    let ecn_at = |offset| Some(traffic_class(frame.load(offset).ok()?) & ecn::MASK);
    let (outside, inside) = (ecn_at(outer.network)?, ecn_at(network)?);
    let device = arrival.read(|it| it.device);
    (is_ours && (outside & 1 == 0 || outside == inside) && device != InterfaceIndex::NONE).then_some(())?;
    *link = match protocol {
        protocol::IPIP => [0, 0, 0, 0, 0, 0, bytemuck::cast(Be16::new(ethernet::IPV4))],
        _ => frame.load(network - ethernet::LENGTH).ok()?,
    };
    Some(Layer { device, network })
}

/// Passes the frame on as it came.
#[inline(always)]
pub fn pass(frame: Xdp) -> u32 {
    close_frame(frame.context().cast())
}

global! {
    pub fn close_frame(context: *mut xdp_md) -> u32 {
        let frame = Xdp::at(context);
        let Some(notes) = notes().filter(|notes| notes.skipped != 0) else { return XDP_PASS };
        frame.store(0, &notes.covered).and_then(|()| frame.prepend(notes.skipped)).map_or(XDP_DROP, |()| XDP_PASS)
    }
}
