//! What one pod has under way with its resolvers.

use bytemuck::{Pod, Zeroable};

use super::{Assembly, Loop, until};

/// The value of `dns_clients`. Whoever changes it, or the pod's entries in the other maps, holds its lock.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Client {
    pub lock: u64,
    /// How many of its answers have had addresses.
    pub answers: u64,
    pub last_question: u32,
    pub last_stream: u32,
    /// What the last search found.
    pub place: u32,
    _pad: u32,
    pub questions: [Question; Client::QUESTIONS as usize],
    pub streams: [Stream; Client::STREAMS as usize],
    /// Each has the buffer with its number. The first is for datagrams that are whole.
    pub assemblies: [Assembly; Client::ASSEMBLIES as usize],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Question {
    /// Of the server, the port, the id, the name and the type.
    pub hash: u32,
    pub deadline: u32,
}

/// A TCP connection. Each array has the pod's direction, and then the server's.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Stream {
    /// Of its ends.
    pub hash: u64,
    /// The sequence numbers of the SYN, and of the first byte in the buffer, where a message begins.
    pub first: [u32; 2],
    pub next: [u32; 2],
    /// Whether those are known. A guess would let the text in a record pass for a message.
    pub is_known: [u16; 2],
    pub is_open: u32,
}

const NOWHERE: u32 = u32::MAX;

impl Client {
    /// How many of each may be under way at once.
    pub const QUESTIONS: u32 = 512;
    pub const STREAMS: u32 = 256;
    pub const ASSEMBLIES: u32 = 32;
    /// glibc waits for an answer for at most 30 s.
    const QUESTION_TIMEOUT: u32 = 30;
    /// Fragments travel together, and a later datagram may have the same id.
    const FRAGMENT_TIMEOUT: u32 = 2;

    #[inline(always)]
    fn question(&mut self, place: u32) -> &mut Question {
        &mut self.questions[(place % Self::QUESTIONS) as usize]
    }

    /// It passes over the questions that still wait, unless all do.
    #[inline(always)]
    pub fn ask<L: Loop>(&mut self, hash: u32, now: u32) {
        L::repeat(Self::QUESTIONS + 1, |_| {
            self.last_question = self.last_question.wrapping_add(1);
            until(self.question(self.last_question).deadline < now)
        });
        *self.question(self.last_question) = Question { hash, deadline: now + Self::QUESTION_TIMEOUT };
    }

    #[inline(always)]
    pub fn has_asked<L: Loop>(&mut self, hash: u32, now: u32) -> bool {
        self.place = NOWHERE;
        L::repeat(Self::QUESTIONS, |age| {
            let place = self.last_question.wrapping_sub(age) % Self::QUESTIONS;
            if self.question(place).hash == hash && self.question(place).deadline >= now {
                self.place = place;
            }
            until(self.place != NOWHERE)
        });
        self.place != NOWHERE
    }

    /// Ends the question that [`Self::has_asked`] has just found.
    #[inline(always)]
    pub fn note_answer(&mut self) {
        self.question(self.place).deadline = 0;
    }

    #[inline(always)]
    pub fn stream(&mut self, place: u32) -> &mut Stream {
        &mut self.streams[(place % Self::STREAMS) as usize]
    }

    /// The place of a stream. One that `is_new` takes that of a closed one, if there is any.
    #[inline(always)]
    pub fn find_stream<L: Loop>(&mut self, hash: u64, is_new: bool) -> Option<u32> {
        self.place = NOWHERE;
        L::repeat(Self::STREAMS, |age| {
            let place = self.last_stream.wrapping_sub(age) % Self::STREAMS;
            if self.stream(place).hash == hash {
                self.place = place;
            }
            until(self.place != NOWHERE)
        });
        if self.place == NOWHERE && is_new {
            L::repeat(Self::STREAMS + 1, |_| {
                self.last_stream = self.last_stream.wrapping_add(1);
                until(self.stream(self.last_stream).is_open == 0)
            });
            *self.stream(self.last_stream) = Stream { hash, ..Stream::zeroed() };
            self.place = self.last_stream % Self::STREAMS;
        }
        (self.place != NOWHERE).then_some(self.place)
    }

    #[inline(always)]
    pub fn assembly(&mut self, place: u32) -> &mut Assembly {
        &mut self.assemblies[(place % Self::ASSEMBLIES) as usize]
    }

    /// The place of the owner's assembly. A new one is the first that is free, or else the one that has waited longest.
    #[inline(always)]
    pub fn find_assembly<L: Loop>(&mut self, owner: u64, is_datagram: bool, now: u32) -> u32 {
        self.place = 1;
        L::repeat(Self::ASSEMBLIES - 1, |turn| {
            let Assembly { owner: its, seen, .. } = *self.assembly(turn + 1);
            let is_own = its == owner && seen != 0;
            if is_own || seen < self.assembly(self.place).seen {
                self.place = turn + 1;
            }
            until(is_own)
        });
        let assembly = self.assembly(self.place);
        let is_stale = assembly.seen == 0 || is_datagram && assembly.seen + Self::FRAGMENT_TIMEOUT < now;
        if assembly.owner != owner || is_stale {
            *assembly = Assembly { owner, ..Assembly::zeroed() };
        }
        assembly.seen = now.max(1);
        self.place
    }
}
