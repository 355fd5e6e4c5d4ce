//! Counts each backend's open connections, and keeps the programs' own counts for `least-connection` true.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytemuck::{Zeroable, bytes_of, pod_read_unaligned};
use tidegate_common::table::Words;
use tidegate_common::{Backend, Flow, Load, MemberKey, SetId, maps};

use super::{Dsr, RawMap, clock, pins, table};

pub struct Loads {
    pin_dir: PathBuf,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    open: u64,
    /// Those of them that the programs count, and the ones that they count although they have timed out.
    counted: u64,
    expired: u64,
}

impl Loads {
    pub fn of(pin_dir: &Path) -> Self {
        Self { pin_dir: pin_dir.into() }
    }

    /// Those that this node has balanced.
    pub fn connections(&self) -> Result<BTreeMap<MemberKey, u64>> {
        Ok(self
            .tally(false)?
            .into_iter()
            .map(|(key, it)| (key, it.open))
            .filter(|&(_, open)| open > 0)
            .collect())
    }

    fn tally(&self, ends_expired: bool) -> Result<BTreeMap<MemberKey, Tally>> {
        let (now, mut all) = (clock::now()?, BTreeMap::<_, Tally>::new());
        let mut note = |key, is_open: bool, is_counted: bool, has_expired: bool| {
            let tally = all.entry(key).or_default();
            tally.open += u64::from(is_open);
            tally.counted += u64::from(is_open && is_counted);
            tally.expired += u64::from(has_expired);
        };
        for (_, map) in table::tables(&self.pin_dir)? {
            table::visit_records(&map, |shared, it| {
                if it.set != SetId::NONE && it.marks & Flow::UNWRAPPED == 0 && it.life.is_open() {
                    let is_live = it.life.is_live(now);
                    let has_expired = ends_expired
                        && !is_live
                        && it.is_counted()
                        && shared.replace_life(it.life, it.life.ended());
                    note(it.member(), is_live, it.is_counted(), has_expired);
                }
                Ok(())
            })?;
        }
        Dsr::open(&self.pin_dir)?
            .visit(|it| note(it.member(), it.is_open(now), it.is_counted != 0, false))?;
        Ok(all)
    }

    /// Takes the connections that have timed out off the counts, mends any other error, and frees unneeded entries.
    pub fn settle(&self) -> Result<()> {
        let map = pins::open(&self.pin_dir, &maps::BACKEND_LOADS)?;
        let mut before = BTreeMap::<MemberKey, Load>::new();
        map.visit(|key, value| _ = before.insert(pod_read_unaligned(key), pod_read_unaligned(value)))?;
        let is_turn = |key: &MemberKey| key.backend == Backend::zeroed();
        let tallies = if before.keys().all(is_turn) { BTreeMap::new() } else { self.tally(true)? };
        let [sets, members] =
            [maps::BACKEND_SETS, maps::BACKEND_MEMBERS].map(|it| pins::open(&self.pin_dir, &it));
        let (sets, members, is_crowded) = (sets?, members?, before.len() > map.capacity() as usize / 2);
        for (key, old) in &before {
            let tally = tallies.get(key).copied().unwrap_or_default();
            let is_needed = match is_turn(key) {
                true => sets.get(bytes_of(&key.set))?.is_some(),
                false => tally.counted > 0 || !is_crowded && members.get(bytes_of(key))?.is_some(),
            };
            if !is_needed {
                map.delete(bytes_of(key))?;
            } else if !is_turn(key) {
                correct(&map, key, old, tally)?;
            }
        }
        Ok(())
    }
}

/// The table was read while connections came and went, so the tally proves a count wrong only beyond those.
fn correct(map: &RawMap, key: &MemberKey, old: &Load, tally: Tally) -> io::Result<()> {
    let Some(found) = map.get(bytes_of(key))? else { return Ok(()) };
    let mut load: Load = pod_read_unaligned(&found);
    let (opened, closed) = (load.opened.saturating_sub(old.opened), load.closed.saturating_sub(old.closed));
    let connections = load
        .connections()
        .saturating_sub(tally.expired)
        .clamp(tally.counted.saturating_sub(closed), tally.counted + opened);
    load.opened = load.closed + connections;
    if bytes_of(&load) == found { Ok(()) } else { map.put(bytes_of(key), bytes_of(&load)) }
}
