//! Makes up what a cluster would add to manifests: addresses, and the slices of Services.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use tidegate_core::Engine;
use tidegate_core::model::{Endpoint, EndpointSlice, Event, Family, Name, NamedPort, Pod, Service};
use tidegate_kube::manifests::Loaded;
use tidegate_kube::{Target, Wiring};

use crate::route::Places;

/// Private ranges such as small clusters use, so that a rule for "the internet" leaves them out.
const POD_RANGES: [&str; 2] = ["10.244.0.0/16", "fd00:10:244::/64"];
const SERVICE_RANGES: [&str; 2] = ["10.96.0.0/16", "fd00:10:96::/64"];
const NODE_RANGES: [&str; 2] = ["192.168.0.0/16", "fd00:192:168::/64"];

/// The pod ranges that are given, or else the usual ones.
pub(crate) fn pod_ranges(given: &[IpNet]) -> Vec<IpNet> {
    if given.is_empty() { POD_RANGES.map(range).into() } else { given.into() }
}

/// The address of a node that has none in the manifests.
pub(crate) fn unknown_node(family: Family) -> IpAddr {
    let mut hosts = range(NODE_RANGES[usize::from(family == Family::V6)]).hosts();
    hosts.nth_back(255).expect("the range is larger")
}

fn range(constant: &str) -> IpNet {
    constant.parse().expect("a constant")
}

/// Hands out each range from its top, where real addresses are least likely.
struct Pool(Vec<(Family, IpNet, ipnet::IpAddrRange)>);

impl Pool {
    fn new(ranges: impl IntoIterator<Item = IpNet>) -> Self {
        Self(ranges.into_iter().map(|range| (Family::of(range.addr()), range, range.hosts())).collect())
    }

    fn of(ranges: [&str; 2]) -> Self {
        Self::new(ranges.map(range))
    }

    /// One address of each of the families that there is a range for.
    fn take(&mut self, families: &[Family], is_used: &impl Fn(&IpAddr) -> bool) -> Result<Vec<IpAddr>> {
        let take = |family: &Family| {
            let (_, range, free) = self.0.iter_mut().find(|(other, ..)| other == family)?;
            Some(
                free.rfind(|address| !is_used(address))
                    .with_context(|| format!("{range} has too few addresses")),
            )
        };
        families.iter().filter_map(take).collect()
    }
}

pub(crate) struct StandIns {
    pods: Pool,
    services: Pool,
    nodes: Pool,
    made_up_pods: BTreeSet<Name>,
    made_up_services: BTreeSet<Name>,
}

impl StandIns {
    pub(crate) fn new(given_ranges: &[IpNet]) -> Self {
        Self {
            pods: Pool::new(pod_ranges(given_ranges)),
            services: Pool::of(SERVICE_RANGES),
            nodes: Pool::of(NODE_RANGES),
            made_up_pods: BTreeSet::new(),
            made_up_services: BTreeSet::new(),
        }
    }

