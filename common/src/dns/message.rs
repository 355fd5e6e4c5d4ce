//! Reads a DNS message: its question, and the addresses that answer it.

use core::ops::ControlFlow;

use bytemuck::{Pod, Zeroable, cast};

use super::{Buffer, Loop, Name, until};
use crate::Address;

const HEADER: u32 = 12;
/// The type, class, TTL and length that follow a record's owner.
const FIELDS: u32 = 10;

const RESPONSE: u32 = 0x8000;
const OPCODE: u32 = 0x7800;
const TRUNCATED: u32 = 0x0200;
const ERROR: u32 = 0x000f;

/// A type, and the class IN.
const A: u32 = 1 << 16 | 1;
const CNAME: u32 = 5 << 16 | 1;
const AAAA: u32 = 28 << 16 | 1;
const ANY: u32 = 255 << 16 | 1;

/// A chain of CNAMEs takes one pass over the records if it is in order, and else up to one for each.
const MOST_PASSES: u32 = 16;
/// Compression lets two bytes stand for 255, so reading names is limited by the message's length.
const STEPS: u32 = 4096;
const STEPS_FOR_A_BYTE: u32 = 16;
/// A week, the longest that resolvers keep an answer.
const LONGEST_TTL: u32 = 7 * 24 * 60 * 60;

/// Values of [`Reader::state`].
const FINE: u32 = 0;
const PAST_END: u32 = 1;
const MALFORMED: u32 = 2;

/// Its places are offsets in the buffer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Reader {
    pub question: Name,
    /// Where the chain of CNAMEs has led so far.
    alias: Name,
    /// The last that was read.
    name: Name,
    /// The fields of the alias's address records. No message that fits has more.
    found: [u16; 1024],
    pub addresses: u32,
    start: u32,
    end: u32,
    at: u32,
    state: u32,
    steps: u32,
    /// The header's id and flags, and the question's type and class.
    id: u32,
    flags: u32,
    kind: u32,
    /// The least TTL in the chain.
    ttl: u32,
    /// A compressed name that is known to be the alias.
    alias_pointer: u32,
    has_skipped: u32,
    needs_pass: u32,
    /// Within a name: the next byte, and the bytes left of its label.
    cursor: u32,
    label: u32,
    has_jumped: u32,
}

impl Reader {
    /// Returns whether the message has one question, and that is well-formed.
    #[inline(always)]
    pub fn read_question<L: Loop>(&mut self, buffer: &Buffer, start: u32, length: u32) -> bool {
        (self.start, self.end, self.at) = (start, start + length, start + HEADER);
        (self.state, self.steps, self.addresses) = (FINE, STEPS + length * STEPS_FOR_A_BYTE, 0);
        (self.id, self.flags) = (buffer.short(start), buffer.short(start + 2));
        if length < HEADER || buffer.short(start + 4) != 1 {
            return false;
        }
        self.read_name::<L>(buffer);
        self.question.copy_from(&self.name);
        self.kind = buffer.long(self.at);
        self.at += 4;
        self.state == FINE && self.at <= self.end
    }

    #[inline(always)]
    pub fn is_response(&self) -> bool {
        self.flags & RESPONSE != 0
    }

    #[inline(always)]
    pub fn asks_for_addresses(&self) -> bool {
        matches!(self.kind, A | AAAA | ANY) && self.flags & OPCODE == 0 && self.question.is_odd == 0
    }

    /// What a question and its answer have in common.
    #[inline(always)]
    pub fn digest(&self) -> u64 {
        self.question.digest() ^ (u64::from(self.id) << 32 | u64::from(self.kind))
    }

    /// Goes on from the question, and returns whether the records are well-formed. A message that `is_cut` short, or
    /// says that it is truncated, counts up to its last whole record.
    #[inline(always)]
    pub fn read_records<L: Loop>(&mut self, buffer: &Buffer, is_cut: bool) -> bool {
        self.flags |= if is_cut { TRUNCATED } else { 0 };
        self.alias.copy_from(&self.question);
        (self.alias_pointer, self.ttl) = (0xc000 | HEADER, LONGEST_TTL);
        let first = self.at;
        L::repeat(MOST_PASSES, |_| {
            (self.at, self.addresses, self.has_skipped, self.needs_pass) = (first, 0, 0, 0);
            let count = |section: u32| buffer.short(self.start + 6 + 2 * section);
            L::repeat(count(0) + count(1) + count(2), |place| {
                self.read_record::<L>(buffer, place);
                until(self.state != FINE)
            });
            if self.state == PAST_END && self.flags & TRUNCATED != 0 {
                self.state = FINE;
            }
            until(self.state != FINE || self.needs_pass == 0)
        });
        if self.flags & ERROR | self.state | self.needs_pass != 0 {
            self.addresses = 0;
        }
        self.state == FINE
    }

