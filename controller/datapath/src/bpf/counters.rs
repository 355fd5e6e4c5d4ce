//! Reads what the kernel programs count.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytemuck::{bytes_of, pod_read_unaligned};
use tidegate_common::table::Eviction;
use tidegate_common::{DropReason, Event, RuleId, RuleTraffic, dns, dsr, host_routing, maps, paths};

use super::{RawMap, check_layout, pins};

pub struct Counters {
    drops: RawMap,
    events: RawMap,
    /// It is opened for each reading: a standby has none yet, and a resize replaces it.
    rules_pin: PathBuf,
}

impl Counters {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_layout(pin_dir)?;
        let [drops, events] = [maps::DROPS, maps::EVENTS].map(|map| pins::open(pin_dir, &map));
        Ok(Self { drops: drops?, events: events?, rules_pin: pin_dir.join(maps::RULE_COUNTERS.name) })
    }

    fn rules_map(&self) -> io::Result<RawMap> {
        RawMap::open(&self.rules_pin).map_err(io::Error::other)
    }

    pub fn drops(&self, reason: DropReason) -> io::Result<u64> {
        sum_over_cpus(&self.drops, reason as u32)
    }

    pub fn events(&self, event: Event) -> io::Result<u64> {
        sum_over_cpus(&self.events, event as u32)
    }

    pub fn evictions(&self, kind: Eviction) -> io::Result<u64> {
        sum_over_cpus(&self.events, kind as u32)
    }

    pub fn dns_answers(&self, outcome: dns::Answer) -> io::Result<u64> {
        sum_over_cpus(&self.events, outcome as u32)
    }

    /// The names and addresses that pods lost to their quota while a rule needed them.
    pub fn dns_evictions(&self) -> io::Result<u64> {
        sum_over_cpus(&self.events, dns::EVICTED.into())
    }

    pub fn dsr_packets(&self, event: dsr::Event) -> io::Result<u64> {
        sum_over_cpus(&self.events, event as u32)
    }

    pub fn host_routed_packets(&self) -> io::Result<u64> {
        sum_over_cpus(&self.events, host_routing::PACKETS.into())
    }

    /// The connections that found no room in `paths`.
    pub fn lost_paths(&self) -> io::Result<u64> {
        sum_over_cpus(&self.events, paths::LOST.into())
    }

    /// A rule has a counter from its first packet on.
    pub fn rules(&self) -> io::Result<BTreeMap<RuleId, RuleTraffic>> {
        let mut rules = BTreeMap::<RuleId, RuleTraffic>::new();
        if !self.rules_pin.exists() {
            return Ok(rules);
        }
        self.rules_map()?.visit(|key, values| {
            let sum = rules.entry(pod_read_unaligned(key)).or_default();
            for RuleTraffic { packets, bytes } in
                values.chunks(size_of::<RuleTraffic>()).map(pod_read_unaligned)
            {
                sum.packets += packets;
                sum.bytes += bytes;
            }
        })?;
        Ok(rules)
    }

    pub fn prune_rules(&self, is_in_force: impl Fn(RuleId) -> bool) -> io::Result<()> {
        self.rules()?
            .into_keys()
            .filter(|&rule| !is_in_force(rule))
            .try_for_each(|rule| self.rules_map()?.delete(bytes_of(&rule)))
    }
}

fn sum_over_cpus(map: &RawMap, slot: u32) -> io::Result<u64> {
    let values = map.get(&slot.to_ne_bytes())?.unwrap_or_default();
    Ok(values.as_chunks().0.iter().map(|&value| u64::from_ne_bytes(value)).sum())
}
