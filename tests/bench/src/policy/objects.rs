//! The cluster under test for policy: namespaces of four workloads, of ten replicas each.

use std::net::Ipv4Addr;

use serde_json::{Value, json};
use tidegate_lab::objects::{self, Edit};
use tidegate_packets::CLIENT;

use crate::objects::nth_address;

/// The most that Kubernetes supports.
pub const MOST_PODS: u32 = 150_000;
pub const LOCAL_PODS: u32 = 110;
pub const REPLICAS: u32 = 10;
pub const PORT: u16 = 8080;
pub const PODS_IN_A_NAMESPACE: u32 = APPS.len() as u32 * REPLICAS;
const APPS: [&str; 4] = ["web", "api", "worker", "db"];
const TEAMS: u32 = 20;
const FIRST_REMOTE_POD: Ipv4Addr = Ipv4Addr::new(10, 8, 0, 2);
/// A prime, to scatter a workload's replicas over the nodes.
const STRIDE: u64 = 7919;

#[derive(Clone, Copy)]
pub struct Workload {
    pub namespace: u32,
    pub app: u32,
}

/// Each local pod is in a namespace of its own, so that as many policies as possible are in force.
#[derive(Clone, Copy)]
pub struct Objects {
    pub namespaces: u32,
    pub node: &'static str,
}

pub fn local_address(number: u32) -> Ipv4Addr {
    nth_address(CLIENT.0, number)
}

impl Objects {
    pub fn pod_count(self) -> u32 {
        self.namespaces * PODS_IN_A_NAMESPACE
    }

    pub fn namespaces(self) -> impl Iterator<Item = Value> {
        (0..self.namespaces).map(|number| {
            let labels = json!({"team": format!("t{}", number % TEAMS)});
            objects::namespace(&ns(number)).with("metadata.labels", labels)
        })
    }

    pub fn pods(self) -> impl Iterator<Item = Value> {
        let workloads =
            (0..self.namespaces).flat_map(|namespace| (0..4).map(move |app| Workload { namespace, app }));
        workloads.flat_map(move |workload| (0..REPLICAS).map(move |replica| self.pod(workload, replica)))
    }

    /// A replica past the workload's last lies on a new node.
    pub fn address(self, Workload { namespace, app }: Workload, replica: u32) -> Ipv4Addr {
        let number = namespace * PODS_IN_A_NAMESPACE + app * REPLICAS + replica;
        let place = match replica {
            0 if is_local(Workload { namespace, app }) => return local_address(namespace),
            0..REPLICAS => (u64::from(number) * STRIDE % u64::from(self.pod_count())) as u32,
            _ => self.pod_count() + LOCAL_PODS + number,
        };
        nth_address(FIRST_REMOTE_POD, place / LOCAL_PODS * 256 + place % LOCAL_PODS)
    }

    pub fn pod(self, workload: Workload, replica: u32) -> Value {
        let (app, address) = (APPS[workload.app as usize], self.address(workload, replica));
        let is_local = replica == 0 && is_local(workload);
        let node: String =
            if is_local { self.node.into() } else { format!("worker-{}", address.to_bits() >> 8) };
        let mut labels = json!({"app": app, "pod-template-hash": "5d8f7c9b64"});
        if is_local {
            (0..7).for_each(|bit| {
                labels[format!("bit{bit}")] = json!((workload.namespace >> bit & 1).to_string())
            });
        }
        let name = format!("{app}-5d8f7c9b64-{}-{replica}", workload.namespace);
        let ports = json!([{"name": "http", "containerPort": PORT}]);
        objects::pod(&format!("{}/{name}", ns(workload.namespace)), [address])
            .with("metadata.labels", labels)
            .on_node(&node)
            .with("spec.containers", [json!({"name": app, "image": app, "ports": ports})])
    }

