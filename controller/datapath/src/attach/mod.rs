//! Gives every device the hooks that its role calls for, and takes ours off all others.

pub mod sharing;
pub mod xdp;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use anyhow::{Result, bail};
use tidegate_common::InterfaceIndex;

use self::sharing::Share;
use self::xdp::{Choice, Situation, XdpMode};
use crate::bpf::{self, Hook, Hooks, Programs, Standing, XdpProgram};
use crate::host::tc::Changes;
use crate::host::{Card, Device, Redirects, Role, accept_local_sources, identity_of};
use crate::sys::tcx_links;

pub struct Attached {
    /// As it was when it was hooked.
    device: Device,
    share: Share,
    /// Only an uplink has one.
    xdp: Option<Choice>,
    /// Known if it forwards in XDP.
    redirects: Option<Redirects>,
}

impl Attached {
    pub fn has_tc(&self) -> bool {
        !self.share.programs.is_empty()
    }

    /// Whether another owner's qdisc leaves no room for some tc hook.
    pub fn is_partial(&self) -> bool {
        self.share.programs != Share::whole(&self.device).programs
    }

    /// Whether it forwards in XDP.
    pub fn has_xdp(&self) -> bool {
        matches!(self.xdp, Some(Choice::Forward | Choice::Keep(_)))
    }

    /// Why an uplink does not forward in XDP.
    pub fn without_xdp(&self) -> Option<&String> {
        if let Some(Choice::Idle(reason) | Choice::Detach(reason)) = &self.xdp { Some(reason) } else { None }
    }

    /// Why it has XDP that `auto` would not attach.
    pub fn kept_xdp(&self) -> Option<&String> {
        if let Some(Choice::Keep(reason)) = &self.xdp { Some(reason) } else { None }
    }

    fn holds(&self, hook: Hook) -> bool {
        self.share.has(hook) || (hook == Hook::Xdp && !matches!(self.xdp, None | Some(Choice::Detach(_))))
    }

    fn has_role_of(&self, device: &Device) -> bool {
        let role = |it: &Device| (it.role, it.sides, it.is_primary);
        role(&self.device) == role(device)
    }

    fn fits(&self, device: &Device) -> bool {
        self.has_role_of(device)
            && (&self.device.stacking, self.device.mtu) == (&device.stacking, device.mtu)
            && self.device.name == device.name
            && (device.role != Role::Pod || self.device.identity.has_name_and_mac_of(&device.identity))
    }
}

pub struct Attacher {
    programs: Programs,
    hooks: Hooks,
    mode: XdpMode,
    /// The devices that run this process's programs.
    attached: BTreeMap<InterfaceIndex, Attached>,
    /// The devices that may have hooks which they should not. `None` calls for a look at all pins.
    unswept: Option<BTreeSet<InterfaceIndex>>,
    node_has_pods: bool,
    has_run: bool,
    changes: Option<Changes>,
}

impl Attacher {
    pub fn new(programs: Programs, hooks: Hooks, mode: XdpMode) -> Self {
        let warn = |error: &_| tracing::warn!("changes to tc filters will be noticed late: {error}");
        let changes = hooks.needs_qdisc().then(|| Changes::follow().inspect_err(warn).ok()).flatten();
        Self {
            programs,
            hooks,
            mode,
            attached: BTreeMap::new(),
            unswept: None,
            node_has_pods: false,
            has_run: false,
            changes,
        }
    }

    pub fn get(&self, index: InterfaceIndex) -> Option<&Attached> {
        self.attached.get(&index)
    }

    pub fn programs(&mut self) -> &mut Programs {
        &mut self.programs
    }

