//! The capacities that an operator asks for.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, ensure};
use tidegate_core::MapId;

use super::{FLOWS, FLOWS_PENDING, RULE_COUNTERS, RawMap};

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
        ensure!(
            used <= entries as usize,
            "--map-capacity {map}={entries} is refused: {used} entries are in use; nothing was changed"
        );
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