    /// Ten in each namespace. Every pod of the cluster is a peer of some rule in force.
    pub fn policies(self) -> impl Iterator<Item = Value> {
        (0..self.namespaces).flat_map(move |number| {
            let on = |port: u16| json!([{"port": port}]);
            let named = |number| json!({"matchLabels": {"kubernetes.io/metadata.name": ns(number)}});
            let dns = json!({"namespaceSelector": named(self.namespaces - 1), "podSelector": app(0)});
            let monitor = json!({"namespaceSelector": named(self.namespaces - 2), "podSelector": app(0)});
            let team =
                json!({"namespaceSelector": {"matchLabels": {"team": format!("t{}", number % TEAMS)}}});
            let partner =
                json!({"namespaceSelector": named((number + 7) % self.namespaces), "podSelector": app(1)});
            let outside =
                json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8", "192.168.0.0/16"]}});
            let dns_ports = json!([{"port": 53, "protocol": "UDP"}, {"port": 53}]);
            let egress =
                |to, ports| json!({"policyTypes": ["Egress"], "egress": [{"to": [to], "ports": ports}]});
            let shared = [
                ("deny", json!({"policyTypes": ["Ingress", "Egress"]})),
                ("dns", egress(dns, dns_ports)),
                ("monitor", json!({"ingress": [{"from": [monitor], "ports": on(9090)}]})),
                ("team", json!({"ingress": [{"from": [team], "ports": [{"port": 7000, "endPort": 7010}]}]})),
                ("partner", egress(partner, json!([{"port": "http"}]))),
                ("outside", egress(outside, on(443))),
            ];
            let shared = shared.map(|(name, spec)| policy(number, name, json!({}), spec));
            shared.into_iter().chain((0..4).map(move |app| own_policy(Workload { namespace: number, app })))
        })
    }

    /// The bad case, with all the local pods moved into the first namespace. Of each pair of policies a pod is
    /// under one, by a bit of its number: so it is under 100, and no two pods are under the same.
    pub fn tangle(self) -> impl Iterator<Item = Value> {
        let pods = self.pods().map(move |mut pod| {
            if pod["spec"]["nodeName"] == self.node {
                pod["metadata"]["namespace"] = json!(ns(0));
            }
            pod
        });
        self.namespaces().chain(pods).chain((0..200).map(|number| tangled_policy(number, 0)))
    }
}

/// In each direction: one app of three teams, on a range of up to 200 ports among 2,000.
pub fn tangled_policy(number: u32, version: u64) -> Value {
    let mut rng = fastrand::Rng::with_seed(version << 32 | u64::from(number));
    let mut rule = |peers: &str| {
        let teams = [(); 3].map(|()| format!("t{}", rng.u32(..TEAMS)));
        let teams = json!({"matchExpressions": [{"key": "team", "operator": "In", "values": teams}]});
        let (peer, first) =
            (json!({"namespaceSelector": teams, "podSelector": app(rng.u32(..4))}), rng.u16(8000..9800));
        json!([{peers: [peer], "ports": [{"port": first, "endPort": first + rng.u16(1..200)}]}])
    };
    let pods = json!({"matchLabels": {format!("bit{}", number / 2 % 7): (number % 2).to_string()}});
    policy(0, &format!("tangle-{number}"), pods, json!({"ingress": rule("from"), "egress": rule("to")}))
}

/// Lets a workload talk with the next of its namespace, both ways.
pub fn own_policy(workload: Workload) -> Value {
    let (peers, ports) = (json!([{"podSelector": app(workload.app + 1)}]), json!([{"port": PORT}]));
    let spec =
        json!({"ingress": [{"from": peers, "ports": ports}], "egress": [{"to": peers, "ports": ports}]});
    policy(workload.namespace, APPS[workload.app as usize], app(workload.app), spec)
}

fn policy(namespace: u32, name: &str, pods: Value, spec: Value) -> Value {
    objects::policy(&format!("{}/{name}", ns(namespace)), spec.with("podSelector", pods))
}

/// Whether its first replica is on this node.
fn is_local(workload: Workload) -> bool {
    workload.namespace < LOCAL_PODS && workload.app == workload.namespace % 4
}

fn app(number: u32) -> Value {
    objects::app(APPS[number as usize % APPS.len()])
}

fn ns(number: u32) -> String {
    format!("ns-{number}")
}