    pub fn tc_kind(&self) -> &'static str {
        self.hooks.tc_kind()
    }

    pub fn needs_qdisc(&self) -> bool {
        self.hooks.needs_qdisc()
    }

    /// The worst among the tc hooks that the device's role calls for. It asks the kernel.
    pub fn standing(&self, index: InterfaceIndex, device: &Device) -> Result<Standing> {
        let mut hooks = Share::whole(device).programs.iter().map(|&program| Hook::of(program));
        hooks.try_fold(Standing::First, |worst, hook| Ok(worst.min(self.hooks.standing(index, hook)?)))
    }

    /// Whether the device with this index is sure to have no tc hook of ours. Unless it is sure to have one,
    /// [`Self::reconcile`] will hook it anew.
    pub fn has_lost_hooks(&mut self, index: InterfaceIndex) -> bool {
        let found = [Hook::Ingress, Hook::Egress].map(|hook| self.hooks.standing(index, hook).ok());
        if found.iter().flatten().all(|&standing| standing == Standing::Absent) {
            self.forget(index);
        }
        found == [Some(Standing::Absent); 2]
    }

    /// For when notifications were lost, and any device may have been replaced.
    pub fn forget_lost_hooks(&mut self) {
        for index in Vec::from_iter(self.attached.keys().copied()) {
            self.has_lost_hooks(index);
        }
    }

    fn forget(&mut self, index: InterfaceIndex) -> Option<Attached> {
        self.unswept.iter_mut().for_each(|unswept| _ = unswept.insert(index));
        self.attached.remove(&index)
    }

    /// The devices that XDP may redirect to, with their flags.
    pub fn xdp_targets(&self) -> BTreeMap<InterfaceIndex, u16> {
        Redirects::targets(
            &self.attached.iter().filter_map(|(&index, it)| Some((index, it.redirects?))).collect(),
        )
    }

    /// Whether this process's programs are on all the tc hooks that the device's role calls for.
    pub fn has_all_hooks(&self, index: InterfaceIndex) -> bool {
        self.get(index).is_some_and(|attached| !attached.is_partial())
    }

    /// Whether another owner's tcx program may be on a device that has ours.
    pub fn has_company(&self, index: InterfaceIndex) -> bool {
        let ours = usize::from(!self.needs_qdisc());
        [false, true]
            .into_iter()
            .any(|is_egress| tcx_links(index, is_egress).is_ok_and(|all| all.len() > ours))
    }

    /// Returns what failed, which the next call tries again, and what cannot be shared. It fails itself only if
    /// `--xdp native` cannot be had at the start, or the pins cannot be read.
    pub fn reconcile(
        &mut self,
        devices: &BTreeMap<InterfaceIndex, Device>,
        deferred: &BTreeSet<InterfaceIndex>,
    ) -> Result<Vec<String>> {
        let (mut failures, mut is_whole) = (Vec::new(), deferred.is_empty());
        bpf::catch_up_flows(self.hooks.pin_dir())?;
        self.node_has_pods = devices.values().any(|device| device.role == Role::Pod);
        for index in Vec::from_iter(self.attached.keys().copied().filter(|it| !devices.contains_key(it))) {
            self.forget(index);
        }
        for (&index, device) in devices.iter().filter(|(index, _)| !deferred.contains(index)) {
            if self.get(index).is_some_and(|attached| attached.fits(device)) {
                continue;
            }
            let is_first_look = self.forget(index).is_none_or(|before| !before.has_role_of(device));
            if is_outdated(index, device) {
                is_whole = false;
                continue;
            }
            match self.attach_tc(index, device) {
                Ok((share, _)) => self.add(index, device, share, is_first_look)?,
                Err(error) => failures.push(format!("cannot hook {}: {error:#}", device.name)),
            }
        }
        failures.extend(self.sweep(devices, failures.is_empty())?);
        if is_whole && failures.is_empty() {
            bpf::finish_handover(self.hooks.pin_dir())?;
        }
        failures.extend(accept_local_sources(self.hooks.pin_dir()).err().map(|error| format!("{error:#}")));
        let obstacles = self.attached.values().flat_map(|attached| &attached.share.obstacles);
        failures.extend(obstacles.map(|obstacle| format!("{}: {}", obstacle.what, obstacle.remedy)));
        self.has_run = true;
        Ok(failures)
    }

    /// Detaches the hooks that are not desired, and returns what failed. A hook that moves from a bridge to its ports
    /// leaves the bridge only once all ports have it.
    fn sweep(
        &mut self,
        devices: &BTreeMap<InterfaceIndex, Device>,
        all_have_hooks: bool,
    ) -> Result<Vec<String>> {
        let due = match &mut self.unswept {
            Some(unswept) => mem::take(unswept),
            None => self.hooks.list()?.into_iter().map(|(index, _)| index).collect(),
        };
        let (mut failures, mut unswept) = (Vec::new(), BTreeSet::new());
        for (index, hook) in due.into_iter().flat_map(|index| Hook::ALL.map(|hook| (index, hook))) {
            let has_gone = !devices.contains_key(&index);
            match self.get(index) {
                Some(attached) if attached.holds(hook) => continue,
                None if !has_gone => {}
                Some(_) if hook != Hook::Xdp && !all_have_hooks => {}
                _ => match self.hooks.detach(index, hook) {
                    Ok(()) => continue,
                    Err(error) => failures.push(format!("cannot unhook interface {}: {error:#}", index.id)),
                },
            }
            unswept.insert(index);
        }
        self.unswept = Some(unswept);
        Ok(failures)
    }

    /// Waits until another program has changed some devices' qdiscs or filters. It is cancel safe.
    pub async fn disturbed(&mut self) -> BTreeSet<InterfaceIndex> {
        match &mut self.changes {
            Some(changes) => changes.next().await,
            None => std::future::pending().await,
        }
    }

    /// Puts back the hooks that have gone, and counts them. A device where that fails is left to [`Self::reconcile`].
    pub fn restore_hooks(&mut self) -> u64 {
        self.unswept = None;
        self.restore_hooks_of(self.attached.keys().copied().collect())
    }

    pub fn restore_hooks_of(&mut self, devices: BTreeSet<InterfaceIndex>) -> u64 {
        devices.into_iter().filter_map(|index| self.restore(index)).sum()
    }

    fn restore(&mut self, index: InterfaceIndex) -> Option<u64> {
        let before = self.forget(index).filter(|before| !is_outdated(index, &before.device))?;
        let (share, restored) = self.attach_tc(index, &before.device).ok()?;
        let lost_xdp = before.holds(Hook::Xdp) && !self.hooks.has_xdp(index);
        if lost_xdp || share.programs != before.share.programs {
            self.add(index, &before.device, share, true).ok()?;
        } else {
            self.attached.insert(index, Attached { share, ..before });
        }
        Some(restored + u64::from(lost_xdp))
    }

    /// Also counts the hooks that were not in place.
    fn attach_tc(&mut self, index: InterfaceIndex, device: &Device) -> Result<(Share, u64)> {
        let widen = || {
            self.hooks.widen_qdisc(index)?;
            tracing::info!("replaced the ingress qdisc of {} by clsact, with the same filters", device.name);
            Ok(())
        };
        let share = if self.hooks.needs_qdisc() {
            Share::of_qdisc(index, device, widen)?
        } else {
            Share::whole(device)
        };
        let mut added = 0;
        for &program in share.programs {
            added += u64::from(!self.hooks.attach(&mut self.programs, program, index)?);
        }
        Ok((share, added))
    }

    /// Records a device that has its tc programs, and gives it XDP where that is due.
    fn add(
        &mut self,
        index: InterfaceIndex,
        device: &Device,
        share: Share,
        is_first_look: bool,
    ) -> Result<()> {
        let xdp = match device.role {
            Role::Uplink if share.programs.is_empty() => Some(self.silence_xdp(index)),
            Role::Uplink => Some(self.attach_xdp(index, device, is_first_look)?),
            _ => None,
        };
        let mut attached = Attached { device: device.clone(), share, xdp, redirects: None };
        attached.redirects = attached.has_xdp().then(|| Redirects::of(index));
        match (attached.without_xdp(), device.role) {
            _ if !attached.has_tc() => {}
            (_, Role::Pod | Role::Loopback) => tracing::debug!("hooked {}", device.name),
            (_, Role::Tunnel) => tracing::info!("tunnel {} runs on tc", device.name),
            (None, _) => tracing::info!("uplink {} runs on native XDP", device.name),
            (Some(reason), _) => tracing::info!("uplink {} runs on tc: {reason}", device.name),
        }
        self.attached.insert(index, attached);
        Ok(())
    }

    /// XDP cannot do without the tc hooks, and to detach it might drop the link.
    fn silence_xdp(&mut self, index: InterfaceIndex) -> Choice {
        let idles = self.mode == XdpMode::Auto
            && self.hooks.has_xdp(index)
            && self.hooks.attach_xdp(&mut self.programs, XdpProgram::Idle, index).is_ok();
        (if idles { Choice::Idle } else { Choice::Detach })("it has no tc hooks".into())
    }

    fn attach_xdp(&mut self, index: InterfaceIndex, device: &Device, is_first_look: bool) -> Result<Choice> {
        let (cards, is_attached) = (&Card::all_behind(index), self.hooks.has_xdp(index));
        let Self { mode, node_has_pods, .. } = *self;
        let situation = Situation { mode, device, cards, is_attached, is_first_look, node_has_pods };
        let mut choice = situation.choose();
        let program = match choice {
            Choice::Detach(_) => None,
            Choice::Idle(_) => Some(XdpProgram::Idle),
            _ if cards.iter().all(|card| card.has_multi_buffer) => Some(XdpProgram::MultiBuffer),
            _ => Some(XdpProgram::SingleBuffer),
        };
        if let Some(Err(error)) =
            program.map(|program| self.hooks.attach_xdp(&mut self.programs, program, index))
        {
            choice = Choice::Detach(format!(
                "the driver refuses XDP, or another program holds the hook ({error:#})"
            ));
        }
        if let Choice::Detach(reason) = &choice
            && situation.is_required()
            && !self.has_run
        {
            bail!(
                "--xdp native cannot be had on {}: {reason}; use --xdp auto to fall back to tc",
                device.name
            );
        }
        Ok(choice)
    }
}

/// Whether a pod's veth has gone or changed, and netlink has yet to say so. A hook on a new device with its index
/// would make that pass for the old one.
fn is_outdated(index: InterfaceIndex, device: &Device) -> bool {
    device.role == Role::Pod
        && identity_of(index)
            .is_ok_and(|now| now.is_none_or(|now| !now.has_name_and_mac_of(&device.identity)))
}
