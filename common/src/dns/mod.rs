//! Egress by domain name: how the programs read DNS, and the maps in which they keep what it teaches.
//!
//! The programs run this code, and tests run it on the host. It keeps every loop's state in its structs, which lie in
//! maps: the verifier of Linux 6.1 takes a variable on the stack to keep the value that it has after one turn.

mod assembly;
mod client;
mod learnt;
mod message;
mod name;

use core::ops::ControlFlow;

pub use assembly::{Assembly, Buffer};
pub use client::{Client, Stream};
pub use learnt::{Bucket, InUse, LearntAddress, LearntName, Place, Server, Term};
pub use message::Reader;
pub use name::{Name, NameHash, Patterns};

pub const PORT: u16 = 53;
/// For quick hashes. They need no secret: a pod can crowd only its own places.
pub const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

/// A loop that the verifier walks once.
pub trait Loop {
    /// Calls `body` with `0..times` until it breaks.
    fn repeat(times: u32, body: impl FnMut(u32) -> ControlFlow<()>);
}

#[non_exhaustive]
pub struct OnHost;

impl Loop for OnHost {
    fn repeat(times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        _ = (0..times).try_for_each(body);
    }
}

/// What becomes of an answer to a pod that a `domainNames` rule selects. Each is a slot of `events`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Answer {
    Learnt = 35,
    /// It is an error, or has no address for its question.
    Empty,
    Malformed,
    Unasked,
    /// Counts packets, since these are not read.
    OtherServer,
    /// The kernel had no memory, or the pod's state stayed locked.
    Lost,
}

impl Answer {
    pub const ALL: [Self; 6] =
        [Self::Learnt, Self::Empty, Self::Malformed, Self::Unasked, Self::OtherServer, Self::Lost];

    pub fn label(self) -> &'static str {
        ["learnt", "empty", "malformed", "unasked", "other_server", "lost"]
            [self as usize - Self::Learnt as usize]
    }
}

/// The slot of `events` that counts the names and addresses which a pod lost to its quota while a rule needed them.
pub const EVICTED: u8 = 41;

#[inline(always)]
fn until(is_done: bool) -> ControlFlow<()> {
    if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

/// The compiler may compare one copy of a 32-bit number and index with another, and Linux 6.1 does not connect the two.
#[inline(always)]
pub fn index(number: u32) -> usize {
    core::hint::black_box(number as usize)
}
