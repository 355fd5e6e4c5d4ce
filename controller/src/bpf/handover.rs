//! Puts a new map in the place of a pinned one, while the hooks still run programs that use the old.
//!
//! The controller's maps stand still meanwhile, so one copy does. `flows` does not. The old one stays pinned in
//! `retired/` until every hook has the new programs, and whichever agent gets that far merges it. In between,
//! old and new programs meet in `flows_pending`, where a flow stays behind when it is confirmed.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use aya::maps::Map;
use bytemuck::pod_read_unaligned;
use tidegate_common::Flow;

use super::{FLOWS, FLOWS_PENDING, RawMap, State, replace_pin, uptime};

const RETIRED: &str = "retired";

/// The pin leads to a whole map at every moment.
pub(super) fn pin(pin_dir: &Path, name: &str, map: &Map) -> Result<()> {
    let pin = pin_dir.join(name);
    replace_pin(pin_dir, name, |draft| {
        map.pin(draft)?;
        if !pin.exists() {
            return Ok(());
        }
        let (old, new) = (RawMap::open(&pin)?, RawMap::open(draft)?);
        let mut copied = Ok(());
        old.visit(|key, value| {
            if copied.is_ok() {
                copied = new.put(key, value);
            }
        })?;
        copied.context("the new map does not take the entries of the old")?;
        let retired = pin_dir.join(RETIRED).join(old.id().to_string());
        if name == FLOWS && !retired.exists() {
            fs::create_dir_all(pin_dir.join(RETIRED))?;
            fs::hard_link(&pin, retired)?;
        }
        tracing::info!("{name} now holds {} entries, and not {}", new.capacity(), old.capacity());
        Ok(())
    })
}

/// Brings `flows` up to date with what old programs have done. It is due just before hooks get new programs.
pub fn catch_up_flows(pin_dir: &Path) -> Result<()> {
    for pin in retired(pin_dir)? {
        let open = |name| RawMap::open(&pin_dir.join(name));
        merge(&RawMap::open(&pin)?, &open(FLOWS)?, &open(FLOWS_PENDING)?)
            .with_context(|| format!("cannot take over the flows of {}", pin.display()))?;
    }
    Ok(())
}

/// For when no hook has an old program any more.
pub fn finish_handover(pin_dir: &Path) -> Result<()> {
    catch_up_flows(pin_dir)?;
    remove_retired(pin_dir).context("cannot unpin the old flow table")
}

pub(super) fn remove_retired(pin_dir: &Path) -> io::Result<()> {
    retired(pin_dir)?.into_iter().try_for_each(fs::remove_file)?;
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
    let mut failure = None;
    pending.visit(|key, value| {
        if is_closed(value) {
            failure = new.delete(key).err().or(failure.take());
        }
    })?;
    let mut left_out = 0;
    let mut carry_over = |key: &[u8], value: &[u8]| {
        let known_until = new.get(key)?.map_or(now, |known| deadline(&known));
        if deadline(value) <= known_until || pending.get(key)?.is_some_and(|value| is_closed(&value)) {
            return Ok(());
        }
        match new.put(key, value) {
            // As for any flow that finds the table full, the pending copy carries on.
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => left_out += 1,
            outcome => outcome?,
        }
        Ok(())
    };
    old.visit(|key, value| failure = carry_over(key, value).err().or(failure.take()))?;
    if left_out > 0 {
        tracing::warn!("{FLOWS} filled up while it was resized: {left_out} entries found no room");
    }
    failure.map_or(Ok(()), |error: io::Error| Err(error.into()))
}
