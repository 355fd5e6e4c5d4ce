//! Services: frontend → backend set → slot.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Port, id, order_by_data};

id! {
    /// The key of `backend_sets`.
    SetId
}

/// The key of `frontends`. A NodePort has [`Address::any`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct FrontendKey {
    pub address: Address,
    pub port: Port,
    pub protocol: u8,
    pub _pad: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Frontend {
    /// Serves clients outside the cluster.
    pub external_set: SetId,
    /// Serves pods and the node itself. It differs only under `externalTrafficPolicy: Local`.
    pub internal_set: SetId,
    /// The timeout of ClientIP affinity, or 0 for none.
    pub affinity_seconds: u32,
    pub flags: u32,
}

impl Frontend {
    /// Apply SNAT (masquerade) to every client.
    pub const MASQUERADE_ALL: u32 = 1 << 0;
    /// Masquerade clients whose address is not in `pod_ranges`.
    pub const MASQUERADE_OUTSIDE: u32 = 1 << 1;
    /// Masquerade the node's own processes.
    pub const MASQUERADE_NODE: u32 = 1 << 2;
    /// Drop clients that `source_ranges` does not list.
    pub const SOURCE_RANGES: u32 = 1 << 3;
    /// With [`Self::MASQUERADE_OUTSIDE`]: a packet from a pod's veth is inside, whatever its address.
    pub const PODS_ARE_INSIDE: u32 = 1 << 4;
    /// A socket on the node that is bound to this very address, a node-local DNS cache, comes first.
    pub const YIELDS_TO_SOCKET: u32 = 1 << 5;
    /// Clients outside the cluster get the backend that the external set's Maglev table names.
    pub const MAGLEV: u32 = 1 << 6;
    /// Other clients get the backends in turn, or the one with the fewest connections. Without either, a random one.
    pub const ROUND_ROBIN: u32 = 1 << 7;
    pub const LEAST_CONNECTION: u32 = 1 << 8;
    /// Clients outside the cluster get [direct server return](crate::dsr) in place of SNAT, where the node can give it.
    pub const DSR: u32 = 1 << 9;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct BackendSet {
    /// Slots `0..count` are filled.
    pub count: u32,
    /// With no slots: 1 drops in silence, because other nodes have endpoints; 0 refuses.
    pub drop_when_empty: u8,
    /// A [`crate::Family`], for the metrics.
    pub family: u8,
    pub _pad: [u8; 2],
}

/// The key of `backend_slots`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct SlotKey {
    pub set: SetId,
    pub slot: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Backend {
    pub address: Address,
    pub port: Port,
    pub _pad: [u8; 2],
}

impl Backend {
    #[inline(always)]
    pub fn new(address: Address, port: Port) -> Self {
        Self { address, port, _pad: [0; 2] }
    }
}

/// The key of `backend_members`: a backend that may keep the flows that it has.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct MemberKey {
    pub set: SetId,
    pub backend: Backend,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Member {
    /// 1 if the backend still serves but takes no new connections, and so has no slot.
    pub draining: u32,
}

/// The value of `backend_loads`, whose key is a [`MemberKey`]. With a backend of zeroes, `opened` is the set's turn.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct Load {
    /// The programs only raise them, so the agent can tell how much has happened while it counted.
    pub opened: u64,
    pub closed: u64,
}

impl Load {
    #[inline(always)]
    pub fn connections(&self) -> u64 {
        self.opened.saturating_sub(self.closed)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct FrontendClient {
    pub frontend: FrontendKey,
    pub client: Address,
}

impl FrontendClient {
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
    /// The bits before the client's address.
    pub const HEAD_BITS: u32 = 8 * size_of::<FrontendKey>() as u32;
}

/// The key of `source_ranges`. The range is of the frontend's family.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct SourceRangeKey {
    pub prefix_len: u32,
    pub data: FrontendClient,
}

order_by_data!(SourceRangeKey);

/// The key of `affinity`, which the kernel programs own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct AffinityKey {
    pub set: SetId,
    pub client: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Affinity {
    pub backend: Backend,
    /// Seconds on the monotonic clock.
    pub last_used: u32,
}
