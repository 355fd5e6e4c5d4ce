//! Invariant 2: work follows the change, not the cluster.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use tidegate_common::protocol::ICMP;
use tidegate_core::model::*;
use tidegate_reference::random::generate::{BLOCKS, Topic, of_family, telling_ports};
use tidegate_reference::random::history::{Coverage, History, Property, seeds};
use tidegate_reference::{Cluster, Connection, End};

use crate::node::Node;

fn after(history: &History) -> Result<Node> {
    let mut node = Node::new(history.seed);
    for step in &history.steps {
        node.observe(&step.events);
        node.sync()?;
    }
    Ok(node)
}

#[test]
fn a_change_that_alters_nothing_costs_nothing() {
    let property = Property { topic: Topic::Both, cases: 100, syncs: 10, mishaps: &[] };
    let coverage = property.check(|history, coverage| {
        let mut node = after(history)?;
        coverage.count("has rules", !node.tables().policy_rules.is_empty());
        coverage.count("has backends", !node.tables().backend_slots.is_empty());
        let (listing, deletions) = (node.cluster.listing(), node.cluster.deletions());
        for events in [listing.clone(), [deletions, listing.clone()].concat()] {
            node.observe(&events);
            node.has_nothing_to_write()?;
            node.sync()?;
        }
        for mut event in listing {
            match &mut event {
                Event::Pod(_, Some(Pod { labels, .. })) | Event::Namespace(_, Some(Namespace { labels })) => {
                    *labels = labels.iter().cloned().chain([("unread".into(), "label".into())]).collect();
                }
                _ => continue,
            }
            node.observe(&[event]);
        }
        node.has_nothing_to_write()
    });
    coverage.require(&["has rules", "has backends"]);
}

#[test]
fn a_remote_replica_costs_one_write_for_each_address() {
    let property = Property { topic: Topic::Policy, cases: 200, syncs: 6, mishaps: &[] };
    property.check(replicas_are_cheap).require(&["replica needs an entry"]);
    let property = Property { topic: Topic::Tiers, ..property };
    property.check(replicas_are_cheap).require(&["replica needs an entry", "replica needs a commit"]);
}

fn replicas_are_cheap(history: &History, coverage: &mut Coverage) -> Result<()> {
    let node = after(history)?;
    for (name, pod) in &node.cluster.pods {
        let is_remote_holder = |address: &IpAddr| {
            !node.cluster.pod_addresses.contains_key(address)
                && node.cluster.peer_nodes.values().all(|node| !node.addresses.contains(address))
                && node.cluster.pod_at(*address) == Some((name, pod))
        };
        let addresses: Option<Vec<_>> = pod.addresses.iter().map(|address| neighbour(*address)).collect();
        let Some(addresses) = addresses.filter(|_| pod.addresses.iter().all(is_remote_holder)) else {
            continue;
        };
        let replica = Pod { addresses: addresses.clone(), ..pod.clone() };
        let mut next = node.clone();
        next.observe(&[Event::Pod(Name::new(&name.namespace, "replica"), Some(replica))]);
        let report = next.sync()?;
        let writes = report.puts.total() + report.deleted.total();
        ensure!(writes <= addresses.len(), "a replica of {name} cost {report:?}");
        let loses = addresses.iter().any(|&address| loses_something(&node.cluster, &next.cluster, address));
        ensure!(report.committed == loses, "a replica of {name} cost {report:?}; newly denied: {loses}");
        coverage.count("replica needs an entry", writes > 0 && !loses);
        coverage.count("replica needs a commit", loses);
    }
    Ok(())
}

/// Whether any connection with a remote address is newly denied, or would be by audited policies.
fn loses_something(before: &Cluster, after: &Cluster, address: IpAddr) -> bool {
    let ports: BTreeSet<_> = telling_ports().into_iter().collect();
    let with_ports = Protocol::ALL.iter().flat_map(|&it| ports.iter().map(move |&port| (it as u8, port)));
    let local_pods = before.pod_addresses.values().filter(|&&veth| before.pod_behind(veth).is_some());
    let veths: BTreeSet<_> = local_pods.copied().collect();
    let has_names = before
        .cluster_policies
        .values()
        .flat_map(|it| &it.egress)
        .any(|it| it.rule.peers.iter().flatten().any(|peer| peer.domain_names().is_some()));
    let names: [&[&str]; 6] = [&[], &["a.test"], &["x.a.test"], &["y.x.a.test"], &["z.a.test"], &["b.test"]];
    let names = &names[..if has_names { names.len() } else { 1 }];
    let mut cases = with_ports.chain([(ICMP, 0)]).flat_map(|it| names.iter().map(move |&names| (it, names)));
    cases.any(|((protocol, port), names)| {
        veths.iter().any(|&veth| {
            let (local, remote) = (End { address, veth: Some(veth) }, End { address, veth: None });
            [(local, remote, Direction::Egress), (remote, local, Direction::Ingress)].into_iter().any(
                |(from, to, direction)| {
                    [Cluster::verdict, Cluster::audited_verdict].iter().any(|verdict| {
                        let denies = |it| {
                            verdict(it, &Connection { from, to, protocol, port, names }, direction).denies()
                        };
                        denies(after) && !denies(before)
                    })
                },
            )
        })
    })
}

