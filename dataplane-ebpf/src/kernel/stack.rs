//! Lookups in the node's network stack: routes and sockets.

use aya_ebpf::bindings::{
    BPF_F_CURRENT_NETNS, BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS,
    BPF_FIB_LKUP_RET_UNSUPP_LWT, BPF_FIB_LOOKUP_OUTPUT, bpf_fib_lookup, bpf_redir_neigh,
};
use aya_ebpf::helpers;
use bytemuck::{Pod, Zeroable};
use tidegate_common::routing::metric;
use tidegate_common::upper::{Upper, kind};
use tidegate_common::{Address, Family, FlowKey, InterfaceIndex, Tuple, protocol};

use super::frame::{Frame, Skb};
use super::{argument, argument_mut, global};
use crate::packet::Packet;
use crate::wire::{Be16, Macs, Ports};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// `struct bpf_fib_lookup` without its unions: the query, which the helper overwrites with the result.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Route {
    family: u8,
    protocol: u8,
    source_port: Be16,
    destination_port: Be16,
    length_then_mtu: u16,
    pub interface: InterfaceIndex,
    class_then_metric: u32,
    source: [u32; 4],
    destination_then_next_hop: [u32; 4],
    vlan: u32,
    source_mac: [u16; 3],
    destination_mac: [u16; 3],
}

const _: () = assert!(size_of::<Route>() == size_of::<bpf_fib_lookup>());

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Resolved,
    /// There is a route, but the next hop's MAC address is not known.
    Unresolved,
    TooBig,
    /// The destination is the node itself, has no route, or forwarding is off.
    NotForwarded,
    /// The route has an `encap`, which only the stack applies.
    Encapsulated,
}

impl Reach {
    /// Whether the route's device and next hop are known.
    #[inline(always)]
    pub fn has_exit(self) -> bool {
        matches!(self, Self::Resolved | Self::Unresolved)
    }
}

impl Route {
    /// Fits every link, for when only the route matters. Zero would mean the frame's own length.
    pub const ANY_LENGTH: u16 = 1;

    /// Finds where the node would forward `tuple`, for an IP packet of `length` bytes.
    #[inline(always)]
    pub fn find(&mut self, frame: impl Frame, packet: &Packet, tuple: &Tuple, length: u16) -> Reach {
        self.describe(packet, tuple, length);
        self.look_up(frame, 0)
    }

    /// The same, past the rules that select by port.
    #[inline(always)]
    pub fn find_for_any_port(
        &mut self,
        frame: impl Frame,
        packet: &Packet,
        tuple: &Tuple,
        length: u16,
    ) -> Reach {
        self.describe(packet, tuple, length);
        self.destination_port = Be16::new(0);
        self.look_up(frame, 0)
    }

    /// The same, among the routes by `exit`, as for a socket that is bound to it.
    #[inline(always)]
    pub fn find_by(
        &mut self,
        frame: impl Frame,
        packet: &Packet,
        tuple: &Tuple,
        length: u16,
        exit: InterfaceIndex,
    ) -> Reach {
        self.describe(packet, tuple, length);
        self.interface = exit;
        let reach = self.look_up(frame, BPF_FIB_LOOKUP_OUTPUT);
        // IPv6 only prefers the device.
        if self.interface == exit { reach } else { Reach::NotForwarded }
    }

    /// Finds where the node would send a tunnel's own packet of `length` bytes.
    #[inline(always)]
    pub fn find_underlay(&mut self, frame: impl Frame, tunnel: &Upper, length: u16) -> Reach {
        let is_ipv6 = tunnel.remote.family() == Family::V6;
        let is_bound = tunnel.lower != InterfaceIndex::NONE;
        self.set_ends(is_ipv6, &tunnel.local, &tunnel.remote);
        self.protocol = if tunnel.kind == kind::IPIP { protocol::IPIP } else { protocol::UDP };
        (self.destination_port, self.length_then_mtu) = (Be16::new(tunnel.port), length);
        // Routing rules see the node's own packets come from `lo`.
        self.interface = if is_bound { tunnel.lower } else { InterfaceIndex::LOOPBACK };
        let reach = self.look_up(frame, if is_bound { BPF_FIB_LOOKUP_OUTPUT } else { 0 });
        if is_bound && self.interface != tunnel.lower { Reach::NotForwarded } else { reach }
    }

    #[inline(always)]
    fn set_ends(&mut self, is_ipv6: bool, source: &Address, destination: &Address) {
        let words =
            |address: &Address| if is_ipv6 { *address.words() } else { [address.words()[3], 0, 0, 0] };
        self.family = if is_ipv6 { AF_INET6 } else { AF_INET };
        (self.source, self.destination_then_next_hop) = (words(source), words(destination));
    }

    #[inline(always)]
    fn describe(&mut self, packet: &Packet, tuple: &Tuple, length: u16) {
        describe_route(self, packet, tuple, length.into());
    }

    #[inline(always)]
    fn fill(&mut self, packet: &Packet, tuple: &Tuple, length: u16) {
        let [first, second] = packet.class_bytes;
        let class = if packet.is_ipv6() { [first & 0x0f, second & 0xf0, 0, 0] } else { [second, 0, 0, 0] };
        self.set_ends(packet.is_ipv6(), &tuple.source, &tuple.destination);
        self.protocol = packet.key.protocol;
        self.source_port = tuple.source_port.into();
        self.destination_port = tuple.destination_port.into();
        self.length_then_mtu = length;
        self.interface = packet.device;
        self.class_then_metric = u32::from_ne_bytes(class);
    }