    /// An object that `known` has keeps what it was given, as it does under `kubectl apply`.
    pub(crate) fn give_addresses(&mut self, loaded: &mut Loaded, known: Option<&Engine>) -> Result<()> {
        let used: HashSet<IpAddr> = loaded.events.iter().flat_map(addresses_in).collect();
        let is_used = |address: &IpAddr| {
            used.contains(address) || known.is_some_and(|known| known.pod_at(*address).is_some())
        };
        for event in &mut loaded.events {
            match event {
                Event::Pod(name, Some(pod)) if pod.addresses.is_empty() => {
                    if let Some(Pod { addresses, created, .. }) = known.and_then(|known| known.pod(name)) {
                        (pod.addresses, pod.created) = (addresses.clone(), *created);
                    } else {
                        pod.addresses = self.pods.take(&Family::ALL, &is_used)?;
                        self.made_up_pods.insert(name.clone());
                    }
                }
                Event::Service(name, Some(service)) => {
                    if let Some((old, wiring)) =
                        known.and_then(|it| it.service(name)).zip(loaded.wirings.get(name))
                    {
                        inherit(service, wiring, old);
                    }
                    if service.cluster_ips.is_empty() {
                        service.cluster_ips = self.services.take(&service.families, &is_used)?;
                        self.made_up_services.insert(name.clone());
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds the slices and the nodes' addresses, and says where the pods are.
    pub(crate) fn finish(&mut self, loaded: &mut Loaded) -> Result<Places> {
        let mut places = Places { pods: loaded.placements.clone(), ..Places::default() };
        let (mut nodes, mut sliced) = (BTreeMap::new(), BTreeSet::new());
        let mut pods: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for event in &loaded.events {
            match event {
                Event::Pod(name, Some(pod)) => pods.entry(&name.namespace).or_default().push((name, pod)),
                Event::PeerNode(name, Some(node)) => drop(nodes.insert(name.clone(), node.addresses.clone())),
                Event::EndpointSlice(name, Some(slice)) => {
                    sliced.insert(Name::new(&name.namespace, &slice.service));
                }
                _ => {}
            }
        }
        let mut of_nodes: BTreeSet<IpAddr> = nodes.values().flatten().copied().collect();
        of_nodes.extend(places.pods.values().flat_map(|placement| &placement.node_addresses));
        places.stand_ins = self.made_up_pods.clone();
        places.nodes.add_listed(nodes.iter().map(|(name, addresses)| (name, &addresses[..])));
        for (name, placement) in &mut places.pods {
            match (placement.node.is_empty(), placement.node_addresses.first()) {
                (false, _) => places.nodes.add(&placement.node, &placement.node_addresses),
                // A node without a name goes by its address.
                (true, Some(first)) if places.nodes.at(*first).is_none() => {
                    places.nodes.add(&first.to_string().into(), &placement.node_addresses);
                }
                (true, _) => {}
            }
            placement.node_addresses.extend(nodes.get(&placement.node).into_iter().flatten());
            if placement.host_network && placement.node_addresses.is_empty() {
                placement.node_addresses =
                    self.nodes.take(&Family::ALL, &|address| of_nodes.contains(address))?;
                places.stand_ins.insert(name.clone());
            }
        }

        let mut slices = Vec::new();
        for event in &loaded.events {
            if let Event::Service(name, Some(service)) = event
                && let Some(wiring) = loaded.wirings.get(name)
                && !wiring.selector.is_empty()
                && !sliced.contains(name)
                && let Some(neighbours) = pods.get(&name.namespace)
            {
                slices.extend(self.slices(loaded, neighbours, name, service, wiring));
            }
        }
        loaded.events.extend(slices);
        loaded.events.extend(of_nodes.into_iter().map(|address| Event::NodeAddress(address, true)));
        Ok(places)
    }

    /// One for each pod, since a port's name may have another number in each. None is made up
    /// if both the Service and the pod have real addresses: then the cluster really has no slice.
    fn slices(
        &self,
        loaded: &Loaded,
        pods: &[(&Name, &Pod)],
        name: &Name,
        service: &Service,
        wiring: &Wiring,
    ) -> Vec<Event> {
        let is_made_up = self.made_up_services.contains(name);
        let slice = |&(pod_name, pod): &(&Name, &Pod)| {
            let is_selected = (is_made_up || self.made_up_pods.contains(pod_name))
                && wiring
                    .selector
                    .iter()
                    .all(|(key, value)| pod.labels.get(key).is_some_and(|it| it == value));
            let node = is_selected.then(|| loaded.placements.get(pod_name))??.node.clone();
            let ports = service.ports.iter().zip(&wiring.targets).filter_map(|(port, target)| {
                let number = match target {
                    None => port.port,
                    Some(Target::Number(number)) => *number,
                    Some(Target::Name(name)) => {
                        pod.ports.iter().find(|it| it.name == *name && it.protocol == port.protocol)?.port
                    }
                };
                Some(NamedPort { name: port.name.clone(), protocol: port.protocol, port: number })
            });
            let endpoint = |address: &IpAddr| {
                let (address, node) = (*address, node.clone());
                Endpoint { address, ready: true, serving: true, terminating: false, node, hints: None }
            };
            let slice = EndpointSlice {
                service: name.name.clone(),
                ports: ports.collect(),
                endpoints: pod.addresses.iter().map(endpoint).collect(),
                trigger: None,
            };
            let slice_name = Name::new(&name.namespace, &format!("{}/{}", name.name, pod_name.name));
            Some(Event::EndpointSlice(slice_name, Some(slice)))
        };
        pods.iter().filter_map(slice).collect()
    }
}

fn inherit(service: &mut Service, wiring: &Wiring, old: &Service) {
    service.created = old.created;
    if service.cluster_ips.is_empty() {
        (service.cluster_ips, service.families) = (old.cluster_ips.clone(), old.families.clone());
    }
    if wiring.is_balanced && service.load_balancer_ips.is_empty() {
        service.load_balancer_ips = old.load_balancer_ips.clone();
    }
    for port in service.ports.iter_mut().filter(|port| wiring.has_node_ports && port.node_port.is_none()) {
        port.node_port = old.ports.iter().find(|old| old.name == port.name).and_then(|old| old.node_port);
    }
}

fn addresses_in(event: &Event) -> Vec<IpAddr> {
    match event {
        Event::Pod(_, Some(pod)) => pod.addresses.clone(),
        Event::PeerNode(_, Some(node)) => node.addresses.clone(),
        Event::Service(_, Some(service)) => service.cluster_ips.clone(),
        Event::EndpointSlice(_, Some(slice)) => {
            slice.endpoints.iter().map(|endpoint| endpoint.address).collect()
        }
        _ => Vec::new(),
    }
}
