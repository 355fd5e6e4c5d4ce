//! Lists the flow table, and clears out expired entries. The programs already ignore those.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytemuck::{Zeroable, bytes_of, pod_read_unaligned};
use nix::net::if_::if_nameindex;
use tidegate_common::share::{self, Shares};
use tidegate_common::table::Words;
use tidegate_common::{Flow, FlowKey, FlowUsage, InterfaceIndex, maps};

use super::table::{self, layout1};
use super::{Connection, RawMap, check_layout, clock, pinned_capacity, pins};

/// The maps that the programs fill, so that only a sweep can count them. The first two stand for the kept flows of
/// `flow_table`, and for the others that expect packets.
pub const SWEPT_MAPS: [&str; SWEPT.1] = *SWEPT.0.first_chunk().unwrap();

/// The names of the registry's swept rows, and how many there are.
const SWEPT: ([&str; maps::ALL.len()], usize) = {
    let (mut names, mut count, mut row) = ([""; maps::ALL.len()], 0, 0);
    while row < maps::ALL.len() {
        names[count] = maps::ALL[row].name;
        count += maps::ALL[row].is_swept as usize;
        row += 1;
    }
    (names, count)
};

/// What a sweep found. A connection has two entries at each hook that tracks it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowCounts {
    /// The entries left in each of [`SWEPT_MAPS`].
    pub entries: [usize; SWEPT_MAPS.len()],
    /// The most entries of `flows` that count against one pod's quota.
    pub largest_share: u32,
    pub expired: usize,
}

pub struct FlowTable {
    pin_dir: PathBuf,
}

/// Which share of the table a flow counts in.
#[derive(Clone, Copy, PartialEq)]
enum Retention {
    Kept,
    /// Not kept, and expecting packets.
    Pending,
    Other,
}

#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Activity {
    pub is_kept: bool,
    /// The second of the flow's last packet, on the monotonic clock, and the seconds since.
    pub seen: u32,
    pub idle: u32,
}

impl FlowTable {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_layout(pin_dir)?;
        if table::capacities(pin_dir)?.is_none() {
            pins::open(pin_dir, &maps::FLOW_TABLE)?;
        }
        Ok(Self { pin_dir: pin_dir.into() })
    }

    /// Shows each direction of each flow with the second of its last packet, and ends those for which the visitor
    /// returns `false`.
    fn retain(&self, mut visitor: impl FnMut(&FlowKey, &Flow, Retention, u32) -> bool) -> Result<()> {
        let now = clock::now()?;
        if let Some(maps) = layout1::Maps::open(&self.pin_dir)? {
            maps.visit(|key, flow, is_confirmed| {
                let retention = if is_confirmed { Retention::Kept } else { Retention::Pending };
                // That layout does not store the second.
                let stays = visitor(key, flow, retention, now);
                // A new connection may have taken the key since it was listed.
                if !stays && maps.confirmed.get(bytes_of(key))?.as_deref() == Some(bytes_of(flow)) {
                    maps.confirmed.delete(bytes_of(key))?;
                }
                Ok(())
            })?;
        }
        for (_, map) in table::tables(&self.pin_dir)? {
            table::visit_records(&map, |shared, record| {
                let life = record.life;
                let retention = match life.is_live(now) {
                    _ if life.is_kept() => Retention::Kept,
                    false => return Ok(()),
                    true if life.is_spent(now) => Retention::Other,
                    true => Retention::Pending,
                };
                let mut flow = Flow::zeroed();
                let stays = [false, true].map(|is_reply| {
                    record.export(is_reply, &mut flow);
                    flow.deadline = if life.is_live(now) { flow.deadline } else { 0 };
                    visitor(record.key(is_reply), &flow, retention, life.seen)
                });
                if stays.contains(&false) {
                    shared.replace_life(life, life.ended());
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Every connection that has not expired, once for each hook that tracks it.
    pub fn visit(&self, mut visitor: impl FnMut(Connection)) -> Result<()> {
        let now = clock::now()?;
        self.retain(|key, flow, _, _| {
            if flow.deadline > now && !flow.has(Flow::REPLY) {
                visitor(Connection::of(key, flow));
            }
            true
        })
    }

    /// Gives back the room of kept flows that have expired, and of those of pods that are gone. The programs reuse
    /// the other records without help.
    pub fn sweep(&self) -> Result<FlowCounts> {
        self.sweep_and_visit(|_, _, _| {})
    }

    /// `visitor` sees both directions of the kept and the pending flows that stay.
    pub fn sweep_and_visit(&self, mut visitor: impl FnMut(&FlowKey, &Flow, Activity)) -> Result<FlowCounts> {
        let (now, usage) = (clock::now()?, pins::open(&self.pin_dir, &maps::FLOW_USAGE)?);
        let mut gone = read_usage(&usage)?;
        // Listed second, so that a veth which has just come is not taken for gone.
        for interface in if_nameindex()?.iter() {
            gone.remove(&InterfaceIndex { id: interface.index() });
        }
        let (mut counts, mut shares) = (FlowCounts::default(), BTreeMap::new());
        self.retain(|key, flow, retention, seen| {
            let stays = flow.deadline > now && !gone.contains_key(&flow.payer);
            let is_kept = matches!(retention, Retention::Kept);
            let activity = Activity { is_kept, seen, idle: now.saturating_sub(seen) };
            match retention {
                Retention::Kept if stays => {
                    counts.entries[0] += 1;
                    visitor(key, flow, activity);
                    *shares.entry(share::owner(key, flow)).or_default() += 1;
                }
                Retention::Kept => counts.expired += 1,
                Retention::Pending if stays => {
                    counts.entries[1] += 1;
                    visitor(key, flow, activity);
                }
                _ => {}
            }
            stays
        })?;
        let of_pods = shares.iter().filter(|(owner, _)| share::is_pod(**owner));
        counts.largest_share = of_pods.map(|(_, entries)| *entries).max().unwrap_or(0);
        let rules = Shares::new(pinned_capacity(&self.pin_dir, maps::FLOWS.name)?);
        let total = shares.values().map(|&entries| rules.rounded(entries)).sum();
        shares.extend((total > 0).then_some((share::TOTAL, total)));
        correct_usage(&usage, shares)?;
        for (entries, name) in counts.entries.iter_mut().zip(SWEPT_MAPS).skip(2) {
            *entries = RawMap::open(&self.pin_dir.join(name))?.count()?;
        }
        Ok(counts)
    }
}

fn read_usage(map: &RawMap) -> Result<BTreeMap<InterfaceIndex, FlowUsage>> {
    let mut usage = BTreeMap::new();
    map.visit(|key, value| {
        usage.insert(pod_read_unaligned(key), pod_read_unaligned(value));
    })?;
    Ok(usage)
}

/// Replaces the programs' running counts, so that no error in them outlives a sweep.
fn correct_usage(map: &RawMap, shares: BTreeMap<InterfaceIndex, u32>) -> Result<()> {
    let known = read_usage(map)?;
    for quota_owner in known.keys().filter(|quota_owner| !shares.contains_key(quota_owner)) {
        map.delete(bytes_of(quota_owner))?;
    }
    for (quota_owner, entries) in shares {
        let usage = known.get(&quota_owner).copied().unwrap_or_default();
        if usage.entries != entries {
            map.put(bytes_of(&quota_owner), bytes_of(&FlowUsage { entries, ..usage }))?;
        }
    }
    Ok(())
}