#[test]
fn a_policy_that_selects_no_local_pod_costs_nothing() {
    let property = Property { topic: Topic::Tiers, cases: 50, syncs: 4, mishaps: &[] };
    let coverage = property.check(|history, coverage| {
        let mut node = after(history)?;
        for mut event in node.cluster.listing() {
            let (name, pods) = match &mut event {
                Event::NetworkPolicy(name, Some(policy)) => (&mut name.name, &mut policy.pods),
                Event::ClusterPolicy(_, name, Some(policy)) => (name, &mut policy.pods),
                _ => continue,
            };
            *name = format!("{name}-elsewhere").into();
            pods.0.push(Requirement { key: "elsewhere".into(), operator: Operator::Exists });
            node.observe(&[event]);
            node.has_nothing_to_write()?;
            coverage.count("beside rules in force", !node.tables().policy_rules.is_empty());
        }
        Ok(())
    });
    coverage.require(&["beside rules in force"]);
}

/// An unused address in the same blocks. In other blocks it would be another kind of peer.
fn neighbour(address: IpAddr) -> Option<IpAddr> {
    let other = match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() ^ 0x40).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() ^ 0x40).into(),
    };
    let mut blocks = BLOCKS.iter().map(|pair| of_family::<IpNet>(*pair, Family::of(address)));
    blocks.all(|block| block.contains(&address) == block.contains(&other)).then_some(other)
}

#[test]
fn a_backend_that_enters_or_leaves_costs_at_most_four_operations() -> Result<()> {
    let name = Name::new("a", "web");
    let service = Service {
        families: vec![Family::V4],
        cluster_ips: vec!["10.96.0.1".parse()?],
        load_balancer_ips: vec!["192.0.2.9".parse()?],
        ports: vec![ServicePort {
            name: "".into(),
            protocol: Protocol::Tcp,
            port: 80,
            node_port: Some(30_080),
        }],
        ..Service::default()
    };
    let slice = |endpoints: &[Endpoint]| {
        let ports = vec![NamedPort { name: "".into(), protocol: Protocol::Tcp, port: 8080 }];
        let slice =
            EndpointSlice { service: name.name.clone(), ports, endpoints: endpoints.into(), trigger: None };
        Event::EndpointSlice(name.clone(), Some(slice))
    };
    let ready = |number: u32| Endpoint {
        address: Ipv4Addr::from_bits(0x0a00_0000 + number).into(),
        ready: true,
        serving: true,
        terminating: false,
        node: "there".into(),
        hints: None,
    };
    for (seed, size) in seeds(4).flat_map(|seed| [1, 2, 10, 300].map(|size| (seed, size))) {
        let mut node = Node::new(seed);
        let mut endpoints: Vec<_> = (0..size).map(ready).collect();
        node.observe(&[Event::Service(name.clone(), Some(service.clone())), slice(&endpoints)]);
        node.sync()?;
        for number in size..size + 20 {
            node.rng.shuffle(&mut endpoints);
            // When the last ready endpoint goes, all the draining ones enter the set.
            let several_ready = endpoints.iter().filter(|endpoint| endpoint.ready).count() > 1;
            match node.rng.u8(..4) {
                0 if several_ready => _ = endpoints.pop(),
                1 if several_ready && endpoints[0].ready => {
                    endpoints[0] = Endpoint { ready: false, terminating: true, ..endpoints[0].clone() };
                }
                2 if endpoints[0].ready => endpoints[0] = ready(number),
                _ => endpoints.push(ready(number)),
            }
            node.observe(&[slice(&endpoints)]);
            let report = node.sync()?;
            ensure!(
                (1..=4).contains(&report.operations()),
                "TIDEGATE_SEED={seed}, {size} endpoints: {report:?}"
            );
        }
        node.equals_a_fresh_compile()?;
    }
    Ok(())
}
