//! Attaches programs to interfaces so that they stay when the agent goes.
//!
//! Each hook has an entry in `links/`, named after the interface's index: a pinned link, or below Linux
//! 6.6, where a tc filter is no link, an empty folder. Other such folders note what we did to its qdisc.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, TcAttachType, XdpMode};
use tidegate_common::InterfaceIndex;

use super::{Program, Programs, XdpProgram};
use crate::host::tc::filter::Side;
use crate::host::tc::place;
use crate::host::tc::qdisc::{self, Qdisc};
use crate::host::while_xdp_can_detach;
use crate::sys;

/// We added a clsact qdisc.
const ADDED_NOTE: &str = "-clsact";
/// We put one in the place of an ingress qdisc.
const WIDENED_NOTE: &str = "-was-ingress";
/// We also raised the priorities of its filters.
const SHIFTED_NOTE: &str = "-shifted";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Xdp,
    Ingress,
    Egress,
}

impl Hook {
    pub const ALL: [Self; 3] = [Self::Xdp, Self::Ingress, Self::Egress];

    fn name(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }

    pub fn of(program: Program) -> Self {
        match program {
            Program::UplinkXdp => Self::Xdp,
            Program::UplinkIngress | Program::FromPod => Self::Ingress,
            Program::UplinkEgress | Program::ToPod => Self::Egress,
        }
    }

    fn direction(self) -> TcAttachType {
        if self == Self::Egress { TcAttachType::Egress } else { TcAttachType::Ingress }
    }

    pub fn side(self) -> Side {
        if self == Self::Egress { Side::Egress } else { Side::Ingress }
    }
}

/// Where our program stands on a tc hook, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Absent,
    /// Another may accept or redirect a packet before ours has seen it.
    Behind,
    First,
}

pub struct Hooks {
    pin_dir: PathBuf,
    folder: PathBuf,
    has_tcx: bool,
}

