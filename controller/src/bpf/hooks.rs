//! Attaches programs to interfaces so that they stay when the agent goes.
//!
//! Each hook has an entry in `links/`, named after the interface's index: a pinned link, or below Linux
//! 6.6, where a tc filter is no link, an empty folder. Another such folder notes a clsact qdisc that we added.

use std::path::{Path, PathBuf};
use std::{fs, io, mem};

use anyhow::{Context, Result};
use aya::programs::links::{FdLink, Link, PinnedLink};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, XdpMode};
use aya::util::KernelVersion;
use tidegate_common::InterfaceIndex;

use super::{Program, Programs};

/// Ahead of filters with automatic priorities, and clear of 1, which others claim for filters of their kind.
const FILTER_PRIORITY: u16 = 2;
const FILTER_HANDLE: TcHandle = TcHandle::new(0, u16::from_be_bytes(*b"tg"));
const QDISC_NOTE: &str = "-clsact";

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

    fn of(program: Program) -> Self {
        match program {
            Program::UplinkXdp => Self::Xdp,
            Program::UplinkIngress | Program::FromPod => Self::Ingress,
            Program::UplinkEgress | Program::ToPod => Self::Egress,
        }
    }

    fn direction(self) -> TcAttachType {
        if self == Self::Egress { TcAttachType::Egress } else { TcAttachType::Ingress }
    }
}

pub struct Hooks {
    pin_dir: PathBuf,
    folder: PathBuf,
    has_tcx: bool,
}

impl Hooks {
    pub fn new(pin_dir: &Path) -> Self {
        let has_tcx = KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 6, 0));
        Self { pin_dir: pin_dir.into(), folder: pin_dir.join("links"), has_tcx }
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
        Ok(entries.flatten().filter_map(|entry| parse(entry.file_name().to_str()?)).collect())
    }

    /// Takes the place of our program on that hook, if there is one, with no packet in between. Returns
    /// whether there was.
    pub fn attach(&self, programs: &mut Programs, program: Program, index: InterfaceIndex) -> Result<bool> {
        fs::create_dir_all(&self.folder)
            .with_context(|| format!("cannot create {}", self.folder.display()))?;
        let hook = Hook::of(program);
        let pin = self.pin(index, hook);
        if hook != Hook::Xdp && !self.has_tcx {
            fs::create_dir_all(&pin)?;
            let name = name_of(index)?;
            // It fails if there is one already. Any other failure shows in the next step.
            if tc::qdisc_add_clsact(&name).is_ok() {
                fs::create_dir_all(self.qdisc_note(index))?;
            }
            return attach_filter(programs.tc(program)?, &name, hook);
        }
        if pin.exists() {
            if replace_on_link(programs, program, &pin).is_ok() {
                return Ok(true);
            }
            // The link was detached, or has lost its device and another one has the index now.
            fs::remove_file(&pin)?;
        }
        let link: FdLink = if hook == Hook::Xdp {
            let xdp = programs.xdp()?;
            let id = xdp.attach_to_if_index(index.id, XdpMode::Driver)?;
            xdp.take_link(id)?.try_into()?
        } else {
            // First, so that no other program can accept a packet before policy has seen it.
            let (tc, order) = (programs.tc(program)?, TcAttachOptions::TcxOrder(LinkOrder::first()));
            let id = tc.attach_with_options(&name_of(index)?, hook.direction(), order)?;
            tc.take_link(id)?.try_into()?
        };
        link.pin(&pin)?;
        Ok(false)
    }

    /// Succeeds also if the hook or the interface is gone.
    pub fn detach(&self, index: InterfaceIndex, hook: Hook) -> Result<()> {
        let pin = self.pin(index, hook);
        if pin.is_dir() {
            if let Ok(name) = name_of(index) {
                // An error means that the filter, or its qdisc, is no longer there.
                let _ = filter(&name, hook)?.detach();
            } else {
                let _ = fs::remove_dir(self.qdisc_note(index));
            }
            fs::remove_dir(&pin)?;
        } else if pin.exists() {
            // Closing the last descriptor detaches at once. Removing a pin alone does so some time later.
            PinnedLink::from_pin(&pin)?.unpin()?;
        }
        Ok(())
    }

    /// The interfaces whose clsact qdisc we added, each with the note that says so.
    pub fn added_qdiscs(&self) -> Vec<(InterfaceIndex, PathBuf)> {
        let parse = |entry: fs::DirEntry| {
            let id = entry.file_name().to_str()?.strip_suffix(QDISC_NOTE)?.parse().ok()?;
            Some((InterfaceIndex { id }, entry.path()))
        };
        fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(parse).collect()
    }

    fn qdisc_note(&self, index: InterfaceIndex) -> PathBuf {
        self.folder.join(format!("{}{QDISC_NOTE}", index.id))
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

fn replace_on_link(programs: &mut Programs, program: Program, pin: &Path) -> Result<()> {
    let link = FdLink::from(PinnedLink::from_pin(pin)?);
    // The pin holds the link, so our descriptor can go.
    if program == Program::UplinkXdp {
        let xdp = programs.xdp()?;
        let id = xdp.attach_to_link(link.try_into()?)?;
        xdp.take_link(id)?;
    } else {
        let tc = programs.tc(program)?;
        let id = tc.attach_to_link(link.try_into()?)?;
        tc.take_link(id)?;
    }
    Ok(())
}

fn filter(interface: &str, hook: Hook) -> io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(interface, hook.direction(), FILTER_PRIORITY, FILTER_HANDLE, None)
}

fn attach_filter(program: &mut SchedClassifier, interface: &str, hook: Hook) -> Result<bool> {
    let options = NlOptions { priority: FILTER_PRIORITY, handle: FILTER_HANDLE, classid: None };
    let replaced = program.attach_to_link(filter(interface, hook)?);
    let was_there = replaced.is_ok();
    let id = replaced
        .or_else(|_| {
            program.attach_with_options(interface, hook.direction(), TcAttachOptions::Netlink(options))
        })
        .context("cannot add a tc filter: the kernel needs the modules sch_ingress and cls_bpf")?;
    // aya would remove the filter along with its handle.
    mem::forget(program.take_link(id)?);
    Ok(was_there)
}
