//! Puts a new map in the place of a pinned one, while the hooks still run programs that use the old.
//!
//! The controller's maps stand still meanwhile, so one copy does. `flows` does not. The old one stays pinned in
//! `retired/` until every hook has the new programs, and whichever agent gets that far merges it. In between,
//! old and new programs meet in `flows_pending`, where a flow stays behind when it is confirmed.
//!
//! Any other map that the programs write stays pinned as `outgoing_NAME` for as long. New programs use it too.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use aya::maps::Map;
use bytemuck::pod_read_unaligned;
use tidegate_common::{Flow, Settings};

use super::{FLOWS, FLOWS_PENDING, RULE_COUNTERS, RawMap, State, remove_if_present, replace_pin, uptime};

const RETIRED: &str = "retired";

/// The maps whose outgoing copy the programs can use, each with the setting that makes them.
pub(super) const DOUBLED: [(&str, u32); 3] = [
    (FLOWS_PENDING, Settings::OUTGOING_FLOWS_PENDING),
    ("fragments", Settings::OUTGOING_FRAGMENTS),
    ("affinity", Settings::OUTGOING_AFFINITY),
];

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
            try_visit(&old, |key, value| {
                new.put(key, value).or_else(|it| if is_spare(&it) { Ok(()) } else { Err(it) })
            })
            .context("the new map does not take the entries of the old")?;
        }
        let outgoing = pin_dir.join(outgoing_name(name));
        if (is_doubled || name == RULE_COUNTERS) && !outgoing.exists() {
            fs::hard_link(&pin, outgoing)?;
        }
        let retired = pin_dir.join(RETIRED).join(old.id().to_string());
        if name == FLOWS && !retired.exists() {
            fs::create_dir_all(pin_dir.join(RETIRED))?;
            fs::hard_link(&pin, retired)?;
        }
        tracing::info!("{name} now holds {} entries, and not {}", new.capacity(), old.capacity());
        Ok(())
    })
}

/// Brings `flows` and the rules' counters up to date with what old programs have done. It is due just before hooks get new programs.
pub fn catch_up_flows(pin_dir: &Path) -> Result<()> {
    for pin in retired(pin_dir)? {
        let pending = RawMap::open(&shared_with_old_programs(pin_dir, FLOWS_PENDING))?;
        merge(&RawMap::open(&pin)?, &RawMap::open(&pin_dir.join(FLOWS))?, &pending)
            .with_context(|| format!("cannot take over the flows of {}", pin.display()))?;
    }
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
    try_visit(&old, copy).with_context(|| format!("cannot take over the entries of {}", outgoing.display()))
}

fn is_full(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ArgumentListTooLong
}

/// Stops at the first failure.
fn try_visit(map: &RawMap, mut visitor: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut outcome = Ok(());
    map.visit(|key, value| {
        if outcome.is_ok() {
            outcome = visitor(key, value);
        }
    })?;
    outcome
}

/// For when no hook has an old program any more.
pub fn finish_handover(pin_dir: &Path) -> Result<()> {
    catch_up_flows(pin_dir)?;
    for (name, _) in DOUBLED {
        carry_over(pin_dir, name, |_, new| new.into())?;
    }
    remove_retired(pin_dir).context("cannot unpin the old maps")
}

pub(super) fn remove_retired(pin_dir: &Path) -> io::Result<()> {
    retired(pin_dir)?.into_iter().try_for_each(fs::remove_file)?;
    for name in DOUBLED.map(|(name, _)| name).into_iter().chain([RULE_COUNTERS]) {
        remove_if_present(&pin_dir.join(outgoing_name(name)))?;
    }
    if pin_dir.join(RETIRED).exists() { fs::remove_dir(pin_dir.join(RETIRED)) } else { Ok(()) }
}

/// There are several if an agent was killed, and the next asked for yet another capacity.
fn retired(pin_dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(pin_dir.join(RETIRED)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// Of two entries with one key, that with the later deadline wins. A connection that either side has closed
/// has moved to `pending`, and must not come back.
fn merge(old: &RawMap, new: &RawMap, pending: &RawMap) -> Result<()> {
    let now = uptime()?.as_secs() as u32;
    let deadline = |value: &[u8]| pod_read_unaligned::<Flow>(value).deadline;
    let is_closed = |value: &[u8]| State::of(&pod_read_unaligned(value)) == State::Closed;
    try_visit(pending, |key, value| if is_closed(value) { new.delete(key) } else { Ok(()) })?;
    let mut left_out = 0;
    try_visit(old, |key, value| {
        let known_until = new.get(key)?.map_or(now, |known| deadline(&known));
        if deadline(value) <= known_until || pending.get(key)?.is_some_and(|value| is_closed(&value)) {
            return Ok(());
        }
        match new.put(key, value) {
            // As for any flow that finds the table full, the pending copy carries on.
            Err(error) if is_full(&error) => left_out += 1,
            outcome => outcome?,
        }
        Ok(())
    })?;
    if left_out > 0 {
        tracing::warn!("{FLOWS} filled up while it was resized: {left_out} entries found no room");
    }
    Ok(())
}
