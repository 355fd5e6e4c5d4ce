//! How the room for lasting flows is shared out. The programs and the sweep both count by these rules.

use crate::{Address, Flow, FlowKey, InterfaceIndex};

/// The key in `flow_usage` of the sum of all owners' [rounded](Shares::rounded) entries.
pub const TOTAL: InterfaceIndex = InterfaceIndex { id: u32::MAX };

/// No interface has such an index.
const FIRST_BUCKET: u32 = 1 << 31;
const BUCKET_BITS: u32 = 10;
/// The addresses of one /24 or /64 share this many buckets.
const BUCKETS_OF_A_NETWORK: u32 = 16;

/// The key in `flow_usage` that an entry counts against: the quota owner's veth, or else a bucket of client
/// addresses. A bucket is never stored in a flow, since earlier releases delete a flow whose quota owner is no veth.
#[inline(always)]
pub fn owner(key: &FlowKey, flow: &Flow) -> InterfaceIndex {
    owner_of(flow.payer, if flow.has(Flow::REPLY) { &flow.rewritten.destination } else { &key.tuple.source })
}

#[inline(always)]
pub fn owner_of(quota_owner: InterfaceIndex, client: &Address) -> InterfaceIndex {
    if quota_owner == InterfaceIndex::NONE { bucket(client) } else { quota_owner }
}

#[inline(always)]
fn bucket(client: &Address) -> InterfaceIndex {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    let [first, second, _, last] = *client.words();
    let network = match first {
        0 => u32::from_be(last) >> 8,
        _ => u32::from_be(first).wrapping_mul(GOLDEN_RATIO) ^ u32::from_be(second),
    };
    let start = network.wrapping_mul(GOLDEN_RATIO) >> (u32::BITS - BUCKET_BITS);
    let place = start + u32::from(client.octets[15]) % BUCKETS_OF_A_NETWORK;
    InterfaceIndex { id: FIRST_BUCKET | (place % (1 << BUCKET_BITS)) }
}

#[inline(always)]
pub fn is_pod(owner: InterfaceIndex) -> bool {
    owner.id < FIRST_BUCKET
}

/// The limits for a table of one size.
#[derive(Clone, Copy, Debug)]
pub struct Shares {
    capacity: u32,
}

impl Shares {
    #[inline(always)]
    pub fn new(capacity: u32) -> Self {
        Self { capacity }
    }

    /// The total moves in steps, so that few flows write to the one entry that every CPU reads.
    #[inline(always)]
    pub fn rounded(self, entries: u32) -> u32 {
        entries - entries % (self.capacity >> 15).max(1)
    }

    /// The most entries that an owner may have while the table holds `total`.
    ///
    /// No owner may have more than is still free, so each takes at most half of what it finds. The last eighth goes
    /// only to owners with few entries, and half of that only to pods.
    #[inline(always)]
    pub fn limit(self, owner: InterfaceIndex, total: u32) -> u32 {
        let free = self.capacity.saturating_sub(total);
        if free > self.capacity / 8 {
            return free;
        }
        let kept_for_pods = if is_pod(owner) { 0 } else { self.capacity / 16 };
        free.saturating_sub(kept_for_pods).min((self.capacity / 512).max(8))
    }
}
