//! Moves flows to the new place, once every hook's programs use it.

use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use tidegate_common::LAYOUT_VERSION;
use tidegate_common::table::{FlowRecord, State, Words};

use super::mapped::Mapped;
use super::{OUTGOING, STATE, TABLE, layout1, read_state, table_of, visit_records, write_state};
use crate::bpf::clock::now;
use crate::bpf::{RawMap, layout, remove_if_present};

/// Far longer than a program runs, also on a virtual CPU that has to wait its turn.
const IN_FLIGHT: Duration = Duration::from_millis(50);

/// Call it once no hook has an old program.
pub(crate) fn finish(pin_dir: &Path) -> Result<()> {
    let Some(mut state) = read_state(pin_dir)? else { return Ok(()) };
    if state.active != state.desired {
        // From the next step on, a release of layout 1 would miss flows.
        layout::store(pin_dir, LAYOUT_VERSION)?;
        state.draining = state.active;
        write_state(&pin_dir.join(STATE), &state)?;
        state.active = state.desired;
        write_state(&pin_dir.join(STATE), &state)?;
    }
    drain(pin_dir)?;
    if state.active == State::LAYOUT_1 {
        layout::store(pin_dir, 1)?;
        [TABLE, OUTGOING, STATE].iter().try_for_each(|name| remove_if_present(&pin_dir.join(name)))?;
    } else {
        remove_spare_pins(pin_dir)?;
    }
    Ok(())
}

pub(crate) fn remove_spare_pins(pin_dir: &Path) -> io::Result<()> {
    remove_if_present(&pin_dir.join(OUTGOING))?;
    layout1::remove_pins(pin_dir)
}

/// Empties the place that flows are leaving, if there is one.
pub(super) fn drain(pin_dir: &Path) -> Result<()> {
    let Some(mut state) = read_state(pin_dir)?.filter(|state| state.draining != 0) else { return Ok(()) };
    if state.draining != state.active {
        thread::sleep(IN_FLIGHT);
        move_flows(pin_dir, &state).context("cannot move the flows")?;
    }
    state.draining = 0;
    write_state(&pin_dir.join(STATE), &state)
}

fn move_flows(pin_dir: &Path, state: &State) -> Result<()> {
    let table = |groups| anyhow::Ok(table_of(pin_dir, groups)?.map(|(_, map)| map));
    let (mut moved, mut left_out) = (0, 0);
    match (table(state.draining)?, table(state.active)?, layout1::Maps::open(pin_dir)?) {
        (Some(from), None, Some(to)) => moved = to_layout_1(&from, &to)?,
        (from, Some(to), old) => {
            let to = Mapped::whole(&to, state.seed)?;
            let mut put =
                |record: &_, now| *(if to.put(record, now) { &mut moved } else { &mut left_out }) += 1;
            match (from, old) {
                (Some(from), _) => between_tables(&from, &to, put)?,
                (None, Some(old)) => old.drain(|key, now| to.find(key, now).is_some(), &mut put)?,
                (None, None) => {}
            }
            left_out += to.evicted.get();
        }
        // Something else has removed a pin.
        _ => {}
    }
    tracing::info!("moved {moved} flows");
    if left_out > 0 {
        tracing::warn!("{left_out} flows found no room in the new table");
    }
    Ok(())
}

/// Packets use the old record until it is ended, which fails if one has just changed it.
fn between_tables(from: &RawMap, to: &Mapped, mut put: impl FnMut(&FlowRecord, u32)) -> io::Result<()> {
    // Kept flows go first, since nothing can evict them from a smaller table.
    [true, false].into_iter().try_for_each(|only_kept| {
        visit_records(from, |shared, first| {
            let (mut record, now) = (*first, now()?);
            if only_kept && !record.life.is_kept() {
                return Ok(());
            }
            while record.life.is_live(now) {
                put(&record, now);
                if shared.replace_life(record.life, record.life.ended()) {
                    break;
                }
                to.end(&record.request, now);
                record = shared.view(|record| *record);
            }
            Ok(())
        })
    })
}

/// Programs ask layout 1 first, so a record must outlast those that have just missed it there.
fn to_layout_1(from: &RawMap, to: &layout1::Maps) -> io::Result<usize> {
    let (mut moved, now) = (0, now()?);
    visit_records(from, |_, record| {
        moved += usize::from(record.life.is_live(now));
        if record.life.is_live(now) { to.put(record, now) } else { Ok(()) }
    })?;
    thread::sleep(IN_FLIGHT);
    visit_records(from, |shared, _| {
        shared.set(0, bytemuck::cast(shared.life().ended()));
        Ok(())
    })?;
    Ok(moved)
}
