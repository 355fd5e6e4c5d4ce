//! The Kubernetes objects of the plan.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};
use tidegate_lab::Family;
use tidegate_lab::address::{Range, in_family};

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
            let addresses = self.ips(host.address).map(|ip| json!({"type": "InternalIP", "address": ip}));
            Some(json!({
                "apiVersion": "v1", "kind": "Node", "metadata": {"name": host.name},
                "spec": {"podCIDR": ranges[0], "podCIDRs": ranges},
                "status": {"addresses": Vec::from_iter(addresses)},
            }))
        };
        self.hosts.iter().filter_map(node).collect()
    }

    /// With their namespace.
    pub fn pods(&self) -> Vec<Value> {
        let pod = |host: &Host| {
            let Kind::Pod(node) = host.kind else { return None };
            let addresses: Vec<_> = self.ips(host.address).map(|ip| json!({"ip": ip})).collect();
            Some(json!({
                "apiVersion": "v1", "kind": "Pod",
                "metadata": {"namespace": "default", "name": host.name, "labels": {"name": host.name}},
                "spec": {"nodeName": node.name(), "containers": [{"name": "server", "image": "server"}]},
                "status": {"phase": "Running", "podIP": host.address, "podIPs": addresses},
            }))
        };
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}});
        self.hosts.iter().filter_map(pod).chain([namespace]).collect()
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
        json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"namespace": "default", "name": "no-strangers"},
            "spec": {"podSelector": {}, "ingress": [{"from": Vec::from_iter(allowed.iter().flat_map(peers))}]},
        })
    }

    fn service(&self, service: Service) -> Value {
        let in_each_range = |address: fn(Service, Range) -> Ipv4Addr| {
            self.balancers.iter().flat_map(move |&range| self.ips(address(service, range)))
        };
        let ingress = in_each_range(Service::balancer_ip).map(|ip| json!({"ip": ip, "ipMode": "VIP"}));
        let ports = ports().map(|(name, protocol)| {
            json!({
                "name": name, "protocol": protocol,
                "port": SERVICE_PORT, "targetPort": BACKEND_PORT, "nodePort": service.node_port(),
            })
        });
        let mut spec = json!({
            "type": "LoadBalancer", "ports": ports,
            "ipFamilyPolicy": "PreferDualStack",
            "ipFamilies": Vec::from_iter(self.families.iter().copied().map(family_name)),
            "clusterIP": service.cluster_ip(),
            "clusterIPs": Vec::from_iter(self.ips(service.cluster_ip())),
            "externalIPs": Vec::from_iter(in_each_range(Service::external_ip)),
            "internalTrafficPolicy": service.traffic_policy(),
            "externalTrafficPolicy": service.traffic_policy(),
        });
        if service.is_local {
            spec["healthCheckNodePort"] = service.health_port().into();
        }
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "default", "name": name(service)},
            "spec": spec, "status": {"loadBalancer": {"ingress": Vec::from_iter(ingress)}},
        })
    }

    fn ips(&self, address: Ipv4Addr) -> impl Iterator<Item = IpAddr> {
        self.families.iter().map(move |&family| in_family(family, address))
    }
}

fn slice(service: Service, family: Family) -> Value {
    let mut endpoint = json!({"addresses": [in_family(family, service.backend.address)]});
    if let Some(node) = service.backend.node() {
        endpoint["nodeName"] = node.name().into();
    }
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {
            "namespace": "default", "name": format!("{}-v{}", name(service), family as u8),
            "labels": {"kubernetes.io/service-name": name(service)},
        },
        "addressType": family_name(family), "endpoints": [endpoint],
        "ports": ports().map(|(name, protocol)| json!({"name": name, "protocol": protocol, "port": BACKEND_PORT})),
    })
}

fn name(service: Service) -> String {
    format!("{}-{}", service.backend.name, service.traffic_policy().to_lowercase())
}

fn ports() -> [(&'static str, &'static str); 2] {
    [("tcp", "TCP"), ("udp", "UDP")]
}

fn family_name(family: Family) -> String {
    format!("IPv{}", family as u8)
}
