//! Treats a packet like the last one of its connection, with no hash lookup and no route lookup.
//!
//! A shortcut is only a copy of what the flow table and the routes say. It goes when its entry comes or goes,
//! when policy changes, and after a fraction of a second. A packet without one takes the long way, which
//! leaves a new one.

mod table;

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use bytemuck::{Pod, Zeroable};
pub use table::forget;
use table::{Place, V4, V6};
use tidegate_common::{
    Address, Backend, DropReason, Event, Flow, InterfaceIndex, MemberKey, Port, RuleId, SetId, audit,
    protocol,
};

use crate::checksum::Sum;
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{BACKEND_MEMBERS, FLOWS_PENDING, Table, count, count_drop};
use crate::packet::{Kind, Packet, Precedent};
use crate::wire::{Ipv4, Ipv6, Macs, Ports, Tcp, Udp, ethernet};
use crate::{forward, observe};

/// What to do besides writing the new addresses and ports.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Treatment {
    /// The next hop of a direct flow, and the longest packet that is known to fit there.
    macs: Macs,
    exit: InterfaceIndex,
    longest: u16,
    /// Those of the flow.
    flags: u16,
    /// How the checksums change.
    addresses: u16,
    ports: u16,
    /// For a UDP client, the set that its backend must still be in.
    set: SetId,
    rule: RuleId,
}

/// TCP or UDP in mid-stream, with no option, extension header or fragment. `WORDS` stands for its family.
struct Plain<const WORDS: usize> {
    /// The addresses and then the ports, as they lie in the packet.
    ends: [u32; WORDS],
    protocol: u8,
    ttl: u8,
    length: u32,
}

impl<const WORDS: usize> Plain<WORDS> {
    const IP_HEADER: u32 = if WORDS == V4 { size_of::<Ipv4>() } else { size_of::<Ipv6>() } as u32;
    const TRANSPORT: u32 = ethernet::LENGTH + Self::IP_HEADER;
    const ENDS: u32 = Self::TRANSPORT - 4 * (WORDS as u32 - 1);

    /// It accepts no packet that the parser would refuse.
    #[inline(always)]
    fn read(frame: impl Frame) -> Option<Self> {
        let (protocol, ttl, length) = if WORDS == V4 {
            let header: Ipv4 = frame.peek(ethernet::LENGTH)?;
            if header.version_and_length != 0x45 || header.is_fragment() {
                return None;
            }
            (header.protocol, header.ttl, header.total_length.get().into())
        } else {
            let header: Ipv6 = frame.peek(ethernet::LENGTH)?;
            if header.version_and_class >> 4 != 6 {
                return None;
            }
            (header.next_header, header.hop_limit, u32::from(header.payload_length.get()) + Self::IP_HEADER)
        };
        let transport_header = match protocol {
            protocol::TCP => frame.peek::<Tcp>(Self::TRANSPORT).filter(Tcp::is_mid_stream)?.header_length(),
            protocol::UDP => size_of::<Udp>() as u32,
            _ => return None,
        };
        if length < Self::IP_HEADER + transport_header || ethernet::LENGTH + length > frame.length() {
            return None;
        }
        Some(Self { ends: frame.peek(Self::ENDS)?, protocol, ttl, length })
    }

    /// The new ends and the treatment, if the packet has a shortcut.
    #[inline(always)]
    fn find(&self, frame: impl Frame, place: Place) -> Option<([u32; WORDS], Treatment)> {
        let (ends, treatment) = table::find(&self.ends, self.protocol, frame.interface(), place)?;
        (treatment.set == SetId::NONE || still_serves(treatment.set, &ends)).then_some((ends, treatment))
    }

    #[inline(always)]
    fn rewrite(&self, frame: impl Frame, ends: &[u32; WORDS], how: &Treatment) -> Result<(), DropReason> {
        let (addresses, ports) = (Sum::word(how.addresses.into()), Sum::word(how.ports.into()));
        if WORDS == V4 {
            let checksum = ethernet::LENGTH + offset_of!(Ipv4, checksum) as u32;
            let old = frame.peek(checksum).ok_or(DropReason::Malformed)?;
            frame.store(checksum, &addresses.applied_to(old))?;
        } else {
            frame.adjust_device_checksum(addresses);
        }
        frame.store(Self::ENDS, ends)?;
        if self.protocol == protocol::TCP {
            frame.adjust_checksum(Self::TRANSPORT + offset_of!(Tcp, checksum) as u32, addresses, ports, false)
        } else {
            frame.adjust_checksum(Self::TRANSPORT + offset_of!(Udp, checksum) as u32, addresses, ports, true)
        }
    }
}

#[inline(always)]
fn still_serves<const WORDS: usize>(set: SetId, ends: &[u32; WORDS]) -> bool {
    let word = |from_end: usize| ends[(WORDS - from_end % WORDS) % WORDS];
    let address = if WORDS == V4 {
        Address::from_v4_word(word(2))
    } else {
        bytemuck::cast([word(5), word(4), word(3), word(2)])
    };
    let ports: Ports = bytemuck::cast(word(1));
    let backend = Backend::new(address, Port::from(ports.destination.get()));
    BACKEND_MEMBERS.contains(&MemberKey { set, backend })
}

/// What a function that is not inlined returns in place of `None`. No action has this number.
const LONG_WAY: i32 = i32::MAX;

