//! The capacities that an operator asks for, and those that a node's memory calls for.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, ensure};
use nix::sys::sysinfo::sysinfo;
use tidegate_common::capacity;
use tidegate_core::MapId;

use super::{FLOWS, FLOWS_PENDING, RULE_COUNTERS, RawMap, table};

/// They may be full of entries that no connection needs, which must not stop them from shrinking.
const EXPENDABLE: [&str; 4] = [FLOWS_PENDING, "fragments", "affinity", RULE_COUNTERS];
const ENTRIES: RangeInclusive<u32> = 1..=1 << 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub(super) map: &'static str,
    pub(super) entries: u32,
}

fn adjustable() -> impl Iterator<Item = &'static str> {
    MapId::ALL.iter().map(|map| map.name()).chain([FLOWS]).chain(EXPENDABLE)
}

impl FromStr for Capacity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, entries) = text.split_once('=').ok_or("expected MAP=ENTRIES, such as flows=2000000")?;
        let map = adjustable().find(|&map| map == name).ok_or_else(|| {
            format!("the map must be one of {}", adjustable().collect::<Vec<_>>().join(", "))
        })?;
        let entries = (entries.parse().ok().filter(|entries| ENTRIES.contains(entries)))
            .ok_or_else(|| format!("{map} can have from {} to {} entries", ENTRIES.start(), ENTRIES.end()))?;
        Ok(Self { map, entries })
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.map, self.entries)
    }
}

impl Capacity {
    /// Whether the pinned map must give way to a new one. Fails if that could not hold its entries.
    pub(super) fn replaces(self, pin_dir: &Path) -> Result<bool> {
        let Self { map, entries } = self;
        let pinned = RawMap::open(&pin_dir.join(map))?;
        let has = pinned.capacity();
        if has == entries {
            return Ok(false);
        }
        let used = if entries < has && !EXPENDABLE.contains(&map) { pinned.count()? } else { 0 };
        ensure!(used <= entries as usize, refusal(map, entries, used));
        Ok(true)
    }

    /// The defaults that depend on a node's memory, in bytes. They double at each doubling from 4 GiB on.
    pub fn for_memory(memory: u64) -> impl Iterator<Item = Self> {
        // The kernel reports a little less than a machine has.
        let doublings = ((memory + memory / 8) >> 32).max(1).ilog2();
        let (flows, others) = (1 << doublings.min(4), 1 << doublings.min(2));
        let quarters = [
            (MapId::Frontends.name(), capacity::FRONTENDS),
            (MapId::BackendSets.name(), capacity::BACKEND_SETS),
            (MapId::BackendSlots.name(), capacity::BACKENDS),
            (MapId::BackendMembers.name(), capacity::BACKENDS),
            (MapId::MaglevRows.name(), capacity::MAGLEV_ROWS),
            ("affinity", capacity::AFFINITY),
            (RULE_COUNTERS, capacity::RULE_COUNTERS),
        ];
        let sizes = quarters.into_iter().map(move |(map, most)| (map, most as u32 / 4 * others));
        let sizes = sizes.chain([(FLOWS, 98_304 * flows), (FLOWS_PENDING, 32_768 * flows)]);
        sizes.map(|(map, entries)| Self { map, entries })
    }
}

pub(super) fn refusal(map: &str, entries: u32, used: usize) -> String {
    format!("--map-capacity {map}={entries} is refused: {used} entries are in use; nothing was changed")
}

/// On this node. `None` if the programs' own is the same on all.
pub(super) fn default_of(map: &str) -> Result<Option<u32>> {
    Ok(Capacity::for_memory(sysinfo()?.ram_total()).find(|it| it.map == map).map(|it| it.entries))
}

pub fn pinned_capacity(pin_dir: &Path, map: &str) -> Result<u32> {
    match [FLOWS, FLOWS_PENDING].iter().position(|&share| share == map) {
        Some(share) => Ok(table::capacities(pin_dir)?.map_or(0, |both| both[share])),
        None => Ok(RawMap::open(&pin_dir.join(map))?.capacity()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_memory() {
        let sizes = |mebibytes: u64| {
            let all = Vec::from_iter(Capacity::for_memory(mebibytes << 20));
            ["frontends", "flows"].map(|map| all.iter().find(|it| it.map == map).unwrap().entries)
        };
        assert_eq!([sizes(512), sizes(3900)], [[65_536, 98_304]; 2]);
        assert_eq!([sizes(7700), sizes(15_600)], [[131_072, 196_608], [262_144, 393_216]]);
        assert_eq!([sizes(63_000), sizes(1 << 20)], [[262_144, 1_572_864]; 2]);
    }

    #[test]
    fn a_bad_capacity_is_told_what_would_do() {
        assert_eq!("flows=9".parse(), Ok(Capacity { map: "flows", entries: 9 }));
        for (text, hint) in [
            ("flows", "MAP=ENTRIES"),
            ("drops=9", "one of frontends, "),
            ("flows=0", "from 1 to 67108864"),
            ("flows=67108865", "from 1 to 67108864"),
            ("flows=1k", "from 1 to 67108864"),
        ] {
            assert!(text.parse::<Capacity>().unwrap_err().contains(hint), "{text}");
        }
    }
}
