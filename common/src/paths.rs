//! The map `paths`, in which the programs count new connections for the history, by client, server, port and verdict.
//!
//! It is an array of buckets. A slot's *seal* is a hash of its path, so a lookup compares one word. The agent empties
//! the slots every second, and adds up those that have the same path.

use bytemuck::{Pod, Zeroable};

use crate::{Address, InterfaceIndex, Port, RuleId};

pub const SLOTS: usize = 8;
/// How many slots of a bucket one pod may take, so that its flood cannot hide the paths of others.
pub const SLOTS_OF_A_POD: u32 = 5;
/// The slot of `events` that counts the connections which found no room.
pub const LOST: u8 = 34;

/// The states of a slot that holds no complete path. Any other seal is a [hash](seal::of).
pub mod seal {
    use crate::InterfaceIndex;

    pub const FREE: u64 = 0;
    /// A program is filling the slot in.
    pub const CLAIMED: u64 = 1 << 16;
    /// The agent is reading it.
    pub const TAKEN: u64 = 2 << 16;

    /// The low 16 bits tell whose it is.
    #[inline(always)]
    pub fn of(hash: u64, pod: InterfaceIndex) -> u64 {
        hash << 18 | 3 << 16 | (pod.id & 0xffff) as u64
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Bucket {
    pub seals: [u64; SLOTS],
    pub uses: [Use; SLOTS],
}

/// The connections on one path, at one pod's veth.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Use {
    pub client: Address,
    pub server: Address,
    /// What the client asked for.
    pub destination: Address,
    /// The server's. It is 0 for a protocol without ports.
    pub port: Port,
    pub destination_port: Port,
    pub protocol: u8,
    pub flags: u8,
    /// An [`audit`](crate::audit) verdict.
    pub audit: u8,
    /// With [`Self::DENIED`], a [`crate::DropReason`].
    pub reason: u8,
    pub rule: RuleId,
    pub audited_rule: RuleId,
    pub pod: InterfaceIndex,
    pub count: u32,
    /// Seconds on the monotonic clock.
    pub first: u32,
    pub last: u32,
}

impl Use {
    pub const EGRESS: u8 = 1 << 0;
    pub const EXEMPT: u8 = 1 << 1;
    pub const DENIED: u8 = 1 << 2;
    /// See [`crate::ANSWER_EXPIRED`].
    pub const EXPIRED: u8 = 1 << 3;
}
