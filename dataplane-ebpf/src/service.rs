//! Finds the Service that a new connection is for, and picks its backend: the target of DNAT.

use core::ops::ControlFlow;

use bytemuck::Zeroable;
use tidegate_common::filter::Bit;
use tidegate_common::{
    Address, DropReason, Family, Flow, FlowKey, Frontend, FrontendClient, FrontendKey, InterfaceIndex,
    MemberKey, Network, Port, SetId, side,
};

use crate::kernel::frame::Frame;
use crate::kernel::maps::{
    BACKEND_MEMBERS, BACKEND_SETS, FRONTENDS, NODE_ADDRESSES, POD_RANGES, SOURCE_RANGES, Table,
    longest_match, passes_filter,
};
use crate::kernel::stack::{Reach, Route, Socket, socket_for};
use crate::kernel::{argument, argument_mut, dsr, global, repeat};
use crate::older;
use crate::packet::{Packet, is_loopback};
use crate::scheduler::{self, Method};

/// A change under way can take away the set or the slot that was just read.
const ATTEMPTS: u32 = 8;
/// In `node_addresses` it stands for every loopback address.
const LOCALHOST: u32 = u32::from_ne_bytes([127, 0, 0, 1]);

/// If the packet is for a Service, points `flow` at a backend and sets `flow.set`.
#[inline(never)]
pub fn balance(frame: impl Frame, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    let mut outcome = Ok(());
    repeat(ATTEMPTS, |_| {
        let (mut key, mut frontend) = (FrontendKey::zeroed(), Frontend::zeroed());
        // An earlier attempt may have got as far as choosing.
        (flow.set, flow.rewritten) = (SetId::NONE, packet.key.tuple);
        let found = find(packet, &mut key, &mut frontend);
        let yields = found
            && frontend.flags & Frontend::YIELDS_TO_SOCKET != 0
            && socket_for(frame, &packet.key, packet.is_ipv6()) == Socket::OnThisAddress
            && stays_on_node(frame, packet);
        flow.flags |= if yields { Flow::YIELDED } else { 0 };
        outcome = if found && !yields { serve(packet, &key, &frontend, flow) } else { Ok(()) };
        if outcome == Err(DropReason::BackendsChanging) {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    });
    outcome
}

/// A socket stays bound to an address that the node no longer has.
#[inline(never)]
fn stays_on_node(frame: impl Frame, packet: &Packet) -> bool {
    Route::zeroed().find(frame, packet, &packet.key.tuple, Route::ANY_LENGTH) == Reach::NotForwarded
}

/// netfilter goes on translating an older UDP flow, and so keeps its ports, until its backend leaves. A reply in an
/// older flow is for no Service at all.
#[inline(never)]
fn stays_with_netfilter(packet: &Packet, frontend: &Frontend) -> bool {
    let Some(backend) = older::backend(packet) else { return older::is_reply(packet) };
    let is_in = |set| BACKEND_MEMBERS.contains(&MemberKey { set, backend });
    is_in(frontend.internal_set) || is_in(frontend.external_set)
}

/// Asks the filter, which has false positives only.
#[inline(always)]
pub fn may_be_frontend(packet: &Packet) -> bool {
    passes_filter(Bit::of_address(&packet.key.tuple.destination))
        || passes_filter(Bit::of_node_port(packet.key.protocol, packet.key.tuple.destination_port))
}

#[inline(never)]
pub fn is_frontend(packet: &Packet) -> bool {
    find(packet, &mut FrontendKey::zeroed(), &mut Frontend::zeroed())
}

/// Whether that address and port are a frontend in the packet's protocol.
#[inline(never)]
pub fn is_frontend_at(packet: &Packet, address: &Address, port: Port) -> bool {
    is_node_port(packet, port)
        || is_listed(Bit::of_address(address), &FrontendKey { port, ..frontend_key(*address, &packet.key) })
}

#[inline(never)]
pub fn is_node_port(packet: &Packet, port: Port) -> bool {
    let key = FrontendKey { port, ..frontend_key(any_address(packet.is_ipv6()), &packet.key) };
    is_listed(Bit::of_node_port(key.protocol, port), &key)
}

#[inline(always)]
fn is_listed(bit: Bit, key: &FrontendKey) -> bool {
    passes_filter(bit) && FRONTENDS.contains(key)
}

/// Whether the backend that a client's flow was given still serves.
#[inline(always)]
pub fn still_serves(flow: &Flow) -> bool {
    BACKEND_MEMBERS.contains(&flow.member())
}

#[inline(always)]
fn any_address(is_ipv6: bool) -> Address {
    Address::any(if is_ipv6 { Family::V6 } else { Family::V4 })
}

#[inline(always)]
fn frontend_key(address: Address, key: &FlowKey) -> FrontendKey {
    FrontendKey { address, port: key.tuple.destination_port, protocol: key.protocol, _pad: 0 }
}

/// The frontend that the packet must be balanced by.
#[inline(always)]
fn find(packet: &Packet, key: &mut FrontendKey, frontend: &mut Frontend) -> bool {
    find_frontend(packet, key, frontend) != 0
        && !(older::may_be_datagram(packet) && stays_with_netfilter(packet, frontend))
}

global! {
    /// Returns 1 if there is one.
    pub fn find_frontend(packet: *const Packet, key: *mut FrontendKey, frontend: *mut Frontend) -> u32 {
        let (Some(packet), Some(key), Some(frontend)) = (argument(packet), argument_mut(key), argument_mut(frontend)) else {
            return 0;
        };
        let mut own = FrontendKey::zeroed();
        let is_found = look_up(packet, &mut own, frontend);
        *key = own;
        is_found.into()
    }
}

#[inline(always)]
fn look_up(packet: &Packet, key: &mut FrontendKey, frontend: &mut Frontend) -> bool {
    let (destination, any) = (&packet.key.tuple.destination, any_address(packet.is_ipv6()));
    *key = frontend_key(*destination, &packet.key);
    if passes_filter(Bit::of_address(destination)) && FRONTENDS.read_settled(key, |found| *frontend = *found)
    {
        return !destination.is(&any);
    }
    key.address = any;
    if !passes_filter(Bit::of_node_port(key.protocol, key.port)) {
        return false;
    }
    let is_nodes = if is_loopback(destination) {
        // Only the node's own packets leave with such an address.
        let is_own = packet.key.side == side::OUT && !packet.is_handed_over;
        is_own && NODE_ADDRESSES.contains(&Address::from_v4_word(LOCALHOST))
    } else {
        NODE_ADDRESSES.contains(&{ *destination })
    };
    is_nodes && FRONTENDS.read_settled(key, |found| *frontend = *found)
}

#[inline(always)]
fn serve(packet: &Packet, key: &FrontendKey, frontend: &Frontend, flow: &mut Flow) -> Result<(), DropReason> {
    let client = &packet.key.tuple.source;
    if frontend.flags & Frontend::SOURCE_RANGES != 0 && !admits(key, client) {
        // As with kube-proxy, a Service without endpoints refuses every client.
        return Err(if refuses(frontend.internal_set) {
            DropReason::NoBackend
        } else {
            DropReason::SourceRange
        });
    }
    let treats_all_alike = frontend.external_set == frontend.internal_set
        && frontend.flags & (Frontend::MASQUERADE_OUTSIDE | Frontend::MAGLEV) == 0;
    let in_pod_range = !treats_all_alike && is_in_pod_range(client);
    let from_pod = packet.pod != InterfaceIndex::NONE;
    let from_node = packet.key.side == side::OUT && !packet.is_handed_over;
    let is_outsider = !(from_pod || from_node || in_pod_range);
    flow.set = if is_outsider { frontend.external_set } else { frontend.internal_set };

    scheduler::choose(packet, frontend, Method::of(packet, frontend, is_outsider), flow)?;

    // A pod would answer its own address itself, and the reply would never be translated back.
    let hairpin = flow.rewritten.destination.is(client);
    let is_inside = in_pod_range || (from_pod && frontend.flags & Frontend::PODS_ARE_INSIDE != 0);
    let masquerading_flags = Frontend::MASQUERADE_ALL
        | if is_inside { 0 } else { Frontend::MASQUERADE_OUTSIDE }
        | if from_node { Frontend::MASQUERADE_NODE } else { 0 };
    if hairpin {
        // Only a pod's own veth proves who the client is.
        flow.flags |= Flow::SNAT_ON_EXIT | if from_pod { Flow::EXEMPT } else { 0 };
    } else if frontend.flags & masquerading_flags != 0 {
        flow.flags |= Flow::SNAT_ON_EXIT;
    }
    Ok(())
}

/// Finds the frontend of a packet that gets direct server return. Any other is left to [`balance`].
#[inline(never)]
pub fn find_for_dsr(frame: impl Frame, packet: &Packet, frontend: &mut Frontend) -> bool {
    let mut key = FrontendKey::zeroed();
    if !find(packet, &mut key, frontend) || frontend.flags & Frontend::DSR == 0 {
        return false;
    }
    let is_node_port = !key.address.is(&packet.key.tuple.destination);
    // In mid-stream, the connection may be netfilter's, or a socket's that has a NodePort's number.
    let is_anothers = || {
        older::backend(packet).is_some()
            || is_node_port && socket_for(frame, &packet.key, packet.is_ipv6()) != Socket::None
    };
    (packet.can_start_connection() || !is_anothers()) && may_return_directly(packet, &key, frontend)
}

/// Whether another node may have sent this packet to the backend in `flow`. Sets `flow.set`.
#[inline(never)]
pub fn accepts_wrapped(packet: &Packet, flow: &mut Flow) -> bool {
    let (mut key, mut frontend) =
        (frontend_key(packet.key.tuple.destination, &packet.key), Frontend::zeroed());
    let found = FRONTENDS.read_settled(&key, |found| frontend = *found) || {
        key.address = any_address(packet.is_ipv6());
        FRONTENDS.read_settled(&key, |found| frontend = *found)
    };
    flow.set = frontend.external_set;
    found && still_serves(flow) && may_return_directly(packet, &key, &frontend)
}

/// A client inside the cluster may be on the backend's own node, where no uplink would see its replies.
#[inline(always)]
fn may_return_directly(packet: &Packet, key: &FrontendKey, frontend: &Frontend) -> bool {
    let (client, asked) = (&packet.key.tuple.source, &packet.key.tuple.destination);
    (key.address.is(asked) || dsr::is_node(asked))
        && (frontend.flags & Frontend::SOURCE_RANGES == 0 || admits(key, client))
        && !is_in_pod_range(client)
        && !dsr::is_node(client)
}

#[inline(never)]
fn admits(frontend: &FrontendKey, client: &Address) -> bool {
    longest_match(&SOURCE_RANGES, FrontendClient { frontend: *frontend, client: *client }).is_some()
}

#[inline(never)]
fn refuses(set: SetId) -> bool {
    BACKEND_SETS.entry(&set).is_some_and(|set| set.read(|set| (set.count == 0) & (set.drop_when_empty == 0)))
}

#[inline(never)]
pub fn is_in_pod_range(address: &Address) -> bool {
    longest_match(&POD_RANGES, Network::of(address)).is_some()
}
