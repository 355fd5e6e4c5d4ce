//! Reads a packet's headers into a [`Packet`].

mod fragment;
pub mod head;
mod ip;
mod transport;

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use tidegate_common::{DropReason, Family};
pub use transport::may_have_timestamp;

use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::{self, argument_mut, global};
use crate::packet::{Packet, Part};
use crate::wire::{Ipv4, ethernet};

/// The most bytes of IP header, with options or extension headers, that we follow.
const MAX_IP_HEADER: u32 = 512;

/// Why a frame has no tuple.
#[derive(Clone, Copy, PartialEq)]
pub enum Unparsed {
    /// ARP, neighbour discovery or multicast listener discovery, without which no address works.
    LinkControl,
    NotIp,
    Malformed,
}

impl From<DropReason> for Unparsed {
    #[inline(always)]
    fn from(_: DropReason) -> Self {
        Self::Malformed
    }
}

#[inline(always)]
pub fn parse<F: Frame>(frame: F, ether_type: u16, packet: &mut Packet) -> Result<(), Unparsed> {
    packet.family = match ether_type {
        ethernet::IPV4 => Family::V4,
        ethernet::IPV6 => Family::V6,
        ethernet::ARP => return Err(Unparsed::LinkControl),
        // tc has already taken off one tag. The receiver would strip more, and find IP that we never saw.
        ethernet::VLAN | ethernet::PROVIDER_VLAN => return Err(Unparsed::Malformed),
        _ => return Err(Unparsed::NotIp),
    };
    let outcome = match F::IS_XDP {
        true => parse_in_xdp(frame.context().cast(), packet),
        false => parse_in_tc(frame.context().cast(), packet),
    };
    match outcome {
        PARSED => Ok(()),
        LINK_CONTROL => Err(Unparsed::LinkControl),
        _ => Err(Unparsed::Malformed),
    }
}

const PARSED: u32 = 0;
const LINK_CONTROL: u32 = 1;
const MALFORMED: u32 = 2;

global! {
    pub fn parse_in_xdp(context: *mut xdp_md, packet: *mut Packet) -> u32 {
        outcome_of(Xdp::at(context), packet)
    }
}

global! {
    pub fn parse_in_tc(context: *mut __sk_buff, packet: *mut Packet) -> u32 {
        outcome_of(Skb::at(context), packet)
    }
}

#[inline(always)]
fn outcome_of(frame: impl Frame, packet: *mut Packet) -> u32 {
    match argument_mut(packet).map(|packet| parse_ip(frame, packet)) {
        Some(Ok(())) => PARSED,
        Some(Err(Unparsed::LinkControl)) => LINK_CONTROL,
        _ => MALFORMED,
    }
}

#[inline(always)]
fn parse_ip(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    ip::parse(frame, packet)?;
    check_length(frame, packet)?;
    packet.now = kernel::now();
    if packet.part != Part::LaterFragment {
        transport::parse(frame, packet)?;
    }
    if packet.part != Part::Whole {
        fragment::share_ports(packet);
    }
    Ok(())
}

/// Like [`parse`] for TCP or UDP of a known family, but only with no IP option and no fragment. Then every offset is
/// a constant.
#[inline(always)]
fn plain(frame: impl Frame, protocol: u8, packet: &mut Packet) -> Option<()> {
    if !packet.is_ipv6() && frame.load(packet.network.into()) != Ok(Ipv4::WITHOUT_OPTIONS) {
        return None;
    }
    ip::first_header(frame, packet).ok()?;
    if packet.part != Part::Whole {
        return None;
    }
    packet.key.protocol = protocol;
    check_length(frame, packet).ok()?;
    transport::tcp_or_udp(frame, packet)?.ok()?;
    packet.now = kernel::now();
    Some(())
}

#[inline(always)]
fn check_length(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    let available = frame.length().wrapping_sub(packet.network.into());
    // A batch of segments over 64 KiB has no length in its header.
    if packet.length == 0 && frame.segment_size() != 0 {
        packet.length = available;
    }
    if packet.length <= available && holds(packet, packet.transport.into()) {
        Ok(())
    } else {
        Err(Unparsed::Malformed)
    }
}

/// Whether the IP packet reaches to `end`. What follows it in the frame is padding.
#[inline(always)]
fn holds(packet: &Packet, end: u32) -> bool {
    end <= u32::from(packet.network) + packet.length
}
