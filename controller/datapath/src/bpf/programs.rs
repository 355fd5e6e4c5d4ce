//! Loads the embedded programs over the pinned maps.

use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use aya::maps::{Array, Map, MapData};
use aya::programs::{ProgramInfo, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use aya_log::{EbpfLogger, Level};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::{ClockId, clock_getres};
use tidegate_common::{LAYOUT_VERSION, Settings};

use super::table::{self, Plan};
use super::{
    Capacity, Counters, KernelStore, RawMap, capacity, check_layout, handover, map_names, preflight,
};
use crate::host::read_sysctl;

pub(super) static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/dataplane.o"));

/// How long XDP may go on using a next hop after the route or the neighbour has changed.
pub const SHORTCUT_LIFE: Duration = Duration::from_millis(333);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    UplinkXdp,
    UplinkIngress,
    UplinkEgress,
    FromPod,
    ToPod,
}

impl Program {
    pub const ALL: [Self; 5] =
        [Self::UplinkXdp, Self::UplinkIngress, Self::UplinkEgress, Self::FromPod, Self::ToPod];

    pub fn name(self) -> &'static str {
        match self {
            Self::UplinkXdp => "uplink_xdp",
            Self::UplinkIngress => "uplink_ingress",
            Self::UplinkEgress => "uplink_egress",
            Self::FromPod => "from_pod",
            Self::ToPod => "to_pod",
        }
    }
}

pub struct Programs {
    pub(super) ebpf: Ebpf,
    recipe: Recipe,
    layout: u32,
    table: Plan,
    /// What was pinned when they were loaded.
    found: Vec<Option<u32>>,
    /// The maps that they use and that are not pinned yet.
    unpinned: Vec<&'static str>,
}

/// What programs are loaded from.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub pin_dir: PathBuf,
    pub settings: Settings,
    pub debug_events: bool,
    /// The last for a map counts. A map with none stays as it is pinned.
    pub capacities: Vec<Capacity>,
}

impl Recipe {
    pub(super) fn capacity(&self, map: &str) -> Option<Capacity> {
        self.capacities.iter().rfind(|capacity| capacity.map == map).copied()
    }

    /// The pinned maps' ids.
    fn pinned(&self) -> Result<Vec<Option<u32>>> {
        let outgoing = handover::DOUBLED.map(|(name, _)| handover::outgoing_name(name));
        let names = map_names().filter(|name| !Counters::MAPS.contains(name)).map(String::from);
        let pins = names.chain(outgoing).map(|name| self.pin_dir.join(name));
        let ids = pins.map(|pin| pin.exists().then(|| Ok(RawMap::open(&pin)?.id())).transpose());
        ids.chain(Plan::basis(&self.pin_dir)?.into_iter().map(|fact| Ok(Some(fact)))).collect()
    }

    fn settings(&self, flows: u32) -> Result<Settings> {
        let flow_quota = if self.settings.flow_quota == 0 { flows / 2 } else { self.settings.flow_quota };
        let tick = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
        let shortcut_ticks_log2 = (SHORTCUT_LIFE.as_nanos() / tick.as_nanos().max(1)).max(1).ilog2();
        let has_ipsec = Path::new("/proc/sys/net/core/xfrm_acq_expires").exists();
        let flags = self.settings.flags | if has_ipsec { 0 } else { Settings::WITHOUT_IPSEC };
        Ok(Settings { flags, flow_quota, shortcut_ticks_log2, ..self.settings })
    }
}

impl Programs {
    /// [`Self::prepare`] and [`Self::install`], for the only writer to `pin_dir`.
    pub fn load(pin_dir: &Path, settings: &Settings, debug_events: bool) -> Result<Self> {
        let recipe =
            Recipe { pin_dir: pin_dir.into(), settings: *settings, debug_events, capacities: Vec::new() };
        let mut programs = Self::prepare(recipe)?;
        programs.install()?;
        Ok(programs)
    }

    /// Loads the programs over the pinned maps, and over new ones for those that are missing or must have
    /// another capacity. It needs no lock: it pins nothing but the counters of an empty folder.
    pub fn prepare(recipe: Recipe) -> Result<Self> {
        Self::prepare_for_layout(recipe, LAYOUT_VERSION)
    }

