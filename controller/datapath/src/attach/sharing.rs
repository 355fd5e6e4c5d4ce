//! Below Linux 6.6, what stands between a device and its tc programs: a qdisc or a filter of another owner.

use anyhow::Result;
use tidegate_common::InterfaceIndex;

use crate::bpf::{Hook, Program};
use crate::host::tc::qdisc::Qdisc;
use crate::host::tc::{filter, place};
use crate::host::{Device, Role, Sides};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub what: String,
    pub remedy: &'static str,
}

/// The tc programs that a device can have, and what stands in the way of others.
pub struct Share {
    pub programs: &'static [Program],
    pub obstacles: Vec<Obstacle>,
}

impl Share {
    pub fn whole(device: &Device) -> Self {
        // The hook that undoes a translation goes on before the one that makes it.
        let programs: &[Program] = match (device.role, device.sides) {
            (Role::Pod, _) => &[Program::ToPod, Program::FromPod],
            (_, Sides::Both) => &[Program::UplinkEgress, Program::UplinkIngress],
            (_, Sides::Ingress) => &[Program::UplinkIngress],
            (_, Sides::Egress) => &[Program::UplinkEgress],
        };
        Self { programs, obstacles: Vec::new() }
    }

    /// `widen` is called if the device has an ingress qdisc that should become clsact.
    pub fn of_qdisc(
        index: InterfaceIndex,
        device: &Device,
        widen: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (mut share, name) = (Self::whole(device), &device.name);
        if device.sides != Sides::Ingress
            && Qdisc::of(index)? == Some(Qdisc::Ingress)
            && let Err(error) = widen()
        {
            let (programs, loss): (&[Program], _) = match device.role {
                // Its egress policy still holds.
                Role::Pod => (&[Program::FromPod], "gives its pod neither Services nor ingress policy"),
                // Requests that were translated with no way to undo it would fail even beside kube-proxy.
                _ => (&[], "serves no Services"),
            };
            let what = format!("{name} {loss}, since its ingress qdisc cannot become clsact ({error:#})");
            let remedy = "have its owner use clsact, or upgrade the node to Linux 6.6";
            return Ok(Self { programs, obstacles: vec![Obstacle { what, remedy }] });
        }
        for (hook, side) in [(Hook::Ingress, "ingress"), (Hook::Egress, "egress")] {
            if share.has(hook)
                && let Some(rival) = place::rival(&filter::list(index, hook.side())?)
            {
                share.obstacles.push(Obstacle {
                    what: format!("{rival} on {name}'s {side} runs first, and what it accepts or redirects gets no Service or policy"),
                    remedy: "give that filter a priority above 2",
                });
            }
        }
        Ok(share)
    }

    pub fn has(&self, hook: Hook) -> bool {
        self.programs.iter().any(|&program| Hook::of(program) == hook)
    }
}
