//! Where the flags, or what this node knows, override an object.

use anyhow::{Context, Result};
use tidegate_core::model::Event;

use super::node_ports::NodePortFilter;
use super::sandboxes::Sandboxes;
use crate::config::{Duty, Options};

pub struct Amender<'a> {
    options: &'a Options,
    pub sandboxes: Sandboxes,
    pub node_ports: NodePortFilter,
}

impl<'a> Amender<'a> {
    pub fn adopt(options: &'a Options) -> Result<Self> {
        let sandboxes =
            Sandboxes::adopt(&options.folders.pin_dir).context("cannot list the notes about sandboxes")?;
        Ok(Self { options, sandboxes, node_ports: NodePortFilter::new(&options.proxy) })
    }

    pub fn amend(&mut self, event: &mut Event) {
        narrow(self.options, event);
        match event {
            Event::Pod(name, Some(pod)) => self.sandboxes.amend(name, pod),
            Event::NodeAddress(address, is_present) => {
                *is_present = self.node_ports.set_present(*address, *is_present)
            }
            _ => {}
        }
    }
}

/// Gives a Service the flags' balancing, and takes out of an event what the flags leave to others.
pub fn narrow(options: &Options, event: &mut Event) {
    if let Event::Service(_, Some(service)) = event {
        service.set_balancing(service.balancing().or(options.balancing()));
    }
    match (event, options.only) {
        // ClusterIPs stay: egress policy is decided ahead of netfilter, and must see the backend.
        (Event::Service(_, Some(service)), Some(Duty::Policy)) => {
            service.external_ips.clear();
            service.load_balancer_ips.clear();
            service.ports.iter_mut().for_each(|port| port.node_port = None);
            service.health_check_node_port = None;
        }
        (Event::Service(_, Some(service)), _) if !options.external_ips => service.external_ips.clear(),
        (Event::Pod(_, pod), Some(Duty::Services)) => *pod = None,
        (Event::NetworkPolicy(_, policy), Some(Duty::Services)) => *policy = None,
        (Event::ClusterPolicy(_, _, policy), Some(Duty::Services)) => *policy = None,
        _ => {}
    }
}