    /// One of the [`Self::addresses`], with its TTL.
    #[inline(always)]
    pub fn address(&self, buffer: &Buffer, place: u32) -> (Address, u32) {
        let fields = self.found[place as usize % self.found.len()].into();
        let word = |place: u32| u32::from_ne_bytes(buffer.get(fields + FIELDS + 4 * place));
        let address = match buffer.long(fields) {
            A => Address::from_v4_word(word(0)),
            _ => cast([word(0), word(1), word(2), word(3)]),
        };
        (address, ttl_at(buffer, fields).min(self.ttl))
    }

    #[inline(always)]
    fn read_record<L: Loop>(&mut self, buffer: &Buffer, place: u32) {
        let is_for_alias = self.read_owner::<L>(buffer);
        let (fields, kind, length) = (self.at, buffer.long(self.at), buffer.short(self.at + 8));
        let next = fields + FIELDS + length;
        if self.state != FINE {
            return;
        }
        if next > self.end {
            return self.state = PAST_END;
        }
        self.at += FIELDS;
        match kind {
            A => self.at += 4,
            AAAA => self.at += 16,
            CNAME => self.read_name::<L>(buffer),
            _ => return self.at = next,
        }
        if self.state != FINE || self.at != next {
            return self.state = MALFORMED;
        }
        // Only the first section answers the question.
        if place >= buffer.short(self.start + 6) {
            return;
        }
        if !is_for_alias {
            self.has_skipped = 1;
        } else if kind == CNAME {
            self.alias.copy_from(&self.name);
            (self.alias_pointer, self.addresses) = (u32::MAX, 0);
            self.ttl = self.ttl.min(ttl_at(buffer, fields));
            self.needs_pass = self.has_skipped;
        } else if self.kind == kind || self.kind == ANY {
            self.found[self.addresses as usize % self.found.len()] = fields as u16;
            self.addresses += 1;
        }
    }

    /// Returns whether it is the alias.
    #[inline(always)]
    fn read_owner<L: Loop>(&mut self, buffer: &Buffer) -> bool {
        let pointer = buffer.short(self.at);
        // In a later pass, it may lead forward from here.
        if pointer == self.alias_pointer && self.start + (pointer & 0x3fff) < self.at {
            self.at += 2;
            return true;
        }
        self.read_name::<L>(buffer);
        let is_alias = self.state == FINE && self.name.is(&self.alias);
        if is_alias && pointer >= 0xc000 {
            self.alias_pointer = pointer;
        }
        is_alias
    }

    #[inline(never)]
    fn read_name<L: Loop>(&mut self, buffer: &Buffer) {
        self.name = Name::zeroed();
        (self.cursor, self.label, self.has_jumped) = (self.at, 0, 0);
        L::repeat(self.steps + 1, |_| match self.step(buffer) {
            Ok(flow) => flow,
            Err(state) => {
                self.state = state;
                ControlFlow::Break(())
            }
        });
    }

    /// Takes one byte of a name, or one pointer.
    #[inline(always)]
    fn step(&mut self, buffer: &Buffer) -> Result<ControlFlow<()>, u32> {
        self.steps = self.steps.checked_sub(1).ok_or(MALFORMED)?;
        let [byte] = buffer.get(self.cursor);
        let is_pointer = self.label == 0 && byte >= 0xc0;
        let next = self.cursor + if is_pointer { 2 } else { 1 };
        if next > self.end {
            return Err(PAST_END);
        }
        if self.has_jumped == 0 {
            (self.at, self.has_jumped) = (next, is_pointer.into());
        }
        self.cursor = next;
        let is_fine = if self.label != 0 {
            self.label -= 1;
            self.name.push(byte)
        } else if is_pointer {
            self.cursor = self.start + (buffer.short(next - 2) & 0x3fff);
            // A loop must then pass a label, and ends when the name is too long.
            self.cursor < next - 2
        } else if byte == 0 {
            return Ok(ControlFlow::Break(()));
        } else {
            self.label = byte.into();
            byte < 64 && self.name.begin_label()
        };
        if is_fine { Ok(ControlFlow::Continue(())) } else { Err(MALFORMED) }
    }
}

/// RFC 2181 reads a TTL with its top bit set as 0.
#[inline(always)]
fn ttl_at(buffer: &Buffer, fields: u32) -> u32 {
    (buffer.long(fields + 4) as i32).max(0) as u32
}
