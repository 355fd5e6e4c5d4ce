//! Loads the embedded programs over the pinned maps.

use std::os::fd::AsFd;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use aya::programs::{ProgramInfo, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use aya_log::{EbpfLogger, Level};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tidegate_common::maps::{self, Kind, Map};
use tidegate_common::{LAYOUT_VERSION, Settings};

use super::object::{OBJECT, OBJECT_WITH_LINES, Program, XdpProgram, load, no_such};
use super::recipe::{Recipe, host_dnat_ports};
use super::table::Plan;
use super::{KernelStore, RawMap, capacity, check_layout, handover, pins, preflight};

pub struct Programs {
    pub(super) ebpf: Ebpf,
    recipe: Recipe,
    layout: u32,
    table: Plan,
    /// What was pinned when they were loaded.
    found: Vec<Option<u32>>,
    /// The maps that they use and that are not pinned yet.
    unpinned: Vec<&'static Map>,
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
        let (found, table) = (pinned_state(&pin_dir)?, Plan::new(&recipe, layout)?);
        let mut shape = table.shape();
        let mut settings = recipe.settings(shape.flows)?;
        settings.flags |= table.flags();
        shape.last_host_dnat_port =
            (*host_dnat_ports(settings.first_source_port..=settings.last_source_port).end()).into();

        let log_level = if debug_events { Level::Debug as u8 } else { 0 };
        let (object, verifier_log) = match std::env::var_os("TIDEGATE_VERIFIER_LOG") {
            Some(_) => (OBJECT_WITH_LINES, VerifierLogLevel::DEBUG),
            None => (OBJECT, VerifierLogLevel::STATS),
        };
        let mut loader = EbpfLoader::new();
        loader
            // The programs read no kernel structure, so they need none of the kernel's own BTF.
            .btf(None)
            .verifier_log_level(verifier_log)
            .override_global(aya_log::LEVEL, &log_level, true);
        let mut unpinned = Vec::new();
        table.direct(&pin_dir, &mut loader);
        for map @ &Map { name, .. } in pins::pinned_maps().filter(|map| map.kind != Kind::FlowTable) {
            let (pin, capacity) = (pin_dir.join(name), recipe.capacity(map));
            let stays_unpinned = match capacity {
                _ if !pin.exists() => map.kind != Kind::Counters,
                Some(capacity) => capacity.replaces(&pin_dir)?,
                None => false,
            };
            if let Some(entries) = capacity.map(|it| it.entries).or(capacity::default_of(map)?) {
                loader.map_max_entries(name, entries);
                if *map == maps::PATHS {
                    shape.path_buckets =
                        if stays_unpinned { entries } else { RawMap::open(&pin)?.capacity() }.into();
                }
            }
            if stays_unpinned {
                unpinned.push(map);
            } else {
                loader.map_pin_path(name, pin);
            }
        }
        let outgoing =
            Vec::from_iter(handover::doubled().map(|(map, flag)| (map, pins::outgoing_name(map.name), flag)));
        for (map, outgoing, flag) in &outgoing {
            let shared = pins::shared_with_old_programs(&pin_dir, map.name);
            if shared.exists() && (unpinned.contains(map) || shared.ends_with(outgoing)) {
                loader.map_pin_path(outgoing, shared);
                settings.flags |= flag;
            }
        }
        let mut ebpf = loader
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .override_global("SHAPE", bytemuck::bytes_of(&shape), true)
            .load(object)
            .context("cannot create the maps: check that memory and its limit leave room")?;

        // The kernel's verifier takes most of the time of a start, and can work on every CPU.
        thread::scope(|scope| {
            let needed = ebpf.programs_mut().filter(|(name, _)| XdpProgram::named(name).is_none());
            let loads = Vec::from_iter(needed.map(|(name, it)| scope.spawn(move || load(name, it))));
            loads.into_iter().try_for_each(|load| load.join().expect("loading does not panic"))
        })?;
        Ok(Self { ebpf, recipe, layout, table, found, unpinned })
    }

    /// Makes the programs' maps the pinned ones, with the entries of those that they replace. The caller holds
    /// the writer's lock.
    pub fn install(&mut self) -> Result<()> {
        // Another agent may have written since they were prepared.
        if pinned_state(&self.recipe.pin_dir)? != self.found {
            *self = Self::prepare_for_layout(self.recipe.clone(), self.layout)?;
        }
        let pin_dir = &self.recipe.pin_dir;
        check_layout(pin_dir)?;
        for capacity in self.unpinned.iter().filter_map(|map| self.recipe.capacity(map)) {
            if pin_dir.join(capacity.map.name).exists() {
                capacity.replaces(pin_dir)?;
            }
        }
        for map in std::mem::take(&mut self.unpinned) {
            handover::pin(pin_dir, map, self.ebpf.map(map.name).ok_or_else(|| no_such("map", map.name))?)?;
        }
        self.table.install(pin_dir, &self.ebpf)?;
        KernelStore::open(pin_dir)?.rebuild_filter().context("cannot write frontend_filter")?;
        self.follow_dsr()
    }

    pub(super) fn pin_dir(&self) -> &Path {
        &self.recipe.pin_dir
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        self.xdp_variant(XdpProgram::SingleBuffer)
    }

    pub(super) fn xdp_variant(&mut self, variant: XdpProgram) -> Result<&mut Xdp> {
        Ok(self.find(variant.name())?.try_into()?)
    }

    pub fn tc(&mut self, program: Program) -> Result<&mut SchedClassifier> {
        Ok(self.find(program.name())?.try_into()?)
    }

    pub fn info(&mut self, program: Program) -> Result<ProgramInfo> {
        Ok(self.find(program.name())?.info()?)
    }

    /// Loads it, if this is its first use.
    fn find(&mut self, name: &str) -> Result<&mut aya::programs::Program> {
        let program = self.ebpf.program_mut(name).ok_or_else(|| no_such("program", name))?;
        if program.fd().is_err() {
            load(name, program)?;
        }
        Ok(program)
    }

    /// Returns the body of a thread that copies the programs' debug events to the log.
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

/// The ids of the pinned maps, and the rest of what loading depends on.
fn pinned_state(pin_dir: &Path) -> Result<Vec<Option<u32>>> {
    let outgoing = handover::doubled().map(|(map, _)| pins::outgoing_name(map.name));
    let names = pins::pinned_maps().filter(|map| map.kind != Kind::Counters).map(|map| map.name.into());
    let pins = names.chain(outgoing).map(|name| pin_dir.join(name));
    let ids = pins.map(|pin| pin.exists().then(|| Ok(RawMap::open(&pin)?.id())).transpose());
    ids.chain(Plan::basis(pin_dir)?.into_iter().map(|fact| Ok(Some(fact)))).collect()
}
