//! Puts a new map in the place of a pinned one, while the hooks still run programs that use the old.
//!
//! The controller's maps stand still meanwhile, so one copy does. A map that the programs write stays pinned as
//! `outgoing_NAME` until every hook has the new programs, which use it too. The flow table has [its own way](table).

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use aya::maps::Map;
use bytemuck::pod_read_unaligned;
use tidegate_common::Settings;

use super::table::{self, layout1};
use super::{RULE_COUNTERS, RawMap, remove_if_present, replace_pin};

/// The maps whose outgoing copy the programs can use, each with the setting that makes them.
pub(super) const DOUBLED: [(&str, u32); 2] =
    [("fragments", Settings::OUTGOING_FRAGMENTS), ("affinity", Settings::OUTGOING_AFFINITY)];

pub(super) fn outgoing_name(name: &str) -> String {
    format!("outgoing_{name}")
}

/// The pin of the map that old programs use. After several interrupted handovers it is the first: the programs of
/// each have written to it.
pub(super) fn shared_with_old_programs(pin_dir: &Path, name: &str) -> PathBuf {
    Some(pin_dir.join(outgoing_name(name))).filter(|pin| pin.exists()).unwrap_or_else(|| pin_dir.join(name))
}

/// The pin leads to a whole map at every moment.
pub(super) fn pin(pin_dir: &Path, name: &str, map: &Map) -> Result<()> {
    let pin = pin_dir.join(name);
    replace_pin(pin_dir, name, |draft| {
        map.pin(draft)?;
        if !pin.exists() {
            return Ok(());
        }
        let (old, new) = (RawMap::open(&pin)?, RawMap::open(draft)?);
        let is_doubled = DOUBLED.iter().any(|&(doubled, _)| doubled == name);
        // A copy made now would hide what old programs go on to do.
        if !is_doubled {
            let is_spare = |error: &io::Error| name == RULE_COUNTERS && is_full(error);
            old.try_visit(|key, value| {
                new.put(key, value).or_else(|it| if is_spare(&it) { Ok(()) } else { Err(it) })
            })
            .context("the new map does not take the entries of the old")?;
        }
        let outgoing = pin_dir.join(outgoing_name(name));
        if (is_doubled || name == RULE_COUNTERS) && !outgoing.exists() {
            fs::hard_link(&pin, outgoing)?;
        }
        tracing::info!("{name} now holds {} entries, and not {}", new.capacity(), old.capacity());
        Ok(())
    })
}

/// Takes over what old programs have done where new ones would not see it. It is due just before hooks get new programs.
pub fn catch_up_flows(pin_dir: &Path) -> Result<()> {
    layout1::merge_retired(pin_dir)?;
    // Counters only grow. What old programs count after new ones have begun is lost.
    carry_over(pin_dir, RULE_COUNTERS, |old, new| {
        let words = |bytes| Vec::from_iter(<[u8]>::chunks(bytes, 8).map(pod_read_unaligned::<u64>));
        let larger = words(old).into_iter().zip(words(new)).flat_map(|(old, new)| old.max(new).to_ne_bytes());
        larger.collect()
    })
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
        new.put(key, &value).or_else(|error| if is_full(&error) { Ok(()) } else { Err(error) })
    };
    old.try_visit(copy).with_context(|| format!("cannot take over the entries of {}", outgoing.display()))
}

pub(super) fn is_full(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ArgumentListTooLong
}

/// For when no hook has an old program any more.
pub fn finish_handover(pin_dir: &Path) -> Result<()> {
    catch_up_flows(pin_dir)?;
    for (name, _) in DOUBLED {
        carry_over(pin_dir, name, |_, new| new.into())?;
    }
    remove_outgoing(pin_dir).context("cannot unpin the old maps")?;
    table::finish(pin_dir)
}

pub(super) fn remove_outgoing(pin_dir: &Path) -> io::Result<()> {
    let mut names = DOUBLED.map(|(name, _)| name).into_iter().chain([RULE_COUNTERS]);
    names.try_for_each(|name| remove_if_present(&pin_dir.join(outgoing_name(name))))?;
    layout1::remove_retired(pin_dir)
}
