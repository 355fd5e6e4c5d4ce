//! The frontends that a Service asks for, and what each of them holds.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::{fmt, iter};

use tidegate_common::{Address, Frontend, FrontendKey, SetId, SourceRangeKey};

use crate::lookup::frontend_key;
use crate::model::{Family, Name, Protocol, Service, Text, Timestamp, TrafficPolicy};
use crate::trie::{network_key, source_range_key};
use crate::{Algorithm, Balancing, Config, Forwarding, LocalDetection};

/// A node-local cache may bind the DNS Service's ClusterIP.
const DNS_PORT: u16 = 53;

/// If a Service lists one address twice, the earlier kind counts, so that source ranges hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendKind {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

impl FrontendKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::LoadBalancer => "LoadBalancer",
            Self::ExternalIp => "ExternalIP",
            Self::NodePort => "NodePort",
        }
    }
}

impl fmt::Display for FrontendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrontendAddress {
    pub kind: FrontendKind,
    /// `0.0.0.0` or `::` for a NodePort.
    pub address: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
}

impl FrontendAddress {
    pub fn key(&self) -> FrontendKey {
        frontend_key(self.address.into(), self.port, self.protocol)
    }
}

impl fmt::Display for FrontendAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", SocketAddr::new(self.address, self.port), self.protocol)
    }
}

/// Tells the backend sets of one Service apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SetKey {
    pub port_name: Text,
    pub protocol: Protocol,
    pub family: Family,
    pub scope: TrafficPolicy,
}

/// A Service's claim to a frontend. The one that sorts first wins: a ClusterIP, then the oldest, then by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Claim {
    pub is_external: bool,
    created: Timestamp,
    pub service: Name,
    pub frontend: FrontendAddress,
    port_name: Text,
}

pub(super) fn claims(name: &Name, service: &Service) -> impl Iterator<Item = Claim> {
    service.ports.iter().flat_map(move |port| {
        let listed = [
            (FrontendKind::ClusterIp, &service.cluster_ips),
            (FrontendKind::LoadBalancer, &service.load_balancer_ips),
            (FrontendKind::ExternalIp, &service.external_ips),
        ];
        let addresses = listed
            .into_iter()
            .flat_map(move |(kind, ips)| ips.iter().map(move |ip| (kind, ip.to_canonical(), port.port)))
            // An unspecified address would be mistaken for a NodePort.
            .filter(|&(_, ip, _)| service.families.contains(&Family::of(ip)) && !ip.is_unspecified());
        let node_ports = (service.families.iter())
            .filter_map(|&family| Some((FrontendKind::NodePort, Address::any(family).ip(), port.node_port?)));
        iter::chain(addresses, node_ports).map(move |(kind, address, number)| Claim {
            is_external: kind != FrontendKind::ClusterIp,
            created: service.created,
            service: name.clone(),
            frontend: FrontendAddress { kind, address, port: number, protocol: port.protocol },
            port_name: port.name.clone(),
        })
    })
}

impl Claim {
    /// The sets for clients inside the cluster, and for those outside it.
    pub(super) fn sets(&self, service: &Service) -> [SetKey; 2] {
        let scopes = match self.is_external {
            true => [TrafficPolicy::Cluster, service.external_policy],
            false => [service.internal_policy; 2],
        };
        let (protocol, family) = (self.frontend.protocol, self.family());
        scopes.map(|scope| SetKey { port_name: self.port_name.clone(), protocol, family, scope })
    }

    /// As in kube-proxy, a family for which the Service lists no range is open to all.
    pub(super) fn source_ranges(&self, service: &Service) -> BTreeSet<SourceRangeKey> {
        if self.frontend.kind != FrontendKind::LoadBalancer {
            return BTreeSet::new();
        }
        (service.client_ranges().iter().copied().map(network_key))
            .filter(|range| range.data.address.family() == self.family())
            .map(|range| source_range_key(self.frontend.key(), range))
            .collect()
    }

    pub(super) fn uses_maglev(&self, service: &Service, config: &Config) -> bool {
        service.maglev.unwrap_or(config.maglev && self.is_external)
    }

    pub(super) fn entry(
        &self,
        service: &Service,
        config: &Config,
        [internal_set, external_set]: [SetId; 2],
    ) -> Frontend {
        let knows_pod_range =
            config.cluster_cidrs.iter().any(|cidr| Family::of(cidr.addr()) == self.family());
        let masquerade = match (self.is_external, service.external_policy) {
            (true, TrafficPolicy::Cluster) => Frontend::MASQUERADE_ALL,
            (true, TrafficPolicy::Local) => Frontend::MASQUERADE_NODE,
            (false, _) if config.masquerade_all => Frontend::MASQUERADE_ALL,
            (false, _) if config.local_detection == LocalDetection::PodInterface => {
                Frontend::MASQUERADE_OUTSIDE | Frontend::PODS_ARE_INSIDE
            }
            (false, _) if knows_pod_range => Frontend::MASQUERADE_OUTSIDE,
            (false, _) => 0,
        };
        let guard = if self.source_ranges(service).is_empty() { 0 } else { Frontend::SOURCE_RANGES };
        let yields =
            if !self.is_external && self.frontend.port == DNS_PORT { Frontend::YIELDS_TO_SOCKET } else { 0 };
        let maglev = if self.uses_maglev(service, config) { Frontend::MAGLEV } else { 0 };
        let Balancing { algorithm, forwarding } = service.balancing();
        let scheduler = match algorithm {
            Some(Algorithm::RoundRobin) => Frontend::ROUND_ROBIN,
            Some(Algorithm::LeastConnection) => Frontend::LEAST_CONNECTION,
            _ => 0,
        };
        // Under the `Local` policy, a backend sees its client anyway.
        let is_direct = forwarding == Some(Forwarding::Dsr)
            && self.is_external
            && service.external_policy == TrafficPolicy::Cluster
            && self.frontend.protocol != Protocol::Sctp;
        let flags =
            masquerade | guard | yields | maglev | scheduler | if is_direct { Frontend::DSR } else { 0 };
        let affinity_seconds = service.affinity_seconds.unwrap_or(0);
        Frontend { external_set, internal_set, affinity_seconds, flags }
    }

    fn family(&self) -> Family {
        Family::of(self.frontend.address)
    }
}
