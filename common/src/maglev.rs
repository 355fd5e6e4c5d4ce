//! Maglev tables: a flow's hash picks a cell, and the cell names a slot of the backend set.
//!
//! Nodes agree only while they share these numbers and this hash, so no release may change them.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Port, SetId};

/// A prime, so that every step visits every cell.
pub const CELLS: u32 = 16_381;
/// A map entry for each cell would take ten times the memory.
pub const CELLS_IN_ROW: u32 = 16;

/// A set of few backends has a short table, with four bits in a cell. Its rows have other numbers, so that release
/// 0.1.0 does not misread them.
pub mod short {
    use super::Row;

    pub const MOST_BACKENDS: usize = 16;
    pub const CELLS: u32 = 509;
    pub const CELLS_IN_ROW: u32 = 64;
    pub const FIRST_ROW: u32 = 1 << 16;

    #[inline(always)]
    pub fn slot(row: &Row, cell: u32) -> u32 {
        u32::from(row.slots[(cell % CELLS_IN_ROW / 4) as usize]) >> (cell % 4 * 4) & 0xf
    }
}

/// The key of `maglev_rows`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct RowKey {
    pub set: SetId,
    pub row: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Row {
    pub slots: [u16; CELLS_IN_ROW as usize],
}

#[inline(always)]
pub fn hash(address: &Address, port: Port) -> u64 {
    let [a, b, c, d] = address.words().map(|word| u64::from(u32::from_le(word)));
    mix(mix(mix(a | b << 32) ^ (c | d << 32)) ^ u64::from(port.number))
}

/// The client's end alone decides: a NodePort has another address on each node.
#[inline(always)]
pub fn cell(client: &Address, port: Port) -> u32 {
    (hash(client, port) % u64::from(CELLS)) as u32
}

/// SplitMix64's finaliser.
#[inline(always)]
fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
