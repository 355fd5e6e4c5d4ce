//! Which objects, and which parts of them, the agent acts on.

use tidegate_core::model::Event;

use super::Options;
use tidegate_kube::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Duty {
    /// Enforce no policy
    Services,
    /// Leave all Service addresses but ClusterIPs to kube-proxy
    Policy,
}

impl Options {
    pub(super) fn followed_kinds(&self) -> &'static [Kind] {
        match self.only {
            Some(Duty::Services) => &[Kind::Node, Kind::EndpointSlice, Kind::Service],
            _ => &Kind::FOLLOWED,
        }
    }

    /// Returns the problems. Where kube-proxy stays, its own settings hold.
    pub(crate) fn set_conntrack_limits(&self) -> Vec<String> {
        if self.only == Some(Duty::Policy) { Vec::new() } else { self.proxy.conntrack.apply() }
    }

    /// Takes out of an event what the flags leave to others.
    pub(super) fn narrow(&self, event: &mut Event) {
        match (event, self.only) {
            // ClusterIPs stay: egress policy is decided ahead of netfilter, and must see the backend.
            (Event::Service(_, Some(service)), Some(Duty::Policy)) => {
                service.external_ips.clear();
                service.load_balancer_ips.clear();
                service.ports.iter_mut().for_each(|port| port.node_port = None);
                service.health_check_node_port = None;
            }
            (Event::Service(_, Some(service)), _) if !self.external_ips => service.external_ips.clear(),
            (Event::Pod(_, pod), Some(Duty::Services)) => *pod = None,
            (Event::NetworkPolicy(_, policy), Some(Duty::Services)) => *policy = None,
            (Event::ClusterPolicy(_, _, policy), Some(Duty::Services)) => *policy = None,
            _ => {}
        }
    }
}
