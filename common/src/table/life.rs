//! How far a connection has come, how long it may stay idle, and how much its record is worth.

use bytemuck::{Pod, Zeroable};

use crate::progress::{CONFIRMED, FINISHED, REOPENING, RESET, SEEN, SEQUENCED};
use crate::protocol;

/// What decides a flow's timeout. It follows from the protocol and both ends' progress.
pub mod phase {
    pub const FREE: u8 = 0;
    /// Somebody is writing the record.
    pub const CLAIMED: u8 = 1;
    pub const OPENING: u8 = 2;
    pub const UNANSWERED: u8 = 3;
    /// These three are lasting.
    pub const OPEN: u8 = 4;
    pub const HALF_CLOSED: u8 = 5;
    pub const STREAM: u8 = 6;
    /// Exchanges with pauses between them: a slow stream, or new sockets on one port.
    pub const ANSWERED_AGAIN: u8 = 7;
    /// These three expect no more packets.
    pub const ANSWERED: u8 = 8;
    pub const CLOSED: u8 = 9;
    pub const RESET: u8 = 10;
    /// Added to a lasting phase: the flow counts against a quota, and nothing evicts it.
    pub const KEPT: u8 = 16;
}

const TIMEOUTS: [u32; phase::KEPT as usize] = {
    let mut seconds = [0; phase::KEPT as usize];
    // Only a killed agent leaves a record claimed.
    seconds[phase::CLAIMED as usize] = 60;
    // Longer than the longest pause between two SYNs.
    seconds[phase::OPENING as usize] = 120;
    seconds[phase::UNANSWERED as usize] = 30;
    // These two are kube-proxy's defaults.
    seconds[phase::OPEN as usize] = 24 * 60 * 60;
    seconds[phase::HALF_CLOSED as usize] = 60 * 60;
    // Longer than netfilter's for UDP, and the same as its for SCTP.
    seconds[phase::STREAM as usize] = 210;
    seconds[phase::ANSWERED as usize] = 30;
    // netfilter's for a UDP stream.
    seconds[phase::ANSWERED_AGAIN as usize] = 120;
    // Linux's TIME_WAIT of 60 s, on a timer that may be an eighth late.
    seconds[phase::CLOSED as usize] = 68;
    seconds[phase::RESET as usize] = 10;
    seconds
};

/// The first word of a record.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct Life {
    /// The second of the last packet, on the monotonic clock.
    pub seen: u32,
    /// The [`progress`](crate::progress) of each end.
    pub client: u8,
    pub server: u8,
    pub phase: u8,
    /// Goes up when the record is reused.
    pub generation: u8,
}

impl Life {
    /// After this many seconds of silence, a flow that expects no more packets counts as over.
    pub const QUIET: u32 = 2;

    /// The life after a packet at `now` that brings this progress. The result is not [kept](phase::KEPT).
    #[inline(always)]
    pub fn after(self, protocol: u8, [client, server]: [u8; 2], now: u32) -> Self {
        let either = client | server;
        let phase = match (protocol == protocol::TCP, either & CONFIRMED != 0) {
            (false, true) => phase::STREAM,
            (false, false) if client & server & SEEN == 0 => phase::UNANSWERED,
            (false, false) if either & REOPENING == 0 => phase::ANSWERED,
            (false, false) => phase::ANSWERED_AGAIN,
            _ if either & RESET != 0 => phase::RESET,
            _ if client & server & FINISHED != 0 => phase::CLOSED,
            (true, false) => phase::OPENING,
            _ if either & FINISHED != 0 => phase::HALF_CLOSED,
            (true, true) => phase::OPEN,
        };
        Self { seen: now, client, server, phase, generation: self.generation }
    }

    #[inline(always)]
    pub fn kept(self) -> Self {
        Self { phase: self.phase | phase::KEPT, ..self }
    }

    #[inline(always)]
    pub fn ended(self) -> Self {
        Self { phase: phase::FREE, ..self }
    }

    #[inline(always)]
    pub fn timeout(self) -> u32 {
        TIMEOUTS[usize::from(self.phase % phase::KEPT)]
    }

    /// Another CPU's clock may be a tick ahead.
    #[inline(always)]
    pub fn idle(self, now: u32) -> u32 {
        (now.wrapping_sub(self.seen) as i32).max(0) as u32
    }

    /// Whether the record holds a flow, or is about to.
    #[inline(always)]
    pub(crate) fn is_in_use(self, now: u32) -> bool {
        self.phase != phase::FREE && self.has_time(now)
    }

    #[inline(always)]
    fn has_time(self, now: u32) -> bool {
        self.seen == now || self.idle(now) <= self.timeout()
    }

    #[inline(always)]
    pub fn is_live(self, now: u32) -> bool {
        self.phase > phase::CLAIMED && self.has_time(now)
    }

    #[inline(always)]
    pub fn is_lasting(self) -> bool {
        (phase::OPEN..=phase::STREAM).contains(&(self.phase % phase::KEPT))
    }

    #[inline(always)]
    pub fn is_kept(self) -> bool {
        self.phase & phase::KEPT != 0
    }

    /// Whether it is a kept, established TCP connection whose sequence numbers are both known.
    #[inline(always)]
    pub fn is_in_full_flow(self) -> bool {
        let bits = |progress, phase| {
            bytemuck::cast::<_, u64>(Self {
                seen: 0,
                client: progress,
                server: progress,
                phase,
                generation: 0,
            })
        };
        bytemuck::cast::<_, u64>(self) & bits(SEQUENCED | REOPENING, phase::KEPT)
            == bits(SEQUENCED, phase::KEPT)
    }

    /// From its first packet until it is closed, reset or ended, even if it has expired.
    #[inline(always)]
    pub fn is_open(self) -> bool {
        (phase::OPENING..=phase::ANSWERED).contains(&(self.phase % phase::KEPT))
    }

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        matches!(self.phase, phase::CLOSED | phase::RESET)
    }

    /// Whether it expects no more packets, and has had none in this second.
    #[inline(always)]
    pub fn is_spent(self, now: u32) -> bool {
        (phase::ANSWERED..=phase::RESET).contains(&self.phase) && self.idle(now) > 0
    }
}
