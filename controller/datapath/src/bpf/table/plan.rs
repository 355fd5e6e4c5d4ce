//! Which places new programs are loaded over, and how those get their pins.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya::{Ebpf, EbpfLoader};
use bytemuck::Zeroable;
use tidegate_common::maps::{FLOWS, FLOWS_PENDING};
use tidegate_common::table::{Group, Shape, State};
use tidegate_common::{LAYOUT_VERSION, Settings};

use super::{
    OUTGOING, STATE, TABLE, capacities, layout1, moving, read_state, table_of, tables, visit_records,
    write_state,
};
use crate::bpf::object::no_such;
use crate::bpf::pins::{open_if_pinned, remove_if_present, replace_pin};
use crate::bpf::{Recipe, capacity, clock, layout};

pub(crate) struct Plan {
    /// As it will be once the programs are installed.
    state: State,
    has_state: bool,
    /// The size of the programs' own table, and its pin if it has one.
    own: (u32, Option<PathBuf>),
    outgoing: Option<PathBuf>,
}

impl Plan {
    pub(crate) fn new(recipe: &Recipe, layout: u32) -> Result<Self> {
        let pin_dir = &recipe.pin_dir;
        let pinned = read_state(pin_dir)?;
        // Without its seed, a table is of no use.
        let pin_of =
            |groups| anyhow::Ok(table_of(pin_dir, groups)?.filter(|_| pinned.is_some()).map(|it| it.0));
        let has_layout_1 = layout1::Maps::open(pin_dir)?.is_some();
        let active = match pinned {
            Some(state) if pin_of(state.active)?.is_some() => Some(state.active),
            _ => has_layout_1.then_some(State::LAYOUT_1),
        };

        let mut state = pinned.unwrap_or_else(State::zeroed);
        if pinned.is_none() {
            state.seed = RandomState::new().hash_one(pin_dir) | 1;
        }
        let [flows, pending] = capacities(pin_dir)?.map_or([None; 2], |both| both.map(Some));
        let entries = |map, pinned: Option<u32>| match recipe.capacity(map).map(|it| it.entries).or(pinned) {
            Some(entries) => Ok(entries),
            None => capacity::default_of(map)?.context("the flow table has no default size"),
        };
        (state.flows, state.flows_pending) = (entries(&FLOWS, flows)?, entries(&FLOWS_PENDING, pending)?);
        if flows.is_some_and(|pinned| state.flows < pinned) {
            let used = lasting_entries(pin_dir)?;
            ensure!(used <= state.flows as usize, capacity::refusal(FLOWS.name, state.flows, used));
        }
        let groups = (state.flows + state.flows_pending).div_ceil(Group::ENTRIES);
        state.desired = if layout == LAYOUT_VERSION { groups } else { State::LAYOUT_1 };
        (state.active, state.draining) = (active.unwrap_or(state.desired), 0);

        let mut sizes = [state.desired, state.active].into_iter().filter(|&place| place != State::LAYOUT_1);
        let own = sizes.next().unwrap_or(1);
        let outgoing = sizes.find(|&size| size != own).map(pin_of).transpose()?.flatten();
        Ok(Self { state, has_state: pinned.is_some(), own: (own, pin_of(own)?), outgoing })
    }

    /// Changes whenever another agent has done something that a plan depends on.
    pub(crate) fn basis(pin_dir: &Path) -> Result<Vec<u32>> {
        let state = read_state(pin_dir)?.into_iter().flat_map(|it| [it.active, it.flows, it.flows_pending]);
        let mut basis = Vec::from_iter(state.chain(tables(pin_dir)?.iter().map(|(_, map)| map.id())));
        for (_, pin) in layout1::pins(pin_dir) {
            basis.extend(open_if_pinned(&pin)?.map(|map| map.id()));
        }
        Ok(basis)
    }

    fn uses_layout_1(&self) -> bool {
        [self.state.active, self.state.desired].contains(&State::LAYOUT_1)
    }

    pub(crate) fn flags(&self) -> u32 {
        let outgoing = if self.outgoing.is_some() { Settings::OUTGOING_FLOW_TABLE } else { 0 };
        outgoing | if self.uses_layout_1() { Settings::OUTGOING_FLOWS_PENDING } else { 0 }
    }

    pub(crate) fn shape(&self) -> Shape {
        let mut shape = Shape::zeroed();
        (shape.seed, shape.flows, shape.groups) = (self.state.seed, self.state.flows, self.own.0);
        shape.outgoing_groups = if self.outgoing.is_some() { self.state.active } else { 1 };
        shape
    }

    pub(crate) fn direct(&self, pin_dir: &Path, loader: &mut EbpfLoader) {
        loader.map_max_entries(TABLE, self.own.0);
        let state = self.has_state.then(|| pin_dir.join(STATE));
        for (name, pin) in [(STATE, state), (TABLE, self.own.1.clone()), (OUTGOING, self.outgoing.clone())] {
            pin.into_iter().for_each(|pin| _ = loader.map_pin_path(name, pin));
        }
        let old = layout1::pins(pin_dir).into_iter().zip([self.state.flows, self.state.flows_pending]);
        for ((name, pin), entries) in old.filter(|_| self.uses_layout_1()) {
            loader.map_max_entries(name, entries);
            if pin.exists() {
                loader.map_pin_path(name, pin);
            }
        }
    }

    /// The place that takes new flows has a pin at every moment, and stays the same.
    pub(crate) fn install(&self, pin_dir: &Path, ebpf: &Ebpf) -> Result<()> {
        let map = |name| ebpf.map(name).ok_or_else(|| no_such("map", name));
        let pin = |name| replace_pin(pin_dir, name, |draft| Ok(map(name)?.pin(draft)?));
        moving::drain(pin_dir)?;
        if !self.has_state {
            [TABLE, OUTGOING].iter().try_for_each(|name| remove_if_present(&pin_dir.join(name)))?;
            replace_pin(pin_dir, STATE, |draft| {
                map(STATE)?.pin(draft)?;
                write_state(draft, &self.state)
            })?;
        }
        if self.outgoing.is_some() {
            pin(OUTGOING)?;
        }
        pin(TABLE)?;
        if self.outgoing.is_none() {
            remove_if_present(&pin_dir.join(OUTGOING))?;
        }
        for (name, path) in layout1::pins(pin_dir) {
            if self.uses_layout_1() && !fs::exists(path)? {
                pin(name)?;
            }
        }
        write_state(&pin_dir.join(STATE), &self.state)?;
        layout::store(pin_dir, if self.state.active == State::LAYOUT_1 { 1 } else { LAYOUT_VERSION })
    }
}

fn lasting_entries(pin_dir: &Path) -> Result<usize> {
    let now = clock::now()?;
    let mut entries = layout1::Maps::open(pin_dir)?.map_or(Ok(0), |maps| maps.confirmed.count())?;
    for (_, map) in tables(pin_dir)? {
        visit_records(&map, |_, record| {
            entries += if record.life.is_kept() && record.life.is_live(now) { 2 } else { 0 };
            Ok(())
        })?;
    }
    Ok(entries)
}