    /// With layout 1, they keep flows where a release of that layout finds them.
    pub fn prepare_for_layout(recipe: Recipe, layout: u32) -> Result<Self> {
        let Recipe { pin_dir, debug_events, .. } = recipe.clone();
        preflight::check_privileges()?;
        preflight::check_kernel()?;
        preflight::prepare_pin_dir(&pin_dir)?;
        check_layout(&pin_dir)?;
        let (found, table) = (recipe.pinned()?, Plan::new(&recipe, layout)?);
        let mut shape = table.shape();
        let mut settings = recipe.settings(shape.flows)?;
        settings.flags |= table.flags();
        shape.last_host_dnat_port =
            (*host_dnat_ports(settings.first_source_port..=settings.last_source_port).end()).into();

        let log_level = if debug_events { Level::Debug as u8 } else { 0 };
        let verifier_log = match std::env::var_os("TIDEGATE_VERIFIER_LOG") {
            Some(_) => VerifierLogLevel::DEBUG,
            None => VerifierLogLevel::STATS,
        };
        let mut loader = EbpfLoader::new();
        loader
            // The programs read no kernel structure, so they need none of the kernel's own BTF.
            .btf(None)
            .verifier_log_level(verifier_log)
            .override_global(aya_log::LEVEL, &log_level, true);
        let mut unpinned = Vec::new();
        table.direct(&pin_dir, &mut loader);
        for name in map_names().filter(|name| ![table::TABLE, table::STATE].contains(name)) {
            let (pin, capacity) = (pin_dir.join(name), recipe.capacity(name));
            let stays_unpinned = match capacity {
                _ if !pin.exists() => !Counters::MAPS.contains(&name),
                Some(capacity) => capacity.replaces(&pin_dir)?,
                None => false,
            };
            if let Some(entries) = capacity.map(|it| it.entries).or(capacity::default_of(name)?) {
                loader.map_max_entries(name, entries);
            }
            if stays_unpinned {
                unpinned.push(name);
            } else {
                loader.map_pin_path(name, pin);
            }
        }
        let outgoing = handover::DOUBLED.map(|(name, flag)| (name, handover::outgoing_name(name), flag));
        for (name, outgoing, flag) in &outgoing {
            let shared = handover::shared_with_old_programs(&pin_dir, name);
            if shared.exists() && (unpinned.contains(name) || shared.ends_with(outgoing)) {
                loader.map_pin_path(outgoing, shared);
                settings.flags |= flag;
            }
        }
        let mut ebpf = loader
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .override_global("SHAPE", bytemuck::bytes_of(&shape), true)
            .load(OBJECT)
            .context("cannot create the maps: check that memory and its limit leave room")?;

        // The kernel's verifier takes most of the time of a start, and can work on every CPU.
        thread::scope(|scope| {
            let needed =
                ebpf.programs_mut().filter(|(name, _)| !super::XdpProgram::is_loaded_on_demand(name));
            let loads = Vec::from_iter(needed.map(|(name, it)| scope.spawn(move || load(name, it))));
            loads.into_iter().try_for_each(|load| load.join().expect("loading does not panic"))
        })?;
        Ok(Self { ebpf, recipe, layout, table, found, unpinned })
    }

    /// Makes the programs' maps the pinned ones, with the entries of those that they replace. The caller holds
    /// the writer's lock.
    pub fn install(&mut self) -> Result<()> {
        // Another agent may have written since they were prepared.
        if self.recipe.pinned()? != self.found {
            *self = Self::prepare_for_layout(self.recipe.clone(), self.layout)?;
        }
        let pin_dir = &self.recipe.pin_dir;
        check_layout(pin_dir)?;
        for capacity in self.unpinned.iter().filter_map(|name| self.recipe.capacity(name)) {
            if pin_dir.join(capacity.map).exists() {
                capacity.replaces(pin_dir)?;
            }
        }
        for name in std::mem::take(&mut self.unpinned) {
            let map = self.ebpf.map(name).with_context(|| format!("the binary has no map {name}"))?;
            handover::pin(pin_dir, name, map)?;
        }
        self.table.install(pin_dir, &self.ebpf)?;
        KernelStore::open(pin_dir)?.rebuild_filter().context("cannot write frontend_filter")
    }

    /// For tests that change routes: the programs must drop those that they have cached.
    pub fn forget_shortcuts(&self) -> Result<()> {
        let Some(Map::Array(hazards)) = self.ebpf.map(super::routing::HAZARDS) else {
            bail!("the binary has no array routing")
        };
        let mut hazards = Array::<_, u32>::try_from(Map::Array(MapData::from_id(hazards.info()?.id())?))?;
        // A cached route holds for one value of this word, whose high half has no other use.
        Ok(hazards.set(0, hazards.get(&0, 0)?.wrapping_add(1 << 16), 0)?)
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        Ok(self.find(Program::UplinkXdp)?.try_into()?)
    }

    pub fn tc(&mut self, program: Program) -> Result<&mut SchedClassifier> {
        Ok(self.find(program)?.try_into()?)
    }

    pub fn info(&mut self, program: Program) -> Result<ProgramInfo> {
        Ok(self.find(program)?.info()?)
    }

    fn find(&mut self, program: Program) -> Result<&mut aya::programs::Program> {
        self.ebpf
            .program_mut(program.name())
            .with_context(|| format!("the binary has no program {}", program.name()))
    }

    /// Work for a thread of its own: it copies the programs' debug events to the log.
    pub fn relay_debug_events(&mut self) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let mut events = EbpfLogger::init(&mut self.ebpf)?;
        Ok(move || {
            loop {
                match poll(&mut [PollFd::new(events.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE) {
                    Ok(_) | Err(Errno::EINTR) => events.flush(),
                    Err(error) => return Err(error).context("cannot wait for debug events"),
                }
            }
        })
    }
}

/// The source ports for the node's own connections to Services. Once translated, one of those could not be told from
/// a socket's that has its port, so they end below the kernel's ephemeral ports if that leaves enough.
pub fn host_dnat_ports(all: RangeInclusive<u16>) -> RangeInclusive<u16> {
    const FEWEST: u16 = 1024;
    const FIRST_NODE_PORT: u16 = 30_000;
    let ephemeral = read_sysctl("net.ipv4.ip_local_port_range").ok();
    let ephemeral = ephemeral.and_then(|range| range.split_whitespace().next()?.parse::<u16>().ok());
    let bound =
        ephemeral.into_iter().chain([FIRST_NODE_PORT]).find(|it| it.saturating_sub(*all.start()) >= FEWEST);
    *all.start()..=bound.map_or(*all.end(), |bound| (bound - 1).min(*all.end()))
}

pub(super) fn load(name: &str, program: &mut aya::programs::Program) -> Result<()> {
    let outcome = match program {
        aya::programs::Program::Xdp(xdp) => xdp.load(),
        other => <&mut SchedClassifier>::try_from(other)?.load(),
    };
    outcome.with_context(|| {
        format!("the kernel refused the program {name}: report this with the kernel's version")
    })
}
