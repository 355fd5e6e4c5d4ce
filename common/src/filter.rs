//! `frontend_filter`: a bit for each frontend's address and each NodePort, so that other traffic needs no hash
//! lookup. It has false positives, and no false negatives.

use crate::{Address, Family, FrontendKey, Port};

pub const WORDS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bit(u32);

impl Bit {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;

    #[inline(always)]
    fn hashed(value: u32) -> Self {
        Self(value.wrapping_mul(Self::GOLDEN_RATIO) >> (u32::BITS - (WORDS as u32 * u64::BITS).ilog2()))
    }

    #[inline(always)]
    pub fn of_address(address: &Address) -> Self {
        let fold = |sum: u32, word: &u32| sum.wrapping_mul(Self::GOLDEN_RATIO) ^ u32::from_be(*word);
        Self::hashed(address.words().iter().fold(0, fold))
    }

    #[inline(always)]
    pub fn of_node_port(protocol: u8, port: Port) -> Self {
        Self::hashed(u32::from(protocol) << 16 | u32::from(port.number))
    }

    pub fn of(key: &FrontendKey) -> Self {
        match Family::ALL.map(Address::any).contains(&key.address) {
            true => Self::of_node_port(key.protocol, key.port),
            false => Self::of_address(&key.address),
        }
    }

    #[inline(always)]
    pub fn word(self) -> u32 {
        self.0 / u64::BITS
    }

    #[inline(always)]
    pub fn mask(self) -> u64 {
        1 << (self.0 % u64::BITS)
    }
}