impl Hooks {
    pub fn new(pin_dir: &Path) -> Self {
        // The first kernels with tcx found no such hook while it was empty.
        let query = sys::tcx_links(InterfaceIndex::LOOPBACK, false);
        let has_tcx = query.err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound);
        let mut hooks = Self { pin_dir: pin_dir.into(), folder: pin_dir.join("links"), has_tcx };
        // An earlier agent went by the version, and may have left filters on a kernel with tcx backported.
        let is_filter = |&(index, hook): &(InterfaceIndex, Hook)| hooks.pin(index, hook).is_dir();
        hooks.has_tcx &= !hooks.list().unwrap_or_default().iter().any(is_filter);
        hooks
    }

    pub fn pin_dir(&self) -> &Path {
        &self.pin_dir
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// How tc programs are attached on this kernel.
    pub fn tc_kind(&self) -> &'static str {
        if self.has_tcx { "tcx" } else { "clsact" }
    }

    /// Whether tc programs are filters on a qdisc.
    pub fn needs_qdisc(&self) -> bool {
        !self.has_tcx
    }

    /// Every hook that this agent or an earlier one attached.
    pub fn list(&self) -> Result<Vec<(InterfaceIndex, Hook)>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot list {}", self.folder.display()))?,
        };
        let parse = |name: &str| {
            let (index, hook) = name.split_once('-')?;
            Some((
                InterfaceIndex { id: index.parse().ok()? },
                Hook::ALL.into_iter().find(|known| known.name() == hook)?,
            ))
        };
        let entries = entries.collect::<io::Result<Vec<_>>>()?;
        Ok(entries.iter().filter_map(|entry| parse(entry.file_name().to_str()?)).collect())
    }

    /// Asks the device that has the index now. A pin is no proof of a hook, since it outlives its device.
    pub fn standing(&self, index: InterfaceIndex, hook: Hook) -> Result<Standing> {
        let (pin, is_egress) = (self.pin(index, hook), hook == Hook::Egress);
        let position = if !self.has_tcx {
            // An ingress qdisc would answer with the filters of its only side.
            let has_side = !is_egress || Qdisc::of(index)? == Some(Qdisc::Clsact);
            if has_side { place::position(index, hook.side())? } else { None }
        } else if fs::exists(&pin)? {
            let ours = FdLink::from(PinnedLink::from_pin(&pin)?).info()?.id();
            sys::tcx_links(index, is_egress)?.iter().position(|&link| link == ours)
        } else {
            None
        };
        Ok(position.map_or(Standing::Absent, |at| if at == 0 { Standing::First } else { Standing::Behind }))
    }

    /// Takes the place of our program on that hook, if there is one, with no packet in between. Returns
    /// whether there was.
    pub fn attach(&self, programs: &mut Programs, program: Program, index: InterfaceIndex) -> Result<bool> {
        let hook = Hook::of(program);
        if hook == Hook::Xdp {
            return self.attach_xdp(programs, XdpProgram::SingleBuffer, index);
        }
        let (pin, tc) = (self.prepare_pin(index, hook)?, programs.tc(program)?);
        if !self.has_tcx {
            match Qdisc::of(index)? {
                Some(found) => ensure!(
                    found == Qdisc::Clsact || hook == Hook::Ingress,
                    "its ingress qdisc has no egress side"
                ),
                None => {
                    qdisc::add_clsact(index)
                        .context("cannot add a qdisc: the kernel needs the module sch_ingress")?;
                    // The qdisc that we had replaced is gone.
                    self.remove_notes(index);
                    fs::create_dir(self.note(index, ADDED_NOTE))?;
                }
            }
            fs::create_dir_all(&pin)?;
            return place::attach(index, hook.side(), program.name(), tc.fd()?.as_fd())
                .context("cannot add a tc filter: the kernel needs the module cls_bpf");
        }
        // A link that is on the device stays, whatever fails.
        if self.standing(index, hook)? != Standing::Absent {
            let id = tc.attach_to_link(FdLink::from(PinnedLink::from_pin(&pin)?).try_into()?)?;
            tc.take_link(id)?;
            return Ok(true);
        }
        super::remove_if_present(&pin)?;
        // First, so that no other program can accept a packet before policy has seen it.
        let order = TcAttachOptions::TcxOrder(LinkOrder::first());
        let id = tc.attach_with_options(&name_of(index)?, hook.direction(), order)?;
        FdLink::try_from(tc.take_link(id)?)?.pin(&pin)?;
        Ok(false)
    }

    /// As [`Self::attach`]. Most drivers swap one program for another with no reset.
    pub fn attach_xdp(
        &self,
        programs: &mut Programs,
        program: XdpProgram,
        index: InterfaceIndex,
    ) -> Result<bool> {
        let (pin, xdp) = (self.prepare_pin(index, Hook::Xdp)?, programs.xdp_variant(program)?);
        let replace = |link: FdLink| {
            let id = xdp.attach_to_link(link.try_into()?)?;
            Ok(xdp.take_link(id).map(drop)?)
        };
        if replace_on_link(&pin, replace)? {
            return Ok(true);
        }
        let id = xdp.attach_to_if_index(index.id, XdpMode::Driver)?;
        FdLink::try_from(xdp.take_link(id)?)?.pin(&pin)?;
        Ok(false)
    }

    /// Whether this agent or an earlier one has a program on that XDP hook.
    pub fn has_xdp(&self, index: InterfaceIndex) -> bool {
        self.pin(index, Hook::Xdp).exists() && crate::host::has_xdp_program(index)
    }

    /// Gives a device that has an ingress qdisc an egress side, and keeps the filters.
    pub fn widen_qdisc(&self, index: InterfaceIndex) -> Result<()> {
        let is_shifted = qdisc::widen(index)?;
        self.remove_notes(index);
        let notes = [WIDENED_NOTE].into_iter().chain(is_shifted.then_some(SHIFTED_NOTE));
        Ok(notes.into_iter().try_for_each(|note| fs::create_dir_all(self.note(index, note)))?)
    }

    /// Puts back the ingress qdiscs that we replaced. Returns why some stay clsact.
    pub fn narrow_qdiscs(&self) -> Vec<String> {
        let narrow = |(index, _): (InterfaceIndex, PathBuf)| {
            let was_shifted = self.note(index, SHIFTED_NOTE).exists();
            self.remove_notes(index);
            let name = name_of(index).ok()?;
            let error = qdisc::narrow(index, was_shifted).err()?;
            Some(format!("{name} keeps clsact in place of its ingress qdisc: {error:#}"))
        };
        self.noted(WIDENED_NOTE).into_iter().filter_map(narrow).collect()
    }

    /// Succeeds also if the hook or the interface is gone.
    pub fn detach(&self, index: InterfaceIndex, hook: Hook) -> Result<()> {
        let pin = self.pin(index, hook);
        // Closing the last descriptor detaches at once. Removing a pin alone does so some time later.
        let unpin = || Ok(PinnedLink::from_pin(&pin)?.unpin().map(drop)?);
        if pin.is_dir() {
            match Qdisc::of(index) {
                Err(_) if name_of(index).is_err() => self.remove_notes(index),
                // There the egress side stands for the ingress side, whose filter may be wanted.
                Ok(Some(Qdisc::Ingress))
                    if hook == Hook::Egress && self.pin(index, Hook::Ingress).exists() => {}
                // An error means that the filter, or its qdisc, is no longer there.
                _ => _ = place::detach(index, hook.side()),
            }
            Ok(fs::remove_dir(&pin)?)
        } else if !pin.exists() {
            Ok(())
        } else if hook == Hook::Xdp {
            while_xdp_can_detach(index, unpin)
        } else {
            unpin()
        }
    }

    /// The interfaces whose clsact qdisc we added, each with the note that says so.
    pub fn added_qdiscs(&self) -> Vec<(InterfaceIndex, PathBuf)> {
        self.noted(ADDED_NOTE)
    }

    fn noted(&self, note: &str) -> Vec<(InterfaceIndex, PathBuf)> {
        let parse = |entry: fs::DirEntry| {
            let id = entry.file_name().to_str()?.strip_suffix(note)?.parse().ok()?;
            Some((InterfaceIndex { id }, entry.path()))
        };
        fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(parse).collect()
    }

    fn note(&self, index: InterfaceIndex, note: &str) -> PathBuf {
        self.folder.join(format!("{}{note}", index.id))
    }

    fn remove_notes(&self, index: InterfaceIndex) {
        for note in [ADDED_NOTE, WIDENED_NOTE, SHIFTED_NOTE] {
            let _ = fs::remove_dir(self.note(index, note));
        }
    }

    fn prepare_pin(&self, index: InterfaceIndex, hook: Hook) -> Result<PathBuf> {
        fs::create_dir_all(&self.folder)
            .with_context(|| format!("cannot create {}", self.folder.display()))?;
        Ok(self.pin(index, hook))
    }

    fn pin(&self, index: InterfaceIndex, hook: Hook) -> PathBuf {
        self.folder.join(format!("{}-{}", index.id, hook.name()))
    }
}

fn name_of(index: InterfaceIndex) -> Result<String> {
    let name = nix::net::if_::if_indextoname(index.id).context("the interface is gone")?;
    name.into_string()
        .ok()
        .filter(|name| !name.is_empty())
        .context("the interface is gone, or its name is not UTF-8")
}

/// Returns whether there was a link to `replace` the program on. The pin holds it, so `replace` may let it go.
fn replace_on_link(pin: &Path, replace: impl FnOnce(FdLink) -> Result<()>) -> Result<bool> {
    if !pin.exists() {
        return Ok(false);
    }
    if PinnedLink::from_pin(pin).is_ok_and(|link| replace(link.into()).is_ok()) {
        return Ok(true);
    }
    // The link was detached, or has lost its device and another one has the index now.
    fs::remove_file(pin)?;
    Ok(false)
}
