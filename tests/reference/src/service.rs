//! Services, as kube-proxy balances them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use tidegate_core::model::{Endpoint, Family, Hints, Name, Protocol, Service, ServicePort, TrafficPolicy};

use crate::Cluster;

/// A NodePort has the address `0.0.0.0` or `::`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub address: SocketAddr,
    pub protocol: Protocol,
}

/// What becomes of a connection to one frontend.
#[derive(Clone, Debug, PartialEq)]
pub struct Balancing {
    pub service: Name,
    /// For clients outside the cluster.
    pub external: Pool,
    /// For pods and the node itself.
    pub internal: Pool,
    pub masquerade: Masquerade,
    pub affinity_seconds: Option<u32>,
    /// Empty if every client is admitted.
    pub source_ranges: Vec<IpNet>,
}

impl Balancing {
    pub fn admits(&self, client: IpAddr) -> bool {
        self.source_ranges.is_empty() || self.source_ranges.iter().any(|range| range.contains(&client))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// Those that take new connections.
    pub backends: BTreeSet<SocketAddr>,
    /// Those that keep their UDP flows: the backends, and whatever else still serves.
    pub serving: BTreeSet<SocketAddr>,
    /// With no backends, drop in silence. Otherwise the client is refused.
    pub drops: bool,
}

/// Whose source address is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Masquerade {
    Everyone,
    OutsidePodRanges,
    Node,
}

/// In the order in which one Service's claims to a frontend count. A load balancer address that is also
/// an external IP keeps its source ranges.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

impl Cluster {
    /// The spec leaves a contested frontend open. It goes to a ClusterIP, then to the oldest Service, then
    /// to the first by name.
    pub fn frontends(&self) -> BTreeMap<Frontend, Balancing> {
        let mut claims = Vec::new();
        for (name, service) in &self.services {
            for port in &service.ports {
                for (kind, address) in addresses(service, port) {
                    let rank = (kind != Kind::ClusterIp, service.created, name, kind);
                    let balancing = self.balancing(name, port, kind, Family::of(address.ip()));
                    claims.push((rank, Frontend { address, protocol: port.protocol }, balancing));
                }
            }
        }
        claims.sort_by_key(|(rank, ..)| *rank);
        let mut frontends = BTreeMap::new();
        for (_, frontend, balancing) in claims {
            frontends.entry(frontend).or_insert(balancing);
        }
        frontends
    }

    fn balancing(&self, name: &Name, port: &ServicePort, kind: Kind, family: Family) -> Balancing {
        let service = &self.services[name];
        let endpoints = self.endpoints(name, port, family);
        let pool = |policy| self.pool(&endpoints, policy);
        let (external, internal, masquerade) = match (kind, service.external_policy) {
            (Kind::ClusterIp, _) => {
                (service.internal_policy, service.internal_policy, Masquerade::OutsidePodRanges)
            }
            (_, TrafficPolicy::Cluster) => {
                (TrafficPolicy::Cluster, TrafficPolicy::Cluster, Masquerade::Everyone)
            }
            (_, TrafficPolicy::Local) => (TrafficPolicy::Local, TrafficPolicy::Cluster, Masquerade::Node),
        };
        // kube-proxy has one proxier for each family, and each sees only its own family's ranges.
        let guards = |range: &&IpNet| kind == Kind::LoadBalancer && Family::of(range.addr()) == family;
        Balancing {
            service: name.clone(),
            external: pool(external),
            internal: pool(internal),
            masquerade,
            affinity_seconds: service.affinity_seconds,
            source_ranges: service.source_ranges.iter().filter(guards).copied().collect(),
        }
    }

    /// Of two copies of an endpoint the one that is not terminating wins. kube-proxy leaves the rest to
    /// chance: here it is the healthier, then the local one, then the first.
    fn endpoints(
        &self,
        service: &Name,
        port: &ServicePort,
        family: Family,
    ) -> BTreeMap<SocketAddr, &Endpoint> {
        let merit = |it: &Endpoint| (!it.terminating, it.ready, it.serving, it.node == self.node_name);
        let mut endpoints = BTreeMap::new();
        for (name, slice) in &self.slices {
            if name.namespace != service.namespace || slice.service != service.name {
                continue;
            }
            for target in slice.ports.iter().filter(|it| it.name == port.name && it.protocol == port.protocol)
            {
                for endpoint in slice.endpoints.iter().filter(|it| Family::of(it.address) == family) {
                    let kept =
                        endpoints.entry(SocketAddr::new(endpoint.address, target.port)).or_insert(endpoint);
                    if merit(endpoint) > merit(kept) {
                        *kept = endpoint;
                    }
                }
            }
        }
        endpoints
    }

    fn pool(&self, endpoints: &BTreeMap<SocketAddr, &Endpoint>, policy: TrafficPolicy) -> Pool {
        let in_reach =
            |endpoint: &Endpoint| policy == TrafficPolicy::Cluster || endpoint.node == self.node_name;
        let those = |wanted: &dyn Fn(&Endpoint) -> bool| -> BTreeSet<SocketAddr> {
            endpoints
                .iter()
                .filter(|(_, it)| in_reach(it) && wanted(it))
                .map(|(address, _)| *address)
                .collect()
        };
        let hinted = |names_us: &dyn Fn(&Hints) -> Option<bool>| {
            let answer = |endpoint: &Endpoint| endpoint.hints.as_deref().and_then(names_us);
            let apply =
                policy == TrafficPolicy::Cluster && those(&|it| it.ready && answer(it).is_none()).is_empty();
            those(&|it| apply && it.ready && answer(it) == Some(true))
        };
        let zone = self.node.as_ref().and_then(|node| node.zone.as_ref());
        let is_last_resort = |endpoint: &Endpoint| endpoint.serving && endpoint.terminating;

        let preferences = [
            hinted(&|hints| (!hints.nodes.is_empty()).then(|| hints.nodes.contains(&self.node_name))),
            hinted(&|hints| {
                (!hints.zones.is_empty()).then(|| zone.is_some_and(|it| hints.zones.contains(it)))
            }),
            those(&|endpoint| endpoint.ready),
            those(&is_last_resort),
        ];
        let backends = preferences.into_iter().find(|backends| !backends.is_empty()).unwrap_or_default();
        Pool {
            serving: &backends | &those(&|endpoint| endpoint.serving),
            drops: backends.is_empty() && endpoints.values().any(|it| it.ready || is_last_resort(it)),
            backends,
        }
    }
}

fn addresses(service: &Service, port: &ServicePort) -> Vec<(Kind, SocketAddr)> {
    let anywhere = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];
    let kinds = [
        (Kind::ClusterIp, &service.cluster_ips[..], Some(port.port)),
        (Kind::LoadBalancer, &service.load_balancer_ips, Some(port.port)),
        (Kind::ExternalIp, &service.external_ips, Some(port.port)),
        (Kind::NodePort, &anywhere, port.node_port),
    ];
    let mut addresses = Vec::new();
    for (kind, ips, number) in kinds {
        for ip in ips.iter().filter(|ip| service.families.contains(&Family::of(**ip))) {
            addresses.extend(number.map(|number| (kind, SocketAddr::new(*ip, number))));
        }
    }
    addresses
}
