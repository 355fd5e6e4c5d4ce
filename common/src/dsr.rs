//! Direct server return: what the balancing node and the backend's node share.
//!
//! The balancing node applies DNAT alone, so packets keep their size and their client's address. Only a packet that
//! may be a connection's first is *wrapped* instead, in GRE from the node to the backend. From that the backend's node
//! learns which address the client asked for, and translates the replies back.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Backend, MemberKey, SetId, protocol};

/// The high half of the GRE key. The low half is the backend's port.
pub mod tag {
    pub const PACKET: u16 = 0x7467;
    /// Only the headers of a packet that was too big to wrap, and that follows unwrapped.
    pub const ANNOUNCEMENT: u16 = 0x7466;
    /// Only makes the sender's kernel resolve the next hop, and is dropped in silence.
    pub const PROBE: u16 = 0x7465;
}

/// The only value of `dsr_state`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct State {
    /// It stays on, since connections outlast their Service's setting.
    pub is_on: u32,
    /// The addresses by which other nodes know this one. A family with none gets SNAT.
    pub ipv4: Address,
    pub ipv6: Address,
    /// A bit for each address in `dsr_nodes`, which spares most clients that lookup.
    node_filter: [u32; 1024],
}

impl State {
    /// The word, and the bit in it.
    #[inline(always)]
    fn place_of(address: &Address) -> (usize, u32) {
        let hash = address
            .words()
            .iter()
            .fold(0_u32, |sum, word| sum.wrapping_add(u32::from_be(*word)))
            .wrapping_mul(0x9e37_79b9);
        ((hash >> 22) as usize, 1 << (hash >> 17 & 31))
    }

    pub fn add_node(&mut self, address: &Address) {
        let (word, bit) = Self::place_of(address);
        self.node_filter[word] |= bit;
    }

    #[inline(always)]
    pub fn may_be_node(&self, address: &Address) -> bool {
        let (word, bit) = Self::place_of(address);
        self.node_filter[word] & bit != 0
    }
}

/// The value of `dsr_flows`, in which the balancing node remembers backends. The agent adds the pages at first use.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Page {
    pub buckets: [Bucket; Page::BUCKETS],
}

impl Page {
    pub const COUNT: u32 = 2048;
    /// With the kernel's header they take 8 KiB.
    pub const BUCKETS: usize = 25;
}

pub type Bucket = [Choice; 8];

/// What the balancing node has seen of a connection. It sees only the client's packets.
pub mod phase {
    /// The backend is on this node, or the connection has given way to one without direct server return.
    pub const VOID: u8 = 0;
    /// No packet has been sent on yet.
    pub const CHOSEN: u8 = 1;
    pub const OPENING: u8 = 2;
    /// The client has repeated its SYN.
    pub const UNANSWERED: u8 = 3;
    pub const OPEN: u8 = 4;
    pub const CLOSED: u8 = 5;
}

/// The backend of one connection.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[non_exhaustive]
pub struct Choice {
    /// A secret hash of the flow's key. It is 0 until the first use, and 1 while the rest is being written.
    pub hash: u64,
    pub set: SetId,
    pub backend: Backend,
    /// The second of the last packet, on the monotonic clock.
    pub seen: u32,
    pub phase: u8,
    pub protocol: u8,
    /// It counts in `backend_loads`.
    pub is_counted: u8,
    /// The low bits of `write_turn` when its backend was last found to serve.
    pub turn: u8,
}

impl Choice {
    #[inline(always)]
    pub fn member(&self) -> MemberKey {
        MemberKey { set: self.set, backend: self.backend }
    }

    #[inline(always)]
    pub fn idle(&self, now: u32) -> u32 {
        (now.wrapping_sub(self.seen) as i32).max(0) as u32
    }

    /// A TCP connection keeps its backend even after that, until another takes its place.
    #[inline(always)]
    pub fn is_open(&self, now: u32) -> bool {
        let timeout = match self.phase {
            phase::VOID | phase::CLOSED => return false,
            // That of IPVS. The connection may have moved to another node, and ended there.
            phase::OPEN if self.protocol == protocol::TCP => 900,
            phase::OPEN => 210,
            _ => 30,
        };
        self.idle(now) <= timeout
    }
}

/// Each is a slot of `events`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Event {
    Wrapped = 42,
    Unwrapped,
    /// Its backend could not be remembered.
    Stateless,
}

impl Event {
    pub const ALL: [Self; 3] = [Self::Wrapped, Self::Unwrapped, Self::Stateless];

    pub fn label(self) -> &'static str {
        ["wrapped", "unwrapped", "stateless"][self as usize - Self::Wrapped as usize]
    }
}
