//! The Kubernetes objects of the plan.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};
use tidegate_lab::Family;
use tidegate_lab::address::{Range, in_family};
use tidegate_lab::objects::{self, Edit, Port};

use crate::plan::{BACKEND_PORT, Host, Kind, SERVICE_PORT, Service, pods_of};

pub struct Objects<'a> {
    pub hosts: &'a [Host],
    pub families: &'a [Family],
    /// A Service has a load balancer address and an external one in each.
    pub balancers: &'a [Range],
}

impl Objects<'_> {
    pub fn nodes(&self) -> Vec<Value> {
        let node = |host: &Host| {
            let Kind::Node(node) = host.kind else { return None };
            let ranges: Vec<_> = self.families.iter().map(|&family| pods_of(node).cidr(family)).collect();
            Some(objects::node(host.name, self.ips(host.address), &ranges))
        };
        self.hosts.iter().filter_map(node).collect()
    }

    /// With their namespace.
    pub fn pods(&self) -> Vec<Value> {
        let pod = |host: &Host| {
            let Kind::Pod(node) = host.kind else { return None };
            Some(
                objects::pod(host.name, self.ips(host.address)).label("name", host.name).on_node(node.name()),
            )
        };
        self.hosts.iter().filter_map(pod).chain([objects::namespace("default")]).collect()
    }

    /// With their slices.
    pub fn services(&self) -> Vec<Value> {
        let with_slices = |service| {
            self.families.iter().map(move |&family| slice(service, family)).chain([self.service(service)])
        };
        Service::of(self.hosts).flat_map(with_slices).collect()
    }

    /// Every pod admits the `allowed` alone.
    pub fn policy(&self, allowed: &[Host]) -> Value {
        let peers = |host: &Host| {
            if host.is_pod() {
                return vec![json!({"podSelector": {"matchLabels": {"name": host.name}}})];
            }
            let block = |&family| json!({"ipBlock": {"cidr": Range(host.address, 32).cidr(family)}});
            self.families.iter().map(block).collect()
        };
        objects::policy(
            "no-strangers",
            json!({"ingress": [{"from": Vec::from_iter(allowed.iter().flat_map(peers))}]}),
        )
    }

    fn service(&self, service: Service) -> Value {
        let in_each_range = |address: fn(Service, Range) -> Ipv4Addr| {
            self.balancers.iter().flat_map(move |&range| self.ips(address(service, range)))
        };
        let object = objects::service(&name(service), self.ips(service.cluster_ip()), &ports(service))
            .load_balancer(in_each_range(Service::balancer_ip), "VIP")
            .with("spec.ipFamilyPolicy", "PreferDualStack")
            .with("spec.externalIPs", Vec::from_iter(in_each_range(Service::external_ip)))
            .with("spec.internalTrafficPolicy", service.traffic_policy())
            .with("spec.externalTrafficPolicy", service.traffic_policy());
        if service.is_local { object.with("spec.healthCheckNodePort", service.health_port()) } else { object }
    }

    fn ips(&self, address: Ipv4Addr) -> impl Iterator<Item = IpAddr> {
        self.families.iter().map(move |&family| in_family(family, address))
    }
}

fn slice(service: Service, family: Family) -> Value {
    let node = service.backend.node().map(|node| node.name());
    let endpoint = objects::endpoint(in_family(family, service.backend.address), node);
    objects::slice(&name(service), family, &ports(service), [endpoint])
}

fn name(service: Service) -> String {
    format!("{}-{}", service.backend.name, service.traffic_policy().to_lowercase())
}

fn ports(service: Service) -> [Port; 2] {
    Port::tcp(SERVICE_PORT).to(BACKEND_PORT).node_port(service.node_port()).and_udp()
}
