//! Lists the flow table, and clears out expired entries. The programs already ignore those.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytemuck::{bytes_of, pod_read_unaligned, try_pod_read_unaligned};
use nix::net::if_::if_nameindex;
use tidegate_common::share::{self, Shares};
use tidegate_common::{Flow, FlowKey, FlowUsage, InterfaceIndex};

use super::{Connection, FLOW_USAGE, FLOWS, FLOWS_PENDING, RawMap, check_layout, uptime};

/// The maps that the programs fill, so that only a sweep can count them.
pub const SWEPT_MAPS: [&str; 6] =
    [FLOWS, FLOWS_PENDING, FLOW_USAGE, "fragments", "affinity", "rule_counters"];

/// What a sweep found. A connection has two entries at each hook that tracks it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowCounts {
    /// The entries left in each of [`SWEPT_MAPS`].
    pub entries: [usize; SWEPT_MAPS.len()],
    /// The most entries of `flows` that one pod pays for.
    pub largest_share: u32,
    pub expired: usize,
}

pub struct FlowTable {
    pin_dir: PathBuf,
    confirmed: RawMap,
    pending: RawMap,
}

impl FlowTable {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_layout(pin_dir)?;
        let open = |name| RawMap::open(&pin_dir.join(name));
        Ok(Self { pin_dir: pin_dir.into(), confirmed: open(FLOWS)?, pending: open(FLOWS_PENDING)? })
    }

    /// Every connection that has not expired, once for each hook that tracks it.
    pub fn visit(&self, mut visitor: impl FnMut(Connection)) -> Result<()> {
        let now = uptime()?.as_secs() as u32;
        let read = |key: &[u8], value: &[u8]| {
            let flow: Flow = try_pod_read_unaligned(value).ok()?;
            let key = try_pod_read_unaligned(key).ok()?;
            (flow.deadline > now && !flow.has(Flow::REPLY)).then(|| Connection::of(&key, &flow))
        };
        self.confirmed.visit(|key, value| read(key, value).into_iter().for_each(&mut visitor))?;
        // A confirmed flow leaves its pending entries to age out.
        let is_copy = |key: &[u8]| matches!(self.confirmed.get(key), Ok(Some(_)));
        self.pending.visit(|key, value| {
            read(key, value).filter(|_| !is_copy(key)).into_iter().for_each(&mut visitor)
        })?;
        Ok(())
    }

    /// Deletes the entries that have expired, and those of pods that are gone. `flows_pending` needs no sweep: it
    /// evicts its oldest entries.
    pub fn sweep(&self) -> Result<FlowCounts> {
        self.sweep_and_visit(|_, _| {})
    }

    /// `visitor` sees the confirmed entries that stay.
    pub fn sweep_and_visit(&self, mut visitor: impl FnMut(&FlowKey, &Flow)) -> Result<FlowCounts> {
        let (now, usage) = (uptime()?.as_secs() as u32, RawMap::open(&self.pin_dir.join(FLOW_USAGE))?);
        let mut gone = read_usage(&usage)?;
        // Listed second, so that a veth which has just come is not taken for gone.
        for interface in if_nameindex()?.iter() {
            gone.remove(&InterfaceIndex { id: interface.index() });
        }
        let is_over = |flow: &Flow| flow.deadline <= now || gone.contains_key(&flow.payer);
        let (mut confirmed, mut shares, mut over) = (0, BTreeMap::new(), Vec::new());
        self.confirmed.visit(|key, value| {
            let flow = pod_read_unaligned(value);
            if is_over(&flow) {
                over.push(key.to_vec());
            } else {
                confirmed += 1;
                let key = pod_read_unaligned(key);
                visitor(&key, &flow);
                *shares.entry(share::owner(&key, &flow)).or_default() += 1;
            }
        })?;
        let of_pods = shares.iter().filter(|(owner, _)| share::is_pod(**owner));
        let largest_share = of_pods.map(|(_, entries)| *entries).max().unwrap_or(0);
        let rules = Shares::new(self.confirmed.capacity());
        let total = shares.values().map(|&entries| rules.rounded(entries)).sum();
        shares.extend((total > 0).then_some((share::TOTAL, total)));
        let mut counts = FlowCounts { largest_share, ..FlowCounts::default() };
        correct_usage(&usage, shares)?;
        for key in over {
            // A new connection may have taken the key since it was listed.
            if self.confirmed.get(&key)?.is_some_and(|value| is_over(&pod_read_unaligned(&value))) {
                self.confirmed.delete(&key)?;
                counts.expired += 1;
            }
        }
        for (entries, name) in counts.entries.iter_mut().zip(SWEPT_MAPS) {
            *entries =
                if name == FLOWS { confirmed } else { RawMap::open(&self.pin_dir.join(name))?.count()? };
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
    for payer in known.keys().filter(|payer| !shares.contains_key(payer)) {
        map.delete(bytes_of(payer))?;
    }
    for (payer, entries) in shares {
        let usage = known.get(&payer).copied().unwrap_or_default();
        if usage.entries != entries {
            map.put(bytes_of(&payer), bytes_of(&FlowUsage { entries, ..usage }))?;
        }
    }
    Ok(())
}
