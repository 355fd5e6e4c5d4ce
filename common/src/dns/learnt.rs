//! The names and addresses that each pod has learnt. A pod has a fixed number of places, so it evicts only its own.

use bytemuck::{Pod, Zeroable};

use super::{Name, ODD, Patterns};
use crate::table::mix;
use crate::{Address, InterfaceIndex};

/// The value of `dns_servers`, whose key is a trusted resolver's [`Address`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct Server {
    /// The seconds that its answers outlive their TTL.
    pub grace: u32,
}

impl Server {
    pub fn new(grace: u32) -> Self {
        Self { grace }
    }
}

/// What `dns_addresses`, `dns_names` and `dns_buffers` match.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct Place {
    pub pod: InterfaceIndex,
    pub number: u32,
}

impl Place {
    #[inline(always)]
    pub fn new(pod: InterfaceIndex, number: u32) -> Self {
        Self { pod, number }
    }

    #[inline(always)]
    pub fn of_address(pod: InterfaceIndex, address: &Address) -> Self {
        let hash = address.words().iter().fold(0, |hash, &word| mix(hash ^ u64::from(word), ODD));
        Self { pod, number: (mix(hash, ODD) >> 32) as u32 % Bucket::OF_A_POD }
    }

    #[inline(always)]
    pub fn of_name(pod: InterfaceIndex, link: u64) -> Self {
        Self { pod, number: link as u32 % LearntName::OF_A_POD }
    }
}

/// In seconds on the monotonic clock.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct Term {
    /// The last second in which it allows a new connection.
    pub deadline: u32,
    /// Until when a rule or a new connection needs it, or 0 if none ever has.
    pub needed_until: u32,
}

impl Term {
    #[inline(always)]
    pub fn extend(&mut self, deadline: u32, is_listed: bool) {
        self.deadline = self.deadline.max(deadline);
        if is_listed {
            self.needed_until = self.needed_until.max(self.deadline);
        }
    }

    /// A connection keeps it for longer than the agent takes to enter it in `dns_in_use`.
    #[inline(always)]
    pub fn note_use(&mut self, now: u32) {
        self.needed_until = self.needed_until.max(now + 120);
    }
}

/// The value of `dns_addresses`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Bucket {
    pub slots: [LearntAddress; Bucket::SLOTS],
    /// The value of `turn` when an answer last had each.
    pub turns: [u16; Bucket::SLOTS],
    pub turn: u64,
}

impl Bucket {
    pub const OF_A_POD: u32 = 128;
    /// With the kernel's header they take 1 KiB.
    pub const SLOTS: usize = 28;
    /// The most names of one address, so that a CDN's address leaves room for the others.
    pub const SLOTS_OF_AN_ADDRESS: u32 = 16;
}

/// One address of one name.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct LearntAddress {
    /// That of the [`LearntName`]. It is 0 while the slot is empty or being written.
    pub link: u64,
    pub address: Address,
    pub term: Term,
}

/// The value of `dns_names`. Its patterns are looked up at each verdict, so a change of policy needs no new answer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct LearntName {
    /// The number of its first answer, with its place in the low bits.
    pub link: u64,
    /// The number of the pod's last answer for it.
    pub answer: u64,
    pub term: Term,
    pub patterns: Patterns,
    pub name: Name,
}

impl LearntName {
    pub const OF_A_POD: u32 = 1024;
}

/// What `dns_in_use` matches: an address that a pod has a connection to, or with [`Address::NONE`], its name. A change
/// of policy judges the connection again, so these are kept after they expire.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[non_exhaustive]
pub struct InUse {
    pub pod: InterfaceIndex,
    /// The low half of the name's.
    pub link: u32,
    pub address: Address,
}

impl InUse {
    #[inline(always)]
    pub fn new(pod: InterfaceIndex, link: u64, address: &Address) -> Self {
        Self { pod, link: link as u32, address: *address }
    }
}
