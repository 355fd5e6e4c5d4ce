//! Decides which pods' new connections may skip the node's stack.

use std::fs;

use anyhow::{Context, Result};
use tidegate_datapath::attach::Attacher;
use tidegate_datapath::host::{Role, Topology, firewall};

use crate::config::{HOST_ROUTING_NOTE, Options};

pub(super) struct HostRouting {
    is_wanted: bool,
    /// Why the stack must see every connection all the same.
    obstacle: Option<String>,
}

impl HostRouting {
    pub fn adopt(options: &Options) -> Result<Self> {
        let mut routing = Self { is_wanted: options.wants_host_routing(), obstacle: None };
        if routing.is_wanted {
            fs::create_dir_all(options.folders.pin_dir.join(HOST_ROUTING_NOTE))
                .context("cannot leave a note among the pins")?;
        }
        routing.review_firewall();
        Ok(routing)
    }

    pub fn review_firewall(&mut self) {
        if self.is_wanted {
            self.obstacle = match firewall::policy_agent() {
                Ok(agent) => agent.map(|agent| format!("{agent} filters pods' traffic there")),
                Err(error) => Some(format!("its rules cannot be read: {error}")),
            };
        }
    }

    pub fn problem(&self, topology: &Topology) -> Option<String> {
        let unhooked = topology.unhooked.first().filter(|_| self.is_wanted);
        let why = self
            .obstacle
            .clone()
            .or(unhooked.map(|it| format!("replies may arrive on {it}, which --uplink does not name")))?;
        Some(format!("--host-routing leaves every connection to netfilter, since {why}"))
    }

    /// Every hook on a connection's way must know of it from its first packet, so none may run an earlier agent's program.
    pub fn open_pods(&self, topology: &mut Topology, attacher: &Attacher) {
        let mut others = topology.devices.iter().filter(|(_, device)| device.role != Role::Pod);
        let is_on = self.is_wanted
            && self.problem(topology).is_none()
            && others.all(|(&it, _)| attacher.has_all_hooks(it));
        topology
            .routing_tables
            .open_pods(|veth| is_on && attacher.has_all_hooks(veth) && !attacher.has_company(veth));
    }
}
