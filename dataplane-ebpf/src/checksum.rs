//! The Internet checksum (RFC 1071) and changes to it (RFC 1624). Words are summed as they lie in the packet.

use core::ops::Add;

use tidegate_common::Address;

#[derive(Clone, Copy)]
pub struct Sum(u64);

impl Sum {
    pub const ZERO: Self = Self(0);

    #[inline(always)]
    pub fn word(word: u32) -> Self {
        Self(word.into())
    }

    /// Of a 16-bit field that holds this number.
    #[inline(always)]
    pub fn number(number: u16) -> Self {
        Self(number.to_be().into())
    }

    #[inline(always)]
    pub fn words<const N: usize>(words: [u32; N]) -> Self {
        Self(words.into_iter().map(u64::from).sum())
    }

    #[inline(always)]
    pub fn change(old: u32, new: u32) -> Self {
        Self::words([!old, new])
    }

    /// Right for IPv4 too: the marker in the stored form is a multiple of 0xffff, which counts as zero.
    #[inline(always)]
    pub fn address(address: &Address) -> Self {
        Self::words(*address.words())
    }

    #[inline(always)]
    pub fn negated(self) -> Self {
        Self((!self.fold()).into())
    }

    /// The product's top 16 bits are the sum of the others with its carries added back, for any sum below 2⁴⁸.
    #[inline(always)]
    pub fn fold(self) -> u16 {
        (self.0.wrapping_mul(0x0001_0001_0001_0001) >> 48) as u16
    }

    /// The checksum of the summed bytes.
    #[inline(always)]
    pub fn checksum(self) -> u16 {
        !self.fold()
    }

    /// The checksum that follows `old` after this change.
    #[inline(always)]
    pub fn applied_to(self, old: u16) -> u16 {
        (self + Self::word((!old).into())).checksum()
    }
}

impl Add for Sum {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}
