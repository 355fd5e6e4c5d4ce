//! Puts messages together from fragments or TCP segments, which may come in any order and overlap.

use bytemuck::{Pod, Zeroable};

use super::{Loop, index, until};

/// The value of `dns_buffers`. With the kernel's header it takes 16 KiB.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Buffer {
    pub bytes: [u8; (Buffer::CAPACITY + Buffer::CHUNK) as usize],
}

impl Buffer {
    pub const CAPACITY: u32 = 16_000;
    /// The most bytes that are copied at once. The verifier wants room for that many after any offset.
    pub const CHUNK: u32 = 256;

    /// Past the capacity, the bytes mean nothing.
    #[inline(always)]
    pub fn get<const LENGTH: usize>(&self, at: u32) -> [u8; LENGTH] {
        let at = index(at);
        self.bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; LENGTH])
    }

    #[inline(always)]
    pub fn short(&self, at: u32) -> u32 {
        u16::from_be_bytes(self.get(at)).into()
    }

    #[inline(always)]
    pub fn long(&self, at: u32) -> u32 {
        u32::from_be_bytes(self.get(at))
    }
}

/// Which bytes of a [`Buffer`] have arrived.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Assembly {
    /// A hash of its datagram, or of one direction of its connection.
    pub owner: u64,
    /// The second of its last piece. It is 0 while it is free.
    pub seen: u32,
    /// The pod's.
    pub port: u32,
    /// Where the next message begins, and the first gap.
    pub start: u32,
    pub filled: u32,
    /// What has arrived after a gap. One that ends by `filled` is free.
    pub islands: [Island; Assembly::ISLANDS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Island {
    pub from: u16,
    pub to: u16,
}

impl Assembly {
    const ISLANDS: usize = 8;

    /// With too many gaps, the bytes are forgotten.
    #[inline(always)]
    pub fn add<L: Loop>(&mut self, from: u32, to: u32) {
        const ISLANDS: u32 = Assembly::ISLANDS as u32;
        if from <= self.filled {
            self.filled = self.filled.max(to);
            // In each lap, the bytes reach at least one more island, or none ever.
            return L::repeat(if self.end() > self.filled { ISLANDS * ISLANDS } else { 0 }, |turn| {
                let island = self.islands[(turn % ISLANDS) as usize];
                if u32::from(island.from) <= self.filled {
                    self.filled = self.filled.max(island.to.into());
                }
                until(false)
            });
        }
        // The first lap looks for an island that the bytes touch, and the second for a free one.
        L::repeat(2 * ISLANDS, |turn| {
            let (island, from, to) = (&mut self.islands[(turn % ISLANDS) as usize], from as u16, to as u16);
            if turn >= ISLANDS && u32::from(island.to) <= self.filled {
                *island = Island { from, to };
            }
            let touches = from <= island.to && island.from <= to;
            if touches {
                *island = Island { from: from.min(island.from), to: to.max(island.to) };
            }
            until(touches)
        });
    }

    /// Where the last byte that has arrived ends.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        // Without branches, of which the verifier would try every combination.
        let later = |end: u32, other: u32| other + (end.wrapping_sub(other) & sign(other.wrapping_sub(end)));
        self.islands.iter().fold(self.filled, |end, island| later(end, island.to.into()))
    }

    /// Moves the next message to the buffer's beginning.
    #[inline(always)]
    pub fn compact<L: Loop>(&mut self, buffer: &mut Buffer) {
        L::repeat(self.end().saturating_sub(self.start), |at| {
            let [byte] = buffer.get(self.start + at);
            buffer.bytes.get_mut(index(at)).into_iter().for_each(|place| *place = byte);
            until(false)
        });
        L::repeat(Self::ISLANDS as u32, |place| {
            let island = &mut self.islands[place as usize % Self::ISLANDS];
            let moved = |at: u16| u32::from(at).saturating_sub(self.start) as u16;
            *island = Island { from: moved(island.from), to: moved(island.to) };
            until(false)
        });
        (self.filled, self.start) = (self.filled.saturating_sub(self.start), 0);
    }
}

/// All ones if the number is negative.
#[inline(always)]
fn sign(number: u32) -> u32 {
    core::hint::black_box((number as i32 >> 31) as u32)
}
