//! Gives every device the hooks that its role calls for, and takes ours off all others.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use tidegate_common::InterfaceIndex;

use super::XdpMode;
use crate::bpf::{self, Hook, Hooks, Program, Programs};
use crate::host::{Device, Role, Sides, accept_local_sources};

pub struct Attached {
    pub role: Role,
    sides: Sides,
    is_primary: bool,
    carries_vlans: bool,
    /// For an uplink, why it has no XDP program.
    pub without_xdp: Option<String>,
}

impl Attached {
    pub fn has_xdp(&self) -> bool {
        self.role == Role::Uplink && self.without_xdp.is_none()
    }
}

pub struct Attacher {
    programs: Programs,
    hooks: Hooks,
    mode: XdpMode,
    /// The devices that run this process's programs.
    attached: BTreeMap<InterfaceIndex, Attached>,
    has_run: bool,
}

impl Attacher {
    pub fn new(programs: Programs, hooks: Hooks, mode: XdpMode) -> Self {
        Self { programs, hooks, mode, attached: BTreeMap::new(), has_run: false }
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

    /// Returns what failed, which the next call tries again. It fails itself only if `--xdp native`
    /// cannot be had at the start, or the pins cannot be read.
    pub fn reconcile(&mut self, devices: &BTreeMap<InterfaceIndex, Device>) -> Result<Vec<String>> {
        let mut failures = Vec::new();
        bpf::catch_up_flows(self.hooks.pin_dir())?;
        self.attached.retain(|index, attached| {
            devices.get(index).is_some_and(|device| {
                (device.role, device.sides, device.is_primary, device.carries_vlans)
                    == (attached.role, attached.sides, attached.is_primary, attached.carries_vlans)
            })
        });
        for (&index, device) in devices {
            if self.attached.contains_key(&index) {
                continue;
            }
            match self.attach(index, device) {
                Ok(Attached { without_xdp: Some(reason), .. })
                    if self.mode == XdpMode::Native && device.is_primary && !self.has_run =>
                {
                    bail!(
                        "--xdp native cannot be had on {}: {reason}; use --xdp auto to fall back to tc",
                        device.name
                    );
                }
                Ok(attached) => drop(self.attached.insert(index, attached)),
                Err(error) => failures.push(format!("cannot hook {}: {error:#}", device.name)),
            }
        }
        for (index, hook) in self.hooks.list()? {
            let lacks_side = |device: &Device| {
                matches!(
                    (hook, device.sides),
                    (Hook::Ingress, Sides::Egress) | (Hook::Egress, Sides::Ingress)
                )
            };
            // A hook that has moved from a bridge to its ports goes only once they all have it.
            let is_unwanted =
                devices.get(&index).is_none_or(|device| lacks_side(device) && failures.is_empty())
                    || (hook == Hook::Xdp && self.get(index).is_some_and(|on| !on.has_xdp()));
            if is_unwanted && let Err(error) = self.hooks.detach(index, hook) {
                failures.push(format!("cannot unhook interface {}: {error:#}", index.id));
            }
        }
        if failures.is_empty() {
            bpf::finish_handover(self.hooks.pin_dir())?;
        }
        failures.extend(accept_local_sources(self.hooks.pin_dir()).err().map(|error| format!("{error:#}")));
        self.has_run = true;
        Ok(failures)
    }

    /// Puts back the hooks that have gone, and counts them. A device where that fails is left to [`Self::reconcile`].
    pub fn restore_hooks(&mut self) -> u64 {
        let mut restored = 0;
        self.attached.retain(|&index, attached| {
            let xdp = attached.has_xdp().then_some(&Program::UplinkXdp);
            tc_programs(attached.role, attached.sides).iter().chain(xdp).all(|&program| {
                let outcome = self.hooks.attach(&mut self.programs, program, index);
                outcome.map(|was_there| restored += u64::from(!was_there)).is_ok()
            })
        });
        restored
    }

    fn attach(&mut self, index: InterfaceIndex, device: &Device) -> Result<Attached> {
        for &program in tc_programs(device.role, device.sides) {
            self.hooks.attach(&mut self.programs, program, index)?;
        }
        let without_xdp =
            (device.role == Role::Uplink).then(|| self.attach_xdp(index, device).err()).flatten();
        match (&without_xdp, device.role) {
            (_, Role::Pod | Role::Loopback) => tracing::debug!("hooked {}", device.name),
            (_, Role::Tunnel) => tracing::info!("tunnel {} runs on tc", device.name),
            (None, _) => tracing::info!("uplink {} runs on native XDP", device.name),
            (Some(reason), _) => tracing::info!("uplink {} runs on tc: {reason}", device.name),
        }
        Ok(Attached {
            role: device.role,
            sides: device.sides,
            is_primary: device.is_primary,
            carries_vlans: device.carries_vlans,
            without_xdp,
        })
    }

    fn attach_xdp(&mut self, index: InterfaceIndex, device: &Device) -> Result<(), String> {
        if let Some(reason) = self.mode.objection(device) {
            return Err(reason.into());
        }
        self.hooks
            .attach(&mut self.programs, Program::UplinkXdp, index)
            .map(drop)
            .map_err(|error| format!("the driver refuses XDP, or another program holds the hook ({error:#})"))
    }
}

impl XdpMode {
    /// Why XDP is not even tried on an uplink.
    pub(crate) fn objection(self, device: &Device) -> Option<&'static str> {
        match self {
            Self::Off => Some("--xdp off"),
            _ if device.bridge.is_some() => Some("it is a port of a bridge"),
            _ if !device.is_primary => {
                Some("it has neither a default route nor the Node's address, and --uplink does not name it")
            }
            Self::Auto if device.is_veth => {
                Some("a veth forwards XDP frames only if its far end was prepared")
            }
            Self::Auto if device.carries_vlans => {
                Some("it carries VLANs, whose tags the device may hide from XDP")
            }
            Self::Auto if !device.is_physical => Some("it is not a physical device"),
            Self::Auto | Self::Native => None,
        }
    }
}

/// The hook that undoes a translation goes on before the one that makes it.
fn tc_programs(role: Role, sides: Sides) -> &'static [Program] {
    match (role, sides) {
        (Role::Pod, _) => &[Program::ToPod, Program::FromPod],
        (_, Sides::Both) => &[Program::UplinkEgress, Program::UplinkIngress],
        (_, Sides::Ingress) => &[Program::UplinkIngress],
        (_, Sides::Egress) => &[Program::UplinkEgress],
    }
}
