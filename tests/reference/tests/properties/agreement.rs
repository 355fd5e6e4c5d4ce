//! The tables say what the reference says.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use tidegate_common::{Address, Frontend, FrontendKey, SetId, Staged};
use tidegate_core::Tables;
use tidegate_core::model::Family;
use tidegate_reference::random::history::Coverage;
use tidegate_reference::random::probes;
use tidegate_reference::{Balancing, Cluster, Masquerade, Pool};

use crate::node::Node;
use crate::verdicts;

pub fn check(node: &mut Node, coverage: &mut Coverage) -> Result<()> {
    verdicts::check(node, coverage)?;
    let (cluster, tables) = (&node.cluster, node.tables());
    check_source_addresses(cluster, tables, coverage)?;
    check_frontends(cluster, tables, coverage)?;
    ensure!(*tables.interfaces == cluster.interfaces, "the interfaces are {:?}", tables.interfaces);
    let addresses: BTreeSet<_> = tables.node_addresses.keys().map(Address::ip).collect();
    ensure!(addresses == cluster.node_addresses, "the node's addresses are {addresses:?}");
    Ok(())
}

/// A pod may send from the addresses that it holds, and from none that it does not list.
fn check_source_addresses(cluster: &Cluster, tables: &Tables, coverage: &mut Coverage) -> Result<()> {
    for veth in cluster.pod_addresses.values().chain(tables.policy_pods.keys()) {
        let entry = tables.policy_pods.get(veth).map(|pod| *pod.at(tables.epoch)).unwrap_or_default();
        let found: Vec<_> =
            [entry.ipv4, entry.ipv6].iter().filter(|it| **it != Address::NONE).map(Address::ip).collect();
        let pod = cluster.pod_behind(*veth);
        let listed = pod.map_or(&[][..], |(_, pod)| &pod.addresses);
        let mut held = listed.iter().filter(|address| cluster.pod_at(**address) == pod);
        ensure!(
            held.all(|address| found.contains(address))
                && found.iter().all(|address| listed.contains(address)),
            "{veth:?} may send from {found:?}, but has {pod:?}"
        );
        let claimants = |address| cluster.pods.values().filter(|pod| pod.addresses.contains(address)).count();
        coverage.count("contested address", listed.iter().any(|address| claimants(address) > 1));
    }
    Ok(())
}

fn check_frontends(cluster: &Cluster, tables: &Tables, coverage: &mut Coverage) -> Result<()> {
    let expected = cluster.frontends();
    let keys: BTreeSet<_> = expected.keys().map(probes::key).collect();
    ensure!(
        tables.frontends.keys().eq(&keys),
        "the frontends are {:?}, not {keys:?}",
        tables.frontends.keys()
    );
    for (frontend, balancing) in &expected {
        check_frontend(tables, &probes::key(frontend), balancing, coverage)
            .with_context(|| format!("{frontend:?} should have {balancing:?}"))?;
    }

    let edited = |edit: &dyn Fn(&mut Cluster)| {
        let mut other = cluster.clone();
        edit(&mut other);
        other.frontends() != expected
    };
    let unhint = |it: &mut Cluster| {
        it.slices
            .values_mut()
            .flat_map(|slice| &mut slice.endpoints)
            .for_each(|endpoint| endpoint.hints = None);
    };
    let unmark = |it: &mut Cluster| {
        let endpoints = it.slices.values_mut().flat_map(|slice| &mut slice.endpoints);
        endpoints.for_each(|endpoint| endpoint.terminating &= endpoint.ready || !endpoint.serving);
    };
    let reverse_ages = |it: &mut Cluster| it.services.values_mut().for_each(|service| service.created *= -1);
    coverage.count("follows hints", edited(&unhint));
    coverage.count("falls back to terminating endpoints", edited(&unmark));
    coverage.count("contested frontend", edited(&reverse_ages));
    Ok(())
}

fn check_frontend(
    tables: &Tables,
    key: &FrontendKey,
    expected: &Balancing,
    coverage: &mut Coverage,
) -> Result<()> {
    let found = tables.frontends[key];
    check_set(tables, found.external_set, &expected.external, coverage).context("the external set")?;
    check_set(tables, found.internal_set, &expected.internal, coverage).context("the internal set")?;
    let masquerade = match expected.masquerade {
        Masquerade::Everyone => Frontend::MASQUERADE_ALL,
        Masquerade::OutsidePodRanges => Frontend::MASQUERADE_OUTSIDE,
        Masquerade::Node => Frontend::MASQUERADE_NODE,
    };
    ensure!(
        found.flags & !(Frontend::SOURCE_RANGES | Frontend::YIELDS_TO_SOCKET) == masquerade,
        "it is {found:?}"
    );
    ensure!(found.affinity_seconds == expected.affinity_seconds.unwrap_or(0), "it is {found:?}");
    for client in probes::addresses(Family::of(key.address.ip())) {
        ensure!(
            tables.admits(key, client) == expected.admits(client),
            "it is wrong about the client {client}"
        );
        coverage.count("keeps a client out", !expected.admits(client));
    }
    Ok(())
}

fn check_set(tables: &Tables, id: SetId, expected: &Pool, coverage: &mut Coverage) -> Result<()> {
    let set = tables.backend_sets.get(&id).context("it is missing")?;
    let mut backends = tables.backends(id);
    backends.sort();
    ensure!(
        backends.iter().eq(&expected.backends) && backends.len() == set.count as usize,
        "{set:?} has {backends:?}"
    );
    ensure!(set.count > 0 || (set.drop_when_empty == 1) == expected.drops, "it is {set:?}");

    let members = tables.backend_members.iter().filter(|(key, _)| key.set == id);
    let draining: BTreeMap<_, _> = members
        .map(|(key, member)| {
            (SocketAddr::new(key.backend.address.ip(), key.backend.port.number), member.draining == 1)
        })
        .collect();
    let wanted = expected.serving.iter().map(|backend| (*backend, !expected.backends.contains(backend)));
    ensure!(draining == wanted.collect(), "its members, and whether they drain, are {draining:?}");

    coverage.count("balances", set.count > 1);
    coverage.count("drops", expected.drops);
    coverage.count("refuses", set.count == 0 && !expected.drops);
    coverage.count("drains", expected.serving != expected.backends);
    Ok(())
}
