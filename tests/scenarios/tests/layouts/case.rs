//! Every kind of connection that a layout has.

use std::net::{Ipv4Addr, SocketAddr};

use tidegate_lab::Family;
use tidegate_lab::address::{Node, in_family};

use crate::layout::Layout;
use crate::plan::{BACKEND_PORT, CLIENTS, Host, NODE_A, NODE_B, SERVICE_PORT, STRANGER, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frontend {
    /// The backend's own address, with no Service.
    Direct,
    ClusterIp,
    NodePort(Node),
    /// On the node's second address.
    SecondNodePort(Node),
    Localhost,
    Balancer,
    External,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    Tcp,
    Udp,
    /// Many full-sized TCP segments, both ways.
    Bulk,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub client: Host,
    pub frontend: Frontend,
    pub service: Service,
    pub exchange: Exchange,
    pub family: Family,
    pub target: SocketAddr,
}

impl Case {
    pub fn all(layout: &Layout) -> Vec<Self> {
        let (hosts, mut cases) = (layout.hosts(), Vec::new());
        for service in Service::of(&hosts) {
            let is_client =
                |host: &&Host| CLIENTS.contains(host) || [STRANGER, service.backend].contains(host);
            for &client in hosts.iter().filter(is_client) {
                for (frontend, address, port) in frontends(layout, service) {
                    for &family in layout.families() {
                        let target = (in_family(family, address), port).into();
                        let case = |exchange| Self { client, frontend, service, exchange, family, target };
                        cases.extend([Exchange::Tcp, Exchange::Udp, Exchange::Bulk].map(case));
                    }
                }
            }
        }
        cases.retain(Self::is_worth_trying);
        cases
    }

    /// The client, the frontend, the traffic policy, the backend and the exchange.
    pub fn words(&self) -> [String; 5] {
        let letter = |node| ["a", "b"][node as usize];
        let frontend = match self.frontend {
            Frontend::NodePort(node) => format!("nodeport-{}", letter(node)),
            Frontend::SecondNodePort(node) => format!("nodeport-{}2", letter(node)),
            other => format!("{other:?}").to_lowercase(),
        };
        [
            format!("{}>", self.client.name),
            frontend,
            self.service.traffic_policy().into(),
            format!(">{}", self.service.backend.name),
            format!("{:?}{}", self.exchange, self.family as u8).to_lowercase(),
        ]
    }

    /// Each word of the pattern must be one of the case's. `|` separates alternatives, and `*` ends a prefix.
    pub fn matches(&self, pattern: &str) -> bool {
        let words = self.words();
        let is_there = |wanted: &str| match wanted.strip_suffix('*') {
            Some(prefix) => words.iter().any(|word| word.starts_with(prefix)),
            None => words.iter().any(|word| word == wanted),
        };
        pattern.split_whitespace().all(|choices| choices.split('|').any(is_there))
    }

    fn is_worth_trying(&self) -> bool {
        let Self { client, frontend, service, .. } = *self;
        let exists = match frontend {
            Frontend::Direct => {
                let touches_a_node = client.node().or(service.backend.node()).is_some();
                touches_a_node && !service.is_local && client != service.backend
            }
            Frontend::Localhost => client.is_node() && self.family == Family::V4,
            _ => true,
        };
        // The stranger is there for the policy.
        let is_inner = matches!(frontend, Frontend::Direct | Frontend::ClusterIp);
        let adds_nothing = client == STRANGER && !(is_inner && service.backend.is_pod());
        // Large packets depend on the path, and the other frontends take the same paths as these.
        let usual_frontend =
            if client.node().is_some() { Frontend::ClusterIp } else { Frontend::NodePort(Node::A) };
        let carries_bulk = frontend == usual_frontend && !service.is_local && client != STRANGER;
        exists && !adds_nothing && (self.exchange != Exchange::Bulk || carries_bulk)
    }
}

fn frontends(layout: &Layout, service: Service) -> Vec<(Frontend, Ipv4Addr, u16)> {
    let mut frontends = vec![
        (Frontend::Direct, service.backend.address, BACKEND_PORT),
        (Frontend::ClusterIp, service.cluster_ip(), SERVICE_PORT),
        (Frontend::NodePort(Node::A), NODE_A.address, service.node_port()),
        (Frontend::NodePort(Node::B), NODE_B.address, service.node_port()),
        (Frontend::Localhost, Ipv4Addr::LOCALHOST, service.node_port()),
        (Frontend::Balancer, service.balancer_ip(layout.balancers()), SERVICE_PORT),
        (Frontend::External, service.external_ip(layout.balancers()), SERVICE_PORT),
    ];
    let second = Node::ALL.into_iter().zip(layout.second_addresses.into_iter().flatten());
    frontends
        .extend(second.map(|(node, address)| (Frontend::SecondNodePort(node), address, service.node_port())));
    frontends
}
