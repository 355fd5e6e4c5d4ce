//! Flows in layout 1: an entry for each direction, in the hash `flows` while a connection is confirmed, and else in
//! the LRU map `flows_pending`. An entry that is in both counts in the first.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use bytemuck::{Zeroable, bytes_of, pod_read_unaligned};
use tidegate_common::table::FlowRecord;
use tidegate_common::{Flow, FlowKey, maps};

use crate::bpf::pins::{open_if_pinned, remove_if_present, shared_with_old_programs};
use crate::bpf::{RawMap, State, clock};

const FLOWS: &str = maps::FLOWS.name;
const FLOWS_PENDING: &str = maps::FLOWS_PENDING.name;

/// That release keeps an old `flows` here while it resizes it, and an old `flows_pending` under this name.
const RETIRED: &str = "retired";
const OUTGOING_PENDING: &str = "outgoing_flows_pending";

pub(crate) struct Maps {
    pub confirmed: RawMap,
    pending: RawMap,
}

/// The pins that all of that release's programs use.
pub(crate) fn pins(pin_dir: &Path) -> [(&'static str, PathBuf); 2] {
    [(FLOWS, pin_dir.join(FLOWS)), (FLOWS_PENDING, shared_with_old_programs(pin_dir, FLOWS_PENDING))]
}

impl Maps {
    pub(crate) fn open(pin_dir: &Path) -> Result<Option<Self>> {
        let [confirmed, pending] = pins(pin_dir).map(|(_, pin)| open_if_pinned(&pin));
        Ok(confirmed?.zip(pending?).map(|(confirmed, pending)| Self { confirmed, pending }))
    }

    pub(crate) fn capacities(&self) -> [u32; 2] {
        [self.confirmed.capacity(), self.pending.capacity()]
    }

    fn get(&self, key: &FlowKey) -> io::Result<Option<Flow>> {
        let value = match self.confirmed.get(bytes_of(key))? {
            None => self.pending.get(bytes_of(key))?,
            found => found,
        };
        Ok(value.map(|value| pod_read_unaligned(&value)))
    }

    /// Each entry that counts or has expired, and whether it is confirmed.
    pub(crate) fn visit(
        &self,
        mut visitor: impl FnMut(&FlowKey, &Flow, bool) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut show = |key: &[u8], value: &[u8], is_confirmed| {
            visitor(&pod_read_unaligned(key), &pod_read_unaligned(value), is_confirmed)
        };
        self.confirmed.try_visit(|key, value| show(key, value, true))?;
        self.pending.try_visit(|key, value| match self.confirmed.get(key)? {
            None => show(key, value, false),
            Some(_) => Ok(()),
        })
    }

    /// Hands each live connection to `taker`, and then deletes it. `has_moved` tells whether the new place has a key.
    pub(crate) fn drain(
        &self,
        has_moved: impl Fn(&FlowKey, u32) -> bool,
        mut taker: impl FnMut(&FlowRecord, u32),
    ) -> io::Result<()> {
        self.visit(|key, _, _| {
            // It may have changed since it was listed, or gone with its other half.
            let now = clock::now()?;
            let Some(flow) = self.get(key)? else { return Ok(()) };
            let mut record = FlowRecord::zeroed();
            record.import(key, &flow, now);
            let (is_reply, mut other) = (flow.has(Flow::REPLY), Flow::zeroed());
            record.export(!is_reply, &mut other);
            let other_key = record.key(!is_reply);
            // A later flow may have taken the other half's key, and may have been moved already.
            let is_whole = match self.get(other_key)? {
                Some(found) => found.rewritten == other.rewritten,
                None => !has_moved(other_key, now),
            };
            if is_whole && flow.deadline > now {
                taker(&record, now);
            }
            for key in [Some(key), is_whole.then_some(other_key)].into_iter().flatten() {
                self.pending.delete(bytes_of(key))?;
                self.confirmed.delete(bytes_of(key))?;
            }
            Ok(())
        })
    }

    /// An entry that is there already, and live, is the newer.
    pub(crate) fn put(&self, record: &FlowRecord, now: u32) -> io::Result<()> {
        for is_reply in [true, false] {
            let (key, mut flow) = (record.key(is_reply), Flow::zeroed());
            if self.get(key)?.is_some_and(|known| known.deadline > now) {
                continue;
            }
            record.export(is_reply, &mut flow);
            let (key, flow) = (bytes_of(key), bytes_of(&flow));
            if !record.life.is_lasting() {
                self.pending.put(key, flow)?;
                self.confirmed.delete(key)?;
            } else if !self.confirmed.put_unless_full(key, flow)? {
                self.pending.put(key, flow)?;
            }
        }
        Ok(())
    }
}

fn retired(pin_dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(pin_dir.join(RETIRED)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// Carries on a resize in which that release was stopped. Of two entries with one key, that with the later deadline
/// wins. A connection that has closed has moved to `flows_pending`, and must not come back.
pub(crate) fn merge_retired(pin_dir: &Path) -> Result<()> {
    let read = |value: Vec<u8>| pod_read_unaligned::<Flow>(&value);
    for pin in retired(pin_dir)? {
        let Some(Maps { confirmed, pending }) = Maps::open(pin_dir)? else { return Ok(()) };
        let merge = |key: &[u8], value: &[u8]| {
            if pending.get(key)?.is_some_and(|value| State::of(&read(value)) == State::Closed) {
                return confirmed.delete(key);
            }
            if confirmed.get(key)?.is_some_and(|known| read(known).deadline >= read(value.into()).deadline) {
                return Ok(());
            }
            // As for any flow that finds the map full, the pending copy carries on.
            confirmed.put_unless_full(key, value).map(drop)
        };
        let merged = RawMap::open(&pin)?.try_visit(merge);
        merged.with_context(|| format!("cannot take over the flows of {}", pin.display()))?;
    }
    Ok(())
}

pub(crate) fn remove_retired(pin_dir: &Path) -> io::Result<()> {
    retired(pin_dir)?.into_iter().try_for_each(fs::remove_file)?;
    if pin_dir.join(RETIRED).exists() { fs::remove_dir(pin_dir.join(RETIRED)) } else { Ok(()) }
}

pub(crate) fn remove_pins(pin_dir: &Path) -> io::Result<()> {
    [FLOWS, FLOWS_PENDING, OUTGOING_PENDING]
        .iter()
        .try_for_each(|name| remove_if_present(&pin_dir.join(name)))
}
