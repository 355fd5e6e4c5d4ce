//! Takes a frame from the device that it is routed to down to a NIC: through a tunnel, a VLAN, both or neither.
//!
//! The way is found before the frame is changed, so that tc can still have it.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_TX};
use aya_ebpf::bindings::xdp_md;
use bytemuck::{Zeroable, cast};
use tidegate_common::table::{Table as _, absorb, mix};
use tidegate_common::upper::{Station, Upper, kind};
use tidegate_common::{Address, DropReason, Interface};

use super::encapsulate;
use crate::kernel::frame::{Frame, Xdp};
use crate::kernel::maps::{count_drop, hazards, longest_match};
use crate::kernel::stack::{Reach, Route};
use crate::kernel::table::CURRENT;
use crate::kernel::upper::{Descent, FDB_LEASE, TUNNEL_ENDS, UPPER_DEVICES, notes};
use crate::kernel::{global, now, ticks};
use crate::route;
use crate::route_cache::{Hop, is_fresh};
use crate::wire::{Be16, Macs, ethernet};

/// Each is what a handler returns once it has changed the frame.
#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    /// Out of the NIC that the frame came in by, as it is.
    Back = XDP_TX as isize,
    /// By the [`Descent`] in this CPU's notes. No XDP action has this number: [`finish`] is due, where the stack has room.
    Noted = 16,
}

/// The exit for a packet of `length` bytes, if the way there is cached.
#[inline(always)]
pub fn known(frame: Xdp, hop: &Hop, length: u32) -> Option<Exit> {
    if hop.exit == frame.interface() {
        return Some(Exit::Back);
    }
    recall(frame, hash(hop), length).then_some(Exit::Noted)
}

/// The same without the cache.
#[inline(always)]
pub fn find(frame: Xdp, hop: &Hop, length: u32) -> Option<Exit> {
    if hop.exit == frame.interface() {
        return Some(Exit::Back);
    }
    let descent = &mut notes()?.descent;
    (descent.nic, descent.macs, descent.longest) = (hop.exit, hop.macs, length);
    (descend(frame.context().cast(), hash(hop)) != 0).then_some(Exit::Noted)
}

#[inline(always)]
fn hash(&Hop { exit, macs: [first, second, third], .. }: &Hop) -> u64 {
    let seed = CURRENT.seed();
    mix(absorb(absorb(hazards().into(), [exit.id, first], seed), [second, third], seed), seed)
}

#[inline(never)]
fn recall(frame: Xdp, hash: u64, length: u32) -> bool {
    let Some(descent) = notes().map(|notes| &mut notes.descent) else { return false };
    descent.recall(hash) && is_fresh(descent.since) && length <= descent.longest && takes(descent, frame)
}

#[inline(always)]
fn takes(descent: &Descent, frame: Xdp) -> bool {
    let has = |flag: u16| descent.nic_flags & u32::from(flag) != 0;
    let is_sent = descent.nic == frame.interface()
        || has(Interface::XDP_TRANSMIT) && (has(Interface::XDP_TRANSMIT_BUFFERS) || frame.is_in_one_buffer());
    is_sent && (!descent.tunnel.is_tunnel() || encapsulate::is_possible(frame, &descent.tunnel))
}

global! {
    /// Goes down from the device in the notes. Returns 1 if the frame can take that way.
    pub fn descend(context: *mut xdp_md, hash: u64) -> u32 {
        let frame = Xdp::at(context);
        let Some(descent) = notes().map(|notes| &mut notes.descent) else { return 0 };
        (descent.tunnel, descent.vlan_tag, descent.since) = (Upper::zeroed(), 0, ticks() as u32);
        if leave_tunnel(frame, descent).is_none() {
            return 0;
        }
        if let Some(vlan) = longest_match(&UPPER_DEVICES, descent.nic).filter(|it| it.kind == kind::VLAN) {
            (descent.nic, descent.vlan_tag) = (vlan.lower, cast([vlan.port, vlan.id as u16].map(Be16::new)));
        }
        descent.nic_flags = route::flags_of(descent.nic).into();
        descent.store(hash);
        takes(descent, frame).into()
    }
}

/// If the device is a tunnel, finds its two ends and the next hop between them.
#[inline(always)]
fn leave_tunnel(frame: Xdp, descent: &mut Descent) -> Option<()> {
    let Some(upper) = longest_match(&UPPER_DEVICES, descent.nic).filter(|it| it.is_tunnel()) else {
        return Some(());
    };
    let tunnel = &mut descent.tunnel;
    *tunnel = *upper;
    if tunnel.kind == kind::VXLAN {
        FDB_LEASE.get(0).filter(|&&deadline| now() < deadline)?;
        let find = |mac| longest_match(&TUNNEL_ENDS, Station::new(descent.nic, mac));
        let end = find(cast(cast::<_, Macs>(descent.macs).destination)).or_else(|| find([0; 6]))?;
        (tunnel.remote, tunnel.lower) = (end.address, end.device);
    } else if tunnel.remote.is(&Address::NONE) {
        tunnel.remote = Address::from_v4_word(descent.macs[0]);
    }
    let (mut route, length) = (Route::zeroed(), descent.longest + encapsulate::overhead(tunnel));
    if tunnel.remote.is(&Address::NONE)
        || route.find_underlay(frame, tunnel, length.try_into().ok()?) != Reach::Resolved
        || route::is_neighbours_turn(now(), &route)
    {
        return None;
    }
    if tunnel.local.is(&Address::NONE) {
        tunnel.local = longest_match(&UPPER_DEVICES, route.interface)?.local;
    }
    (descent.nic, descent.macs) = (route.interface, cast(route.macs()));
    (!tunnel.local.is(&Address::NONE) && tunnel.local.family() == tunnel.remote.family()).then_some(())
}

#[inline(always)]
pub fn finish(frame: Xdp) -> u32 {
    send_down(frame.context().cast())
}

global! {
    pub fn send_down(context: *mut xdp_md) -> u32 {
        try_to_send(Xdp::at(context)).inspect_err(|&reason| count_drop(reason)).unwrap_or(XDP_DROP)
    }
}

#[inline(always)]
fn try_to_send(frame: Xdp) -> Result<u32, DropReason> {
    let descent = &notes().ok_or(DropReason::RewriteFailed)?.descent;
    if descent.tunnel.is_tunnel() {
        encapsulate::apply(frame, descent)?;
    }
    if descent.vlan_tag != 0 {
        let [first, second, third]: [u32; 3] = frame.load(0)?;
        frame.prepend(ethernet::TAG_LENGTH)?;
        frame.store(0, &[first, second, third, descent.vlan_tag])?;
    }
    Ok(frame.send_by(descent.nic))
}
