//! What programs are loaded from, and the settings that the loader derives from it.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use nix::time::{ClockId, clock_getres};
use tidegate_common::Settings;
use tidegate_common::maps::Map;

use super::Capacity;
use crate::host::local_ports;

/// How long XDP may go on using a next hop after the route or the neighbour has changed.
pub const ROUTE_CACHE_LIFE: Duration = Duration::from_millis(333);

/// What programs are loaded from.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub pin_dir: PathBuf,
    pub settings: Settings,
    pub debug_events: bool,
    /// If a map has several, the last counts. A map with none stays as it is pinned.
    pub capacities: Vec<Capacity>,
}

impl Recipe {
    pub(super) fn capacity(&self, map: &Map) -> Option<Capacity> {
        self.capacities.iter().rfind(|capacity| capacity.map == map).copied()
    }

    pub(super) fn settings(&self, flows: u32) -> Result<Settings> {
        let flow_quota = if self.settings.flow_quota == 0 { flows / 2 } else { self.settings.flow_quota };
        let tick = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
        let shortcut_ticks_log2 = (ROUTE_CACHE_LIFE.as_nanos() / tick.as_nanos().max(1)).max(1).ilog2();
        let has_ipsec = Path::new("/proc/sys/net/core/xfrm_acq_expires").exists();
        let flags = self.settings.flags | if has_ipsec { 0 } else { Settings::WITHOUT_IPSEC };
        Ok(Settings { flags, flow_quota, shortcut_ticks_log2, ..self.settings })
    }
}

/// The source ports for the node's own connections to Services. After host DNAT, such a connection could not be told
/// from a socket's with the same port, so the range ends below the kernel's ephemeral ports if that leaves enough.
pub fn host_dnat_ports(all: RangeInclusive<u16>) -> RangeInclusive<u16> {
    const FEWEST: u16 = 1024;
    const FIRST_NODE_PORT: u16 = 30_000;
    let ephemeral = local_ports().map(|[first, _]| first);
    let bound =
        ephemeral.into_iter().chain([FIRST_NODE_PORT]).find(|it| it.saturating_sub(*all.start()) >= FEWEST);
    *all.start()..=bound.map_or(*all.end(), |bound| (bound - 1).min(*all.end()))
}
