//! A shop of ten services on two nodes, with DNS, a nightly job, customers outside and a payment provider.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, OUTSIDE, SERVICES};
use tidegate_lab::objects::{self, Edit, Port};
use tidegate_lab::{Family, Host, Pod, TIMEOUT, Transport};
use tidegate_scenarios::Lab;

/// Each with the services that it calls.
const CALLS: [(&str, &[&str]); 10] = [
    ("frontend", &["ads", "cart", "catalog", "checkout", "currency", "shipping"]),
    ("checkout", &["cart", "catalog", "currency", "email", "payment", "shipping"]),
    ("cart", &["redis"]),
    ("ads", &[]),
    ("catalog", &[]),
    ("currency", &[]),
    ("email", &[]),
    ("payment", &[]),
    ("redis", &[]),
    ("shipping", &[]),
];
const NODE_PORT: u16 = 30800;
const PROVIDER: (Ipv4Addr, u16) = (OUTSIDE, 81);

pub struct Shop {
    pods: BTreeMap<&'static str, Pod>,
    cluster_ips: BTreeMap<&'static str, Ipv4Addr>,
}

pub struct Call {
    client: Host,
    transport: Transport,
    server: SocketAddr,
}

impl Call {
    pub fn make(&self) -> Result<()> {
        let answer = self.client.ask(self.transport, self.server, TIMEOUT)?.answer();
        answer.map(drop).with_context(|| format!("{} -> {}", self.client.name, self.server))
    }
}

fn owned(pod: Value, kind: &str, owner: &str) -> Value {
    let reference =
        json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": owner, "controller": true});
    pod.with("metadata.ownerReferences", [reference])
}

impl Shop {
    /// Services take turns between the nodes. They listen on port 8080, behind port 80.
    pub fn open(lab: &mut Lab) -> Result<Self> {
        let mut shop = Self { pods: BTreeMap::new(), cluster_ips: BTreeMap::new() };
        let mut all = vec![objects::namespace("shop")];
        for (number, name) in (100..).zip(CALLS.map(|(name, _)| name).into_iter().chain(["dns"])) {
            let node = Node::ALL[usize::from(number % 2)];
            let (address, cluster_ip) = (node.pods().host(number), SERVICES.host(number));
            let (service, label, port) = match name {
                "dns" => ("kube-system/dns".into(), ("k8s-app", "kube-dns"), Port::udp(53)),
                "frontend" => {
                    ("shop/frontend".into(), ("app", name), Port::tcp(80).to(8080).node_port(NODE_PORT))
                }
                _ => (format!("shop/{name}"), ("app", name), Port::tcp(80).to(8080)),
            };
            let pod = objects::pod(&format!("{service}-6b7f9-x2x2x"), [address]).on_node(node.name());
            let pod = pod.label(label.0, label.1).label("pod-template-hash", "6b7f9").label("version", "v1");
            let (ports, endpoints) = ([port], [objects::endpoint(address, Some(node.name()))]);
            all.push(owned(pod, "ReplicaSet", &format!("{name}-6b7f9")));
            all.push(objects::service(&service, [cluster_ip], &ports));
            all.push(objects::slice(&service, Family::V4, &ports, endpoints));
            shop.pods.insert(name, lab.cluster.add_pod(name, node, address)?);
            shop.cluster_ips.insert(name, cluster_ip);
        }
        lab.api()?.apply(&all)?;
        // Each kind arrives in order, so the lab's own change comes after these.
        lab.play("{}")?;
        Ok(shop)
    }

    pub fn call(&self, client: &Host, service: &str) -> Call {
        let (transport, port) = if service == "dns" { (Transport::Udp, 53) } else { (Transport::Tcp, 80) };
        Call { client: client.as_client(), transport, server: (self.cluster_ips[service], port).into() }
    }

    pub fn pod(&self, name: &str) -> &Host {
        &self.pods[name]
    }

    /// Customers come in at both nodes, so some are masqueraded.
    pub fn traffic(&self, lab: &Lab) -> Vec<Call> {
        let tcp = |client: &Host, server: (Ipv4Addr, u16)| Call {
            client: client.as_client(),
            transport: Transport::Tcp,
            server: server.into(),
        };
        let mut calls =
            Vec::from(Node::ALL.map(|node| tcp(&lab.cluster.outside, (node.address(), NODE_PORT))));
        calls.push(tcp(self.pod("payment"), PROVIDER));
        for (client, services) in CALLS.into_iter().filter(|(_, services)| !services.is_empty()) {
            calls.extend(services.iter().chain(&["dns"]).map(|service| self.call(self.pod(client), service)));
        }
        calls
    }

    /// One run of the CronJob `report`, which reads the catalog from the other node. Its pod is gone afterwards.
    pub fn run_report(&self, lab: &mut Lab, run: u8) -> Result<()> {
        let (address, job) = (Node::B.pods().host(150 + run), format!("report-2999000{run}"));
        let pod = objects::pod(&format!("shop/{job}-k8k8k"), [address]).on_node(Node::B.name());
        let object = [owned(pod.label("app", "report").label("job-name", &job), "Job", &job)];
        let pod = lab.cluster.add_pod("report", Node::B, address)?;
        lab.api()?.apply(&object)?;
        lab.play("{}")?;
        self.call(&pod, "catalog").make()?;
        lab.api()?.delete(&object)
    }
}
