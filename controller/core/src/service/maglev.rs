//! Maglev tables. Nodes with the same backends make the same table, whatever order their slots are in.

use tidegate_common::maglev::{CELLS, CELLS_IN_ROW, Row, RowKey, hash};
use tidegate_common::{Backend, SetId};

use crate::{Op, Tables};

pub(super) const ROWS: usize = CELLS.div_ceil(CELLS_IN_ROW) as usize;
const FREE: u16 = u16::MAX;

/// The operations that give `set` the table for the backends in these slots.
pub(super) fn update(tables: &Tables, set: SetId, slots: &[Backend]) -> Vec<Op> {
    // One backend needs no table, and too many do not fit in one.
    if !(2..=CELLS as usize).contains(&slots.len()) {
        return remove(tables, set).collect();
    }
    let cells = fill(slots);
    let rows = (0..).zip(cells.as_chunks().0).map(|(row, &slots)| (RowKey { set, row }, Row { slots }));
    let changed = rows.filter(|(key, row)| tables.maglev_rows.get(key) != Some(row));
    changed.map(|(key, row)| Op::MaglevRow(key, Some(row))).collect()
}

pub(super) fn remove(tables: &Tables, set: SetId) -> impl Iterator<Item = Op> {
    let rows = tables.maglev_rows.range(RowKey { set, row: 0 }..=RowKey { set, row: u32::MAX });
    rows.map(|(&key, _)| Op::MaglevRow(key, None))
}

/// Each backend has its own order of preference among the cells. They take turns to claim the best that is free.
fn fill(slots: &[Backend]) -> Vec<u16> {
    let mut by_address = Vec::from_iter(slots.iter().zip(0..));
    by_address.sort_unstable();
    let mut walks = Vec::from_iter(by_address.into_iter().map(|(backend, slot)| {
        let seed = hash(&backend.address, backend.port);
        (slot, seed as u32 % CELLS, 1 + (seed >> 32) as u32 % (CELLS - 1))
    }));
    let mut cells = vec![FREE; CELLS as usize];
    for turn in (0..walks.len()).cycle().take(cells.len()) {
        let (slot, cell, step) = &mut walks[turn];
        while cells[*cell as usize] != FREE {
            *cell = (*cell + *step) % CELLS;
        }
        cells[*cell as usize] = *slot;
    }
    cells.resize(CELLS.next_multiple_of(CELLS_IN_ROW) as usize, 0);
    cells
}
