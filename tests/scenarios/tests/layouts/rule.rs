//! What kube-proxy answers. The real one is held to this, and where it does not run, this stands in.

use std::net::IpAddr;

use tidegate_lab::address::{Node, in_family};

use crate::case::{Case, Frontend};
use crate::layout::Layout;

/// A case that its backend must answer.
#[derive(Clone, Copy)]
pub struct Required {
    pub case: Case,
    /// The address that the backend must see, if that is known.
    pub source: Option<IpAddr>,
}

pub fn required(layout: &Layout, case: &Case) -> Option<Required> {
    let is_excepted = layout.unanswered.iter().any(|pattern| case.matches(pattern));
    let source = keeps_source(case).then(|| in_family(case.family, case.client.address));
    (is_answered(layout, case) && !is_excepted).then_some(Required { case: *case, source })
}

fn is_answered(layout: &Layout, case: &Case) -> bool {
    let Case { client, frontend, service, .. } = *case;
    // The outside reaches all other frontends by way of node a.
    let entry = match frontend {
        Frontend::NodePort(node) | Frontend::SecondNodePort(node) => node,
        _ => client.node().unwrap_or(Node::A),
    };
    let is_at_entry = service.backend.node() == Some(entry);
    let knows_pods = !layout.no_cluster_cidr;
    match (frontend, service.is_local) {
        (Frontend::Direct, _) => client.node().is_some() || !service.backend.is_pod(),
        // Without masquerade, another node's backend answers past this one.
        (Frontend::ClusterIp, false) => client.node().is_some() || knows_pods || is_at_entry,
        (Frontend::ClusterIp, true) => is_at_entry,
        (_, false) => true,
        (_, true) => is_at_entry || (client.node() == Some(entry) && (client.is_node() || knows_pods)),
    }
}

/// Whether a pod sees the client's own address on every layout, so that a policy can name the client.
pub fn keeps_source(case: &Case) -> bool {
    let Case { client, frontend, service, .. } = *case;
    let is_inner = matches!(frontend, Frontend::Direct | Frontend::ClusterIp);
    let is_kept =
        if client.is_pod() { is_inner } else { client.node().is_none() && service.is_local && !is_inner };
    is_kept && service.backend.is_pod() && client != service.backend
}
