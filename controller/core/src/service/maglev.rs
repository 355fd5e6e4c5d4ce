//! Maglev tables. Nodes with the same backends make the same table, whatever order their slots are in.

use std::array;

use tidegate_common::maglev::{CELLS, CELLS_IN_ROW, Row, RowKey, hash, short};
use tidegate_common::{Backend, SetId};

use crate::{Op, Tables};

const FREE: u16 = u16::MAX;

/// One backend needs no table. With too many to fit in one, those that are ready may be few enough.
pub(super) fn rows_for(backends: usize) -> usize {
    match backends {
        0 | 1 => 0,
        2..=short::MOST_BACKENDS => short::CELLS.div_ceil(short::CELLS_IN_ROW) as usize,
        _ => CELLS.div_ceil(CELLS_IN_ROW) as usize,
    }
}

/// The operations that give `set` the table for the backends in these slots. A table of the other length goes first, to
/// make room.
pub(super) fn update(tables: &Tables, set: SetId, slots: &[Backend]) -> Vec<Op> {
    let (first, words) = match slots.len() {
        2..=short::MOST_BACKENDS => {
            let pack = |cells: &[u16]| cells.iter().rfold(0, |word, slot| word << 4 | slot);
            (short::FIRST_ROW, fill(slots, short::CELLS).chunks(4).map(pack).collect())
        }
        backends if (2..=CELLS as usize).contains(&backends) => (0, fill(slots, CELLS)),
        _ => return remove(tables, set).collect(),
    };
    let rows = (first..).zip(words.chunks(CELLS_IN_ROW as usize)).map(|(row, words)| {
        (RowKey { set, row }, Row { slots: array::from_fn(|place| words.get(place).copied().unwrap_or(0)) })
    });
    let changed = rows.filter(|(key, row)| tables.maglev_rows.get(key) != Some(row));
    let is_other = |op: &Op| matches!(op, Op::MaglevRow(key, _) if key.row & short::FIRST_ROW != first);
    remove(tables, set)
        .filter(is_other)
        .chain(changed.map(|(key, row)| Op::MaglevRow(key, Some(row))))
        .collect()
}

pub(super) fn remove(tables: &Tables, set: SetId) -> impl Iterator<Item = Op> {
    let rows = tables.maglev_rows.range(RowKey { set, row: 0 }..=RowKey { set, row: u32::MAX });
    rows.map(|(&key, _)| Op::MaglevRow(key, None))
}

/// Each backend has its own order of preference among the cells. They take turns to claim the best that is free.
fn fill(slots: &[Backend], length: u32) -> Vec<u16> {
    let mut by_address = Vec::from_iter(slots.iter().zip(0..));
    by_address.sort_unstable();
    let mut walks = Vec::from_iter(by_address.into_iter().map(|(backend, slot)| {
        let seed = hash(&backend.address, backend.port);
        (slot, seed as u32 % length, 1 + (seed >> 32) as u32 % (length - 1))
    }));
    let mut cells = vec![FREE; length as usize];
    for turn in (0..walks.len()).cycle().take(cells.len()) {
        let (slot, cell, step) = &mut walks[turn];
        while cells[*cell as usize] != FREE {
            *cell = (*cell + *step) % length;
        }
        cells[*cell as usize] = *slot;
    }
    cells
}
