//! The real pods on every side, and the objects by which traffic reaches them.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::{Value, json};
use tidegate_lab::Family;
use tidegate_lab::address::{Node, SERVICES};
use tidegate_lab::objects::{self, Edit, Port, endpoint, service};

use crate::objects::{CLUSTER_IPS, ENDPOINTS, nth_address};

/// The policy allows these two, and no other.
pub const TRAFFIC_PORT: u16 = 5201;
pub const GREETING_PORT: u16 = 5202;
/// For UDP and TCP. The endpoints are [`REMOTE_BACKEND`] and the addresses after it, by the default route.
pub const NODE_PORT: u16 = 30080;
pub const REMOTE_BACKEND: Ipv4Addr = Ipv4Addr::new(10, 7, 0, 1);
/// For UDP, with its endpoints behind the [overlay](super::overlay).
pub const OVERLAY_NODE_PORT: u16 = 30081;
pub const OVERLAY_BACKEND_PORT: u16 = 81;
pub const OVERLAY_BACKEND: Ipv4Addr = super::overlay::BEYOND.host(10);
/// Services in front of each backend. In iptables mode the cost depends on a Service's place, which is random.
const FRONTS: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Client,
    Near,
    /// It takes turns with [`Self::Near`] behind the Service whose endpoint changes.
    Spare,
    Far,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Client, Self::Near, Self::Spare, Self::Far];

    pub fn client_on(node: Node) -> Self {
        if node == Node::A { Self::Client } else { Self::Far }
    }

    pub fn name(self) -> &'static str {
        ["client", "near", "spare", "far"][self as usize]
    }

    pub fn node(self) -> Node {
        if self == Self::Far { Node::B } else { Node::A }
    }

    pub fn address(self) -> Ipv4Addr {
        self.node().pods().host(10 + self as u8)
    }

    /// Only [`Self::Near`] and [`Self::Far`] have Services.
    pub fn cluster_ips(self) -> impl Iterator<Item = Ipv4Addr> {
        (0..FRONTS).map(move |number| SERVICES.host(100 + self as u8 * FRONTS + number))
    }
}

const SWITCH: Ipv4Addr = SERVICES.host(20);

pub fn switch_address() -> SocketAddr {
    (SWITCH, GREETING_PORT).into()
}

pub fn switch_slice(backend: Role) -> Value {
    slice(
        "switch",
        &[Port::tcp(GREETING_PORT).named("greeting")],
        [(backend.address(), backend.node().name())],
    )
}

/// For `create`, which keeps a Node's status.
pub fn surroundings() -> Vec<Value> {
    let node = |node: Node| objects::node(node.name(), [node.address()], &[]);
    // The lab's own range is too small.
    let range = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "ServiceCIDR",
        "metadata": {"name": "bench"},
        "spec": {"cidrs": [CLUSTER_IPS]},
    });
    vec![node(Node::A), node(Node::B), range]
}

pub fn objects() -> Vec<Value> {
    let mut objects = Vec::from(Role::ALL.map(pod));
    objects.push(policy());
    for role in [Role::Near, Role::Far] {
        for (number, address) in role.cluster_ips().enumerate() {
            let (name, ports) =
                (format!("{}-{number}", role.name()), [Port::tcp(TRAFFIC_PORT).named("traffic")]);
            objects.push(service(&name, [address], &ports));
            objects.push(slice(&name, &ports, [(role.address(), role.node().name())]));
        }
    }
    objects.push(service("switch", [SWITCH], &[Port::tcp(GREETING_PORT).named("greeting")]));
    objects.push(switch_slice(Role::Near));
    objects.extend(entrance(ENDPOINTS));
    let ports = [Port::udp(OVERLAY_BACKEND_PORT).node_port(OVERLAY_NODE_PORT).named("overlay")];
    let backends = (0..ENDPOINTS).map(|number| (nth_address(OVERLAY_BACKEND, number), "worker-0"));
    objects.extend([service("overlay", [SERVICES.host(22)], &ports), slice("overlay", &ports, backends)]);
    objects
}

/// The Service at [`NODE_PORT`], and its slice.
pub fn entrance(endpoints: u32) -> [Value; 2] {
    let ports = Port::udp(80).node_port(NODE_PORT).in_each(["UDP", "TCP"]);
    let entrance = service("entrance", [SERVICES.host(21)], &ports);
    let backends = (0..endpoints).map(|number| (nth_address(REMOTE_BACKEND, number), "worker-0"));
    [entrance, slice("entrance", &ports, backends)]
}

fn slice(name: &str, ports: &[Port], backends: impl IntoIterator<Item = (Ipv4Addr, &'static str)>) -> Value {
    let endpoints = backends.into_iter().map(|(address, node)| endpoint(address, Some(node)));
    objects::slice(name, Family::V4, ports, endpoints).with("metadata.name", name)
}

fn pod(role: Role) -> Value {
    objects::pod(role.name(), [role.address()]).label("app", "probe").on_node(role.node().name())
}

/// It isolates every pod in both directions.
fn policy() -> Value {
    let pods = json!({"matchLabels": {"app": "probe"}});
    let (peers, ports) =
        (json!([{"podSelector": pods}]), json!([{"port": TRAFFIC_PORT}, {"port": GREETING_PORT}]));
    let spec = json!({
        "podSelector": pods,
        "ingress": [{"from": peers, "ports": ports}],
        "egress": [{"to": peers, "ports": ports}],
    });
    objects::policy("probes", spec)
}
