//! Puts a new map in the place of a pinned one, while the hooks still run programs that use the old.
//!
//! The controller's maps stand still meanwhile, so one copy does. A map that the programs write stays pinned as
//! `outgoing_NAME` until every hook has the new programs, which use it too. The flow table has [its own way](table).

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use bytemuck::pod_read_unaligned;
use tidegate_common::maps::{self, Handover, Map};

use super::pins::{self, outgoing_name, remove_if_present, replace_pin};
use super::table::{self, layout1};
use super::{RawMap, layout};

/// The maps whose outgoing copy the programs can use, each with the flag that tells them to.
pub(super) fn doubled() -> impl Iterator<Item = (&'static Map, u32)> {
    maps::ALL
        .iter()
        .filter_map(|map| if let Handover::Doubled(flag) = map.handover { Some((map, flag)) } else { None })
}

/// The pin leads to a whole map at every moment.
pub(super) fn pin(
    pin_dir: &Path,
    &Map { name, handover, is_expendable, .. }: &Map,
    map: &aya::maps::Map,
) -> Result<()> {
    let pin = pin_dir.join(name);
    replace_pin(pin_dir, name, |draft| {
        map.pin(draft)?;
        if !pin.exists() {
            return Ok(());
        }
        let (old, new) = (RawMap::open(&pin)?, RawMap::open(draft)?);
        let copied = match handover {
            // A copy made now would hide the later writes of old programs.
            Handover::Doubled(_) => Ok(()),
            _ if is_expendable => old.try_visit(|key, value| new.put_unless_full(key, value).map(drop)),
            _ => old.try_visit(|key, value| new.put(key, value)),
        };
        copied.context("the new map does not take the entries of the old")?;
        let outgoing = pin_dir.join(outgoing_name(name));
        if handover != Handover::Copied && !outgoing.exists() {
            fs::hard_link(&pin, outgoing)?;
        }
        tracing::info!("{name} now holds {} entries, and not {}", new.capacity(), old.capacity());
        Ok(())
    })
}

/// Copies what old programs have written to maps that new ones do not read. Call it just before hooks get new
/// programs.
pub fn catch_up_flows(pin_dir: &Path) -> Result<()> {
    layout1::merge_retired(pin_dir)?;
    // Counters only grow. What old programs count after new ones have begun is lost.
    let larger = |old: &[u8], new: &[u8]| {
        let words = |bytes: &[u8]| Vec::from_iter(bytes.chunks(8).map(pod_read_unaligned::<u64>));
        words(old).into_iter().zip(words(new)).flat_map(|(old, new)| old.max(new).to_ne_bytes()).collect()
    };
    let mut merged = maps::ALL.iter().filter(|map| map.handover == Handover::Merged);
    merged.try_for_each(|map| carry_over(pin_dir, map.name, larger))
}

/// Copies the entries of the outgoing map, if there is one. `both` gives the value for a key that the new one has too.
fn carry_over(pin_dir: &Path, name: &str, both: for<'a> fn(&'a [u8], &'a [u8]) -> Vec<u8>) -> Result<()> {
    let outgoing = pin_dir.join(outgoing_name(name));
    if !outgoing.exists() {
        return Ok(());
    }
    let (old, new) = (RawMap::open(&outgoing)?, RawMap::open(&pin_dir.join(name))?);
    let copy = |key: &[u8], _: &[u8]| {
        // The entry may have changed or gone since it was listed.
        let (Some(value), known) = (old.get(key)?, new.get(key)?) else { return Ok(()) };
        let value = known.as_ref().map(|known| both(&value, known)).unwrap_or(value);
        if known.as_ref() == Some(&value) {
            return Ok(());
        }
        new.put_unless_full(key, &value).map(drop)
    };
    old.try_visit(copy).with_context(|| format!("cannot take over the entries of {}", outgoing.display()))
}

/// Removes the outgoing maps. Call it once no hook has an old program.
pub fn finish_handover(pin_dir: &Path) -> Result<()> {
    catch_up_flows(pin_dir)?;
    for (map, _) in doubled() {
        carry_over(pin_dir, map.name, |_, new| new.into())?;
    }
    remove_outgoing(pin_dir).context("cannot unpin the old maps")?;
    table::finish(pin_dir)
}

fn remove_outgoing(pin_dir: &Path) -> io::Result<()> {
    let mut names = maps::ALL.iter().filter(|map| map.handover != Handover::Copied).map(|map| map.name);
    names.try_for_each(|name| remove_if_present(&pin_dir.join(outgoing_name(name))))?;
    layout1::remove_retired(pin_dir)
}

/// Removes what is kept beside the maps: their layout's version, the flows of layout 1, and what an interrupted handover left.
pub fn remove_records(pin_dir: &Path) -> io::Result<()> {
    remove_if_present(&pin_dir.join(pins::DRAFT))?;
    remove_outgoing(pin_dir)?;
    table::remove_spare_pins(pin_dir)?;
    layout::remove(pin_dir)
}