    #[inline(always)]
    fn look_up(&mut self, frame: impl Frame, flags: u32) -> Reach {
        // SAFETY: `Route` has the layout of the helper's struct.
        let status = unsafe {
            helpers::bpf_fib_lookup(frame.context(), (&raw mut *self).cast(), size_of::<Self>() as i32, flags)
        };
        match status as u32 {
            BPF_FIB_LKUP_RET_UNSUPP_LWT => Reach::Encapsulated,
            BPF_FIB_LKUP_RET_SUCCESS => Reach::Resolved,
            BPF_FIB_LKUP_RET_NO_NEIGH => Reach::Unresolved,
            BPF_FIB_LKUP_RET_FRAG_NEEDED => Reach::TooBig,
            _ => Reach::NotForwarded,
        }
    }

    /// Whether it is the agent's route for a ClusterIP.
    #[inline(always)]
    pub fn is_for_whole_address(&self, reach: Reach) -> bool {
        self.is_the_agents(reach, metric::WHOLE_ADDRESS)
    }

    /// Whether it is the agent's route for a port of a load balancer's or external address.
    #[inline(always)]
    pub fn is_for_one_port(&self, reach: Reach) -> bool {
        self.is_the_agents(reach, metric::ONE_PORT)
    }

    #[inline(always)]
    fn is_the_agents(&self, reach: Reach, metric: u32) -> bool {
        self.interface == InterfaceIndex::LOOPBACK && self.class_then_metric == metric && reach.has_exit()
    }

    /// Known if the route [has an exit](Reach::has_exit). An IPv4 route may have one in IPv6.
    #[inline(always)]
    pub fn next_hop(&self) -> Address {
        let words = self.destination_then_next_hop;
        if self.family == AF_INET { Address::from_v4_word(words[0]) } else { bytemuck::cast(words) }
    }

    /// Known after [`Reach::TooBig`].
    #[inline(always)]
    pub fn mtu(&self) -> u16 {
        self.length_then_mtu
    }

    /// Known after [`Reach::Resolved`].
    #[inline(always)]
    pub fn macs(&self) -> Macs {
        Macs { destination: self.destination_mac, source: self.source_mac }
    }

    /// Sends the packet to the next hop, which the kernel resolves.
    #[inline(always)]
    pub fn redirect(&self, _: Skb) {
        let [a, b, c, d] = self.destination_then_next_hop;
        let mut next_hop = [self.family.into(), a, b, c, d];
        let length = size_of::<bpf_redir_neigh>() as i32;
        // SAFETY: five words, the family first, are the layout of the helper's struct.
        unsafe {
            helpers::bpf_redirect_neigh(self.interface.id, next_hop.as_mut_ptr().cast(), length, 0);
        }
    }
}

global! {
    pub fn describe_route(route: *mut Route, packet: *const Packet, tuple: *const Tuple, length: u32) -> i32 {
        if let (Some(route), Some(packet), Some(tuple)) = (argument_mut(route), argument(packet), argument(tuple)) {
            route.fill(packet, tuple, length as u16);
        }
        0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Socket {
    None,
    OnAnyAddress,
    OnThisAddress,
}

/// Which of the node's own sockets would receive a packet with this key.
#[inline(never)]
pub fn socket_for(frame: impl Frame, key: &FlowKey, is_ipv6: bool) -> Socket {
    let (source, destination) = (key.tuple.source.words(), key.tuple.destination.words());
    let ports = bytemuck::cast(Ports::of(&key.tuple));
    let mut tuple = [0_u32; 9];
    let length = if is_ipv6 {
        tuple[..4].copy_from_slice(source);
        tuple[4..8].copy_from_slice(destination);
        tuple[8] = ports;
        36
    } else {
        tuple[..3].copy_from_slice(&[source[3], destination[3], ports]);
        12
    };
    let (context, tuple, netns) = (frame.context(), tuple.as_mut_ptr().cast(), BPF_F_CURRENT_NETNS as u64);
    // SAFETY: `tuple` is a `bpf_sock_tuple` of `length` bytes, and a socket that is found is released.
    unsafe {
        let socket = match key.protocol {
            protocol::TCP => helpers::bpf_sk_lookup_tcp(context, tuple, length, netns, 0),
            protocol::UDP => helpers::bpf_sk_lookup_udp(context, tuple, length, netns, 0),
            _ => return Socket::None,
        };
        if socket.is_null() {
            return Socket::None;
        }
        let word = |field: *const u32| field.read_volatile();
        let ipv6 = (&raw const (*socket).src_ip6).cast::<u32>();
        let (wide, narrow) = (word(ipv6) | word(ipv6.add(3)), word(&raw const (*socket).src_ip4));
        let bound = if is_ipv6 { wide } else { narrow };
        helpers::bpf_sk_release(socket.cast());
        if bound == 0 { Socket::OnAnyAddress } else { Socket::OnThisAddress }
    }
}
