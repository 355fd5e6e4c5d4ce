//! A domain name, and the keys of `policy_peers` under which rules can list it.

use core::hash::Hasher;

use bytemuck::{Pod, Zeroable, cast, cast_ref};
use siphasher::sip128::{Hasher128, SipHasher24};

use super::{Loop, index};
use crate::table::mix;
use crate::{Network, NetworkKey};

/// In lower case, with dots between its labels and none at its end. Zeroes fill the rest.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Name {
    pub text: [u8; Name::LONGEST + 1],
    /// A label has a dot, or a byte that is not printable ASCII. Such a name equals no other.
    pub is_odd: u8,
    pub length: u8,
}

impl Name {
    pub const LONGEST: usize = 253;

    /// `None` unless every label has 1 to 63 printable characters, and they fit.
    pub fn new(text: &str) -> Option<Self> {
        let mut name = Self::zeroed();
        let is_whole = text.strip_suffix('.').unwrap_or(text).split('.').all(|label| {
            (1..64).contains(&label.len()) && name.begin_label() && label.bytes().all(|byte| name.push(byte))
        });
        (is_whole && name.is_odd == 0).then_some(name)
    }

    pub fn as_str(&self) -> &str {
        self.text.get(..self.length.into()).and_then(|text| str::from_utf8(text).ok()).unwrap_or_default()
    }

    #[inline(always)]
    pub(super) fn begin_label(&mut self) -> bool {
        self.length == 0 || self.put(b'.')
    }

    /// Returns whether there was room.
    #[inline(always)]
    pub(super) fn push(&mut self, byte: u8) -> bool {
        if !byte.is_ascii_graphic() || byte == b'.' {
            self.is_odd = 1;
        }
        self.put(byte.to_ascii_lowercase())
    }

    #[inline(always)]
    fn put(&mut self, byte: u8) -> bool {
        let Some(place) = self.text[..Self::LONGEST].get_mut(usize::from(self.length)) else { return false };
        *place = byte;
        self.length += 1;
        true
    }

    #[inline(always)]
    fn words(&self) -> &[u64; 32] {
        cast_ref(self)
    }

    #[inline(never)]
    pub fn is(&self, other: &Self) -> bool {
        let mut differences = u64::from(self.is_odd);
        for (one, other) in self.words().iter().zip(other.words()) {
            // Or else the compiler would load all words first, on to the stack.
            differences = core::hint::black_box(differences | one ^ other);
        }
        differences == 0
    }

    /// An assignment would go by way of the stack.
    #[inline(never)]
    pub fn copy_from(&mut self, other: &Self) {
        *self = *other;
    }

    /// A quick hash, which anyone can make collide.
    #[inline(never)]
    pub fn digest(&self) -> u64 {
        self.words().iter().fold(0, |hash, word| mix(hash ^ word, super::ODD))
    }
}

/// It stands for a name in a key. Whoever finds a second name with the same hash gets the first's permissions.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct NameHash {
    pub words: [u64; 2],
}

/// The patterns that match one name. A name is hashed from its end, so the hashes of its parents come on the way.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Patterns {
    pub exact: NameHash,
    /// Those of two labels, of three, and so on.
    pub parents: [NameHash; Patterns::DEEPEST - 1],
    /// While the name is hashed, the bytes that wait.
    word: u64,
    pub labels: u32,
    _pad: u32,
}

impl Patterns {
    /// The most labels that may follow `*.`.
    pub const DEEPEST: usize = 10;
    /// In place of an address family, in a key of `policy_peers`.
    pub const EXACT: u32 = 1;
    pub const WILDCARD: u32 = 2;
    /// The top bit of a word, which no ASCII byte has, marks a label's start.
    const START: u64 = 1 << 63;

    pub fn of(name: &Name) -> Self {
        let mut patterns = Self::zeroed();
        patterns.fill::<super::OnHost>(name);
        patterns
    }

    #[inline(always)]
    pub fn fill<L: Loop>(&mut self, name: &Name) {
        (self.exact, self.word, self.labels) = (NameHash::zeroed(), 0, 0);
        L::repeat(u32::from(name.length) + 1, |turn| {
            let place = usize::from(name.length).wrapping_sub(turn as usize + 1);
            self.take(name.text.get(place).copied().unwrap_or(b'.'));
            super::until(false)
        });
    }

    #[inline(always)]
    fn take(&mut self, byte: u8) {
        if byte == b'.' || self.word >> 56 != 0 {
            let mut hasher = SipHasher24::new_with_keys(self.exact.words[0], self.exact.words[1]);
            hasher.write_u64(self.word | if byte == b'.' { Self::START } else { 0 });
            let hash = hasher.finish128();
            (self.exact.words, self.word) = ([hash.h1, hash.h2], 0);
        }
        if byte != b'.' {
            self.word = self.word << 8 | u64::from(byte);
            return;
        }
        if let Some(parent) = self.parents.get_mut(index(self.labels.wrapping_sub(1))) {
            *parent = self.exact;
        }
        self.labels += 1;
    }

    /// How many patterns match.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        1 + self.labels.saturating_sub(2).min(Self::DEEPEST as u32 - 1)
    }

    /// The exact pattern is the first, and the wildcards follow from the longest to the shortest.
    #[inline(always)]
    pub fn get(&self, place: u32) -> Network {
        match self.parents.get(index(self.count().wrapping_sub(place + 1))) {
            Some(parent) if place != 0 => network(Self::WILDCARD, parent),
            _ => network(Self::EXACT, &self.exact),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = NetworkKey> {
        (0..self.count()).map(|place| NetworkKey { prefix_len: Network::BITS, data: self.get(place) })
    }
}

#[inline(always)]
fn network(family: u32, hash: &NameHash) -> Network {
    Network { family, _pad: 0, address: cast(*hash) }
}
