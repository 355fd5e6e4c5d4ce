//! Brings SCTP's CRC32c in line with a change to the ports, without reading the rest of the packet.
//!
//! A CRC is linear: the change to it is the change to the data, shifted over the bytes from there to the
//! end. Shifting by `n` bytes is multiplying by `x^(8n)` modulo the polynomial.

use core::ops::ControlFlow;

use crate::kernel::repeat;

/// Castagnoli's, with the lowest power in the highest bit.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// `x^(8 * 2^i)`, for each bit of a length.
static SHIFTS: [u32; 16] = {
    let mut shifts = [1 << (31 - 8); 16];
    let mut bit = 1;
    while bit < shifts.len() {
        shifts[bit] = multiply(shifts[bit - 1], shifts[bit - 1]);
        bit += 1;
    }
    shifts
};

#[inline(always)]
const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let (mut product, mut step) = (0, 0);
    while step < u32::BITS {
        // Multiplying by a bit, where a branch would double the verifier's paths at each step.
        product ^= b * (a >> 31);
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
        a <<= 1;
        step += 1;
    }
    product
}

/// What to XOR the CRC with, after the first four of `length` bytes were XORed with `change`.
#[inline(never)]
pub fn change(mut change: u32, length: u32) -> u32 {
    repeat(SHIFTS.len() as u32, |bit| {
        if length >> bit & 1 == 1 {
            change = multiply(change, SHIFTS[core::hint::black_box(bit as usize) % SHIFTS.len()]);
        }
        ControlFlow::Continue(())
    });
    change
}
