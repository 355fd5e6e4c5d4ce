//! Gives every device the hooks that its role calls for, and takes ours off all others.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use tidegate_common::InterfaceIndex;

use super::XdpMode;
use super::sharing::Share;
use super::xdp::{Choice, Situation};
use crate::bpf::tc::Changes;
use crate::bpf::{self, Hook, Hooks, Programs, XdpProgram};
use crate::host::{Card, Device, Role, accept_local_sources};

pub struct Attached {
    /// As it was then.
    device: Device,
    share: Share,
    /// Only an uplink has one.
    xdp: Option<Choice>,
}

impl Attached {
    pub fn has_tc(&self) -> bool {
        !self.share.programs.is_empty()
    }

    /// Whether it forwards in XDP.
    pub fn has_xdp(&self) -> bool {
        matches!(self.xdp, Some(Choice::Forward | Choice::Keep(_)))
    }

    /// For an uplink, why it does not.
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
        let details = |it: &Device| (it.carries_vlans, it.mtu);
        self.has_role_of(device)
            && details(&self.device) == details(device)
            && self.device.name == device.name
    }
}

pub struct Attacher {
    programs: Programs,
    hooks: Hooks,
    mode: XdpMode,
    /// The devices that run this process's programs.
    attached: BTreeMap<InterfaceIndex, Attached>,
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

    /// A veth with an XDP program takes redirected frames. Of other drivers that is not known.
    pub fn xdp_targets(&self, devices: &BTreeMap<InterfaceIndex, Device>) -> BTreeSet<InterfaceIndex> {
        let is_target =
            |index, device: &Device| device.is_veth && self.get(index).is_some_and(Attached::has_xdp);
        devices.iter().filter(|&(&index, device)| is_target(index, device)).map(|(&index, _)| index).collect()
    }

    /// Returns what failed, which the next call tries again, and what cannot be shared. It fails itself only if
    /// `--xdp native` cannot be had at the start, or the pins cannot be read.
    pub fn reconcile(&mut self, devices: &BTreeMap<InterfaceIndex, Device>) -> Result<Vec<String>> {
        let mut failures = Vec::new();
        bpf::catch_up_flows(self.hooks.pin_dir())?;
        self.node_has_pods = devices.values().any(|device| device.role == Role::Pod);
        self.attached.retain(|index, _| devices.contains_key(index));
        for (&index, device) in devices {
            if self.get(index).is_some_and(|attached| attached.fits(device)) {
                continue;
            }
            let is_first_look = self.attached.remove(&index).is_none_or(|before| !before.has_role_of(device));
            match self.attach_tc(index, device) {
                Ok((share, _)) => self.add(index, device, share, is_first_look)?,
                Err(error) => failures.push(format!("cannot hook {}: {error:#}", device.name)),
            }
        }
        for (index, hook) in self.hooks.list()? {
            // A hook that has moved from a bridge to its ports goes only once they all have it.
            let may_go = hook == Hook::Xdp || failures.is_empty();
            let is_unwanted = !devices.contains_key(&index)
                || (may_go && self.get(index).is_some_and(|on| !on.holds(hook)));
            if is_unwanted && let Err(error) = self.hooks.detach(index, hook) {
                failures.push(format!("cannot unhook interface {}: {error:#}", index.id));
            }
        }
        if failures.is_empty() {
            bpf::finish_handover(self.hooks.pin_dir())?;
        }
        failures.extend(accept_local_sources(self.hooks.pin_dir()).err().map(|error| format!("{error:#}")));
        let obstacles = self.attached.values().flat_map(|attached| &attached.share.obstacles);
        failures.extend(obstacles.map(|obstacle| format!("{}: {}", obstacle.what, obstacle.remedy)));
        self.has_run = true;
        Ok(failures)
    }

    /// Waits until another program has changed some devices' qdiscs or filters. It can be cancelled.
    pub async fn disturbed(&mut self) -> BTreeSet<InterfaceIndex> {
        match &mut self.changes {
            Some(changes) => changes.next().await,
            None => std::future::pending().await,
        }
    }

    /// Puts back the hooks that have gone, and counts them. A device where that fails is left to [`Self::reconcile`].
    pub fn restore_hooks(&mut self) -> u64 {
        self.restore_hooks_of(self.attached.keys().copied().collect())
    }

    pub fn restore_hooks_of(&mut self, devices: BTreeSet<InterfaceIndex>) -> u64 {
        devices.into_iter().filter_map(|index| self.restore(index)).sum()
    }

    fn restore(&mut self, index: InterfaceIndex) -> Option<u64> {
        let before = self.attached.remove(&index)?;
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
        let attached = Attached { device: device.clone(), share, xdp };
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
        let (card, is_attached) = (&Card::of(index), self.hooks.has_xdp(index));
        let Self { mode, node_has_pods, .. } = *self;
        let situation = Situation { mode, device, card, is_attached, is_first_look, node_has_pods };
        let mut choice = situation.choose();
        let program = match choice {
            Choice::Detach(_) => None,
            Choice::Idle(_) => Some(XdpProgram::Idle),
            _ if card.has_multi_buffer => Some(XdpProgram::MultiBuffer),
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
