//! The hosts and Services. Every layout gives them the same addresses, so that one API server serves all.

use std::net::Ipv4Addr;

use tidegate_lab::address::{LOAD_BALANCERS, Node, Range, SERVICES};

pub const NODES: Range = Range(Ipv4Addr::new(10, 0, 0, 0), 24);
pub const PODS: Range = Range(Ipv4Addr::new(10, 1, 0, 0), 16);
/// Where load balancer and external addresses lie: routed to the nodes, or in their subnet.
pub const BALANCER_RANGES: [Range; 2] = [LOAD_BALANCERS, NODES];
pub const SERVICE_PORT: u16 = 80;
pub const BACKEND_PORT: u16 = 8080;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pod(Node),
    Node(Node),
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: &'static str,
    pub kind: Kind,
    pub address: Ipv4Addr,
}

pub const CLIENT: Host = pod("client", Node::A, 10);
pub const STRANGER: Host = pod("stranger", Node::A, 11);
pub const NEAR: Host = pod("near", Node::A, 12);
pub const FAR: Host = pod("far", Node::B, 13);
pub const NODE_A: Host = Host { name: "node-a", kind: Kind::Node(Node::A), address: NODES.host(11) };
pub const NODE_B: Host = Host { name: "node-b", kind: Kind::Node(Node::B), address: NODES.host(12) };
/// In the nodes' subnet.
pub const NEIGHBOUR: Host = Host { name: "neighbour", kind: Kind::Outside, address: NODES.host(100) };
/// Behind the router.
pub const DISTANT: Host = outside("distant", Ipv4Addr::new(198, 51, 100, 100));
/// On a second network.
pub const SIDE: Host = outside("side", Ipv4Addr::new(172, 16, 0, 100));
const CLIENT_2: Host = pod("client-2", Node::A, 20);
const NEAR_2: Host = pod("near-2", Node::A, 22);
const FAR_2: Host = pod("far-2", Node::B, 23);

/// Every layout has these.
pub const USUAL: [Host; 8] = [CLIENT, STRANGER, NEAR, FAR, NODE_A, NODE_B, NEIGHBOUR, DISTANT];
/// For layouts that connect pods in two ways.
pub const SECOND_PODS: [Host; 3] = [CLIENT_2, NEAR_2, FAR_2];
/// The nodes mirror each other, so one node's clients are enough.
pub const CLIENTS: [Host; 6] = [CLIENT, CLIENT_2, NODE_A, NEIGHBOUR, DISTANT, SIDE];
const BACKENDS: [Host; 9] = [NEAR, FAR, NEAR_2, FAR_2, NODE_A, NODE_B, NEIGHBOUR, DISTANT, SIDE];

const fn pod(name: &'static str, node: Node, number: u8) -> Host {
    Host { name, kind: Kind::Pod(node), address: pods_of(node).host(number) }
}

const fn outside(name: &'static str, address: Ipv4Addr) -> Host {
    Host { name, kind: Kind::Outside, address }
}

pub const fn pods_of(node: Node) -> Range {
    Range(Ipv4Addr::new(10, 1, 1 + node as u8, 0), 24)
}

impl Host {
    pub fn all() -> impl Iterator<Item = Self> {
        USUAL.into_iter().chain(SECOND_PODS).chain([SIDE])
    }

    pub fn node(self) -> Option<Node> {
        match self.kind {
            Kind::Pod(node) | Kind::Node(node) => Some(node),
            Kind::Outside => None,
        }
    }

    pub fn is_pod(self) -> bool {
        matches!(self.kind, Kind::Pod(_))
    }

    pub fn is_node(self) -> bool {
        matches!(self.kind, Kind::Node(_))
    }
}

/// It has one backend, so the right answer is always the same.
#[derive(Clone, Copy, Debug)]
pub struct Service {
    pub backend: Host,
    /// Whether both traffic policies are `Local`.
    pub is_local: bool,
    number: u8,
}

impl Service {
    /// Those whose backend is one of `hosts`.
    pub fn of(hosts: &[Host]) -> impl Iterator<Item = Self> {
        let kinds = BACKENDS.into_iter().flat_map(|backend| [(backend, false), (backend, true)]);
        let all = kinds.zip(0..).map(|((backend, is_local), number)| Self { backend, is_local, number });
        all.filter(|service| hosts.contains(&service.backend))
    }

    pub fn traffic_policy(self) -> &'static str {
        if self.is_local { "Local" } else { "Cluster" }
    }

    pub fn cluster_ip(self) -> Ipv4Addr {
        SERVICES.host(100 + self.number)
    }

    pub fn balancer_ip(self, range: Range) -> Ipv4Addr {
        range.host(192 + self.number)
    }

    pub fn external_ip(self, range: Range) -> Ipv4Addr {
        range.host(224 + self.number)
    }

    pub fn node_port(self) -> u16 {
        30_000 + u16::from(self.number)
    }

    pub fn health_port(self) -> u16 {
        self.node_port() + 100
    }
}