/// The program's verdict, if the packet has a shortcut.
#[inline(always)]
pub fn in_xdp(frame: Xdp) -> Option<u32> {
    #[inline(never)]
    fn ipv6(frame: Xdp) -> i32 {
        take_in_xdp::<V6>(frame).map_or(LONG_WAY, |action| action as i32)
    }
    match frame.peek::<crate::wire::Be16>(ethernet::TYPE_OFFSET)?.get() {
        ethernet::IPV4 => take_in_xdp::<V4>(frame),
        ethernet::IPV6 => Some(ipv6(frame)).filter(|&action| action != LONG_WAY).map(|action| action as u32),
        _ => None,
    }
}

#[inline(always)]
fn take_in_xdp<const WORDS: usize>(frame: Xdp) -> Option<u32> {
    let packet = Plain::<WORDS>::read(frame)?;
    let (ends, how) = packet.find(frame, Place::UPLINK_IN)?;
    if how.flags & Flow::DIRECT == 0 {
        return Some(XDP_PASS);
    }
    if packet.ttl <= 1 || packet.length > how.longest.into() {
        return None;
    }
    if let Err(reason) = ready_to_send(frame, &packet, &ends, &how) {
        count_drop(reason);
        return Some(XDP_DROP);
    }
    count(Event::ForwardedXdp);
    Some(if how.exit == frame.interface() { XDP_TX } else { frame.redirect(how.exit) })
}

#[inline(always)]
fn ready_to_send<const WORDS: usize>(
    frame: Xdp,
    packet: &Plain<WORDS>,
    ends: &[u32; WORDS],
    how: &Treatment,
) -> Result<(), DropReason> {
    frame.store(0, &how.macs)?;
    packet.rewrite(frame, ends, how)?;
    forward::decrement_ttl(frame, WORDS == V6, ethernet::LENGTH, packet.ttl)
}

#[inline(always)]
pub fn in_tc(skb: Skb, side: u8, at_pod: bool) -> Option<i32> {
    #[inline(never)]
    fn take<const WORDS: usize>(skb: Skb, place: Place) -> i32 {
        take_in_tc::<WORDS>(skb, place).unwrap_or(LONG_WAY)
    }
    let place = Place::new(side, at_pod);
    let action = match skb.ether_type() {
        _ if skb.has_vlan_tag() || (place == Place::UPLINK_IN && !skb.is_for_device()) => return None,
        ethernet::IPV4 => take::<V4>(skb, place),
        ethernet::IPV6 => take::<V6>(skb, place),
        _ => return None,
    };
    (action != LONG_WAY).then_some(action)
}

#[inline(always)]
fn take_in_tc<const WORDS: usize>(skb: Skb, place: Place) -> Option<i32> {
    let packet = Plain::<WORDS>::read(skb)?;
    let (ends, how) = packet.find(skb, place)?;
    if how.flags & Flow::DIRECT != 0 {
        return None;
    }
    if how.rule != RuleId::NONE {
        observe::count_for(&how.rule, packet.length);
    }
    let change = || {
        if how.flags & Flow::TRANSLATED != 0 {
            packet.rewrite(skb, &ends, &how)?;
            count(Event::Translated);
        }
        if place == Place::POD_IN && forward::returns_by_node(how.flags) {
            forward::address_to_node(skb)?;
        }
        Ok(())
    };
    Some(change().map_err(count_drop).map_or(TC_ACT_SHOT, |()| TC_ACT_UNSPEC))
}

/// Leaves a shortcut for the packets after this one, which took the long way and was not dropped.
#[inline(never)]
pub fn learn(interface: InterfaceIndex, packet: &Packet, flow: &mut Flow) {
    if packet.kind != Kind::Ordinary || !packet.has_ethernet() {
        return;
    }
    match (packet.precedent, packet.key.protocol) {
        (Precedent::Settled, protocol::TCP | protocol::UDP) => {}
        // Only a SYN can make this our connection. Any datagram can.
        (Precedent::NotOurs, protocol::TCP) => crate::conntrack::begin(packet, flow),
        _ => return,
    }
    let needs_long_way = flow.has(Flow::DETOUR | Flow::REPLY_BY_LOOPBACK)
        || (flow.has(Flow::DIRECT) && packet.exit == InterfaceIndex::NONE)
        || flow.audit != audit::NONE
        || (packet.pod != InterfaceIndex::NONE && observe::shows_marks());
    if needs_long_way {
        return;
    }
    // A call from `leave` would not fit on the stack.
    let addresses = crate::nat::address_change(&packet.key.tuple, &flow.rewritten).fold();
    if packet.is_ipv6() {
        leave::<V6>(interface, packet, flow, addresses);
    } else {
        leave::<V4>(interface, packet, flow, addresses);
    }
    // Another CPU may have opened a flow with this tuple since the packet missed it.
    if packet.precedent == Precedent::NotOurs && FLOWS_PENDING.contains(&packet.key) {
        forget(&packet.key);
    }
}

#[inline(never)]
fn leave<const WORDS: usize>(interface: InterfaceIndex, packet: &Packet, flow: &Flow, addresses: u16) {
    let (old, new) = (table::ends::<WORDS>(&packet.key.tuple), table::ends::<WORDS>(&flow.rewritten));
    let change =
        |word: usize| if old[word] == new[word] { Sum::ZERO } else { Sum::change(old[word], new[word]) };
    let is_udp_client = packet.key.protocol == protocol::UDP && !flow.has(Flow::REPLY);
    let treatment = Treatment {
        macs: packet.macs,
        exit: packet.exit,
        longest: packet.length as u16,
        flags: flow.flags,
        addresses,
        ports: change(WORDS - 1).fold(),
        set: if is_udp_client { flow.set } else { SetId::NONE },
        rule: flow.rule,
    };
    table::put(packet, interface, flow.epoch, &old, &new, treatment);
}
