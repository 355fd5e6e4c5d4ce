//! The capacities that an operator asks for, and those that a node's memory calls for.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, ensure};
use nix::sys::sysinfo::sysinfo;
use tidegate_common::maps::{self, Map};

use super::pins;

const ENTRIES: RangeInclusive<u32> = 1..=1 << 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub(super) map: &'static Map,
    pub(super) entries: u32,
}

impl FromStr for Capacity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, entries) = text.split_once('=').ok_or("expected MAP=ENTRIES, such as flows=2000000")?;
        let adjustable = || maps::ALL.iter().filter(|map| map.is_adjustable());
        let map = adjustable().find(|map| map.name == name).ok_or_else(|| {
            format!("the map must be one of {}", Vec::from_iter(adjustable().map(|map| map.name)).join(", "))
        })?;
        let entries =
            (entries.parse().ok().filter(|entries| ENTRIES.contains(entries))).ok_or_else(|| {
                format!("{name} can have from {} to {} entries", ENTRIES.start(), ENTRIES.end())
            })?;
        Ok(Self { map, entries })
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.map.name, self.entries)
    }
}

impl Capacity {
    /// Whether the pinned map must give way to a new one. Fails if that could not hold its entries.
    pub(super) fn replaces(self, pin_dir: &Path) -> Result<bool> {
        let Self { map, entries } = self;
        let pinned = pins::open(pin_dir, map)?;
        let has = pinned.capacity();
        if has == entries {
            return Ok(false);
        }
        let used = if entries < has && !map.is_expendable { pinned.count()? } else { 0 };
        ensure!(used <= entries as usize, refusal(map.name, entries, used));
        Ok(true)
    }

    /// The defaults that depend on a node's memory, in bytes. They double at each doubling from 4 GiB on.
    pub fn for_memory(memory: u64) -> impl Iterator<Item = Self> {
        // The kernel reports a little less than a machine has.
        let doublings = ((memory + memory / 8) >> 32).max(1).ilog2();
        maps::ALL.iter().filter(|map| map.halvings > 0).map(move |map| Self {
            map,
            entries: (map.capacity >> map.halvings.saturating_sub(doublings)) as u32,
        })
    }
}

pub(super) fn refusal(map: &str, entries: u32, used: usize) -> String {
    format!("--map-capacity {map}={entries} is refused: {used} entries are in use; nothing was changed")
}

/// On this node. `None` if it is the same on all, as the programs declare it.
pub(super) fn default_of(map: &Map) -> Result<Option<u32>> {
    Ok(Capacity::for_memory(sysinfo()?.ram_total()).find(|it| it.map == map).map(|it| it.entries))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_memory() {
        let sizes = |mebibytes: u64| {
            let all = Vec::from_iter(Capacity::for_memory(mebibytes << 20));
            ["frontends", "flows"].map(|map| all.iter().find(|it| it.map.name == map).unwrap().entries)
        };
        assert_eq!([sizes(512), sizes(3900)], [[65_536, 98_304]; 2]);
        assert_eq!([sizes(7700), sizes(15_600)], [[131_072, 196_608], [262_144, 393_216]]);
        assert_eq!([sizes(63_000), sizes(1 << 20)], [[262_144, 1_572_864]; 2]);
    }

    #[test]
    fn a_bad_capacity_is_told_what_would_do() {
        assert_eq!("flows=9".parse(), Ok(Capacity { map: &maps::FLOWS, entries: 9 }));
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
