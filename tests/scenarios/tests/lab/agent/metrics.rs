//! The gauges and counters say what is in the maps, and what each sync did to them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tidegate_core::{MapId, Table};
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Metrics, Xdp, eventually};
use tidegate_scenarios::Lab;

use super::web_lab;

const ENTRIES: &str = "tidegate_map_entries";
const WRITTEN: &str = "tidegate_last_sync_written_entries";
const DELETED: &str = "tidegate_last_sync_deleted_entries";
const OPERATIONS: &str = "tidegate_map_operations_total";

#[test]
fn gauges_follow_syncs_from_an_api_server() -> Result<()> {
    gauges_follow_syncs(Lab::with_shared_api_server(Xdp::Off)?)
}

#[test]
fn gauges_follow_syncs_from_manifests() -> Result<()> {
    gauges_follow_syncs(Lab::with_manifests(Xdp::Off)?)
}

fn gauges_follow_syncs(mut lab: Lab) -> Result<()> {
    let web = |backends| format!("services: {{web: {{ports: ['80:8080/tcp'], backends: [{backends}]}}}}");
    lab.start_over(&[Family::V4])?;
    lab.change("pods: {one: {node: a}, two: {node: b}, three: {node: b}}")?;
    lab.change("policies: {web: {podSelector: {}, ingress: [{from: [{podSelector: {}}]}]}}")?;
    lab.play(&web("one, two"))?;
    lab.touch()?;
    let idle = last_sync(&lab, 0, 0)?;

    // A slot, a member and the set's count.
    lab.change(&web("one, two, three"))?;
    let joined = last_sync(&lab, 3, 0)?;
    assert_eq!(joined.sum(ENTRIES)?, idle.sum(ENTRIES)? + 2);
    assert_eq!(joined.sum(OPERATIONS)?, idle.sum(OPERATIONS)? + 3);

    lab.touch()?;
    let still = last_sync(&lab, 0, 0)?;
    assert_eq!(still.by("map", ENTRIES)?, joined.by("map", ENTRIES)?);
    assert_eq!(still.sum(OPERATIONS)?, joined.sum(OPERATIONS)?);

    // The dearest change: the last slot moves into the hole.
    lab.change(&web("two, three"))?;
    let left = last_sync(&lab, 2, 2)?;
    assert_eq!(left.by("map", ENTRIES)?, idle.by("map", ENTRIES)?);
    let (before, after) = (still.by("op", OPERATIONS)?, left.by("op", OPERATIONS)?);
    assert_eq!((after["write"] - before["write"], after["delete"] - before["delete"]), (2, 2));

    lab.touch()?;
    assert_eq!(last_sync(&lab, 0, 0)?.by("map", ENTRIES)?, idle.by("map", ENTRIES)?);
    Ok(())
}

/// Waits for a sync with these figures, after which kube-proxy's gauges and bpftool must agree with ours.
fn last_sync(lab: &Lab, written: u64, deleted: u64) -> Result<Metrics> {
    let agent = lab.agent(Node::A);
    eventually(|| {
        let metrics = agent.metrics()?;
        let figures = (metrics.sum(WRITTEN)?, metrics.sum(DELETED)?);
        ensure!(
            figures == (written, deleted),
            "(written, deleted) is {figures:?}, not ({written}, {deleted})"
        );
        Ok(())
    })?;
    let metrics = agent.metrics()?;
    for (ours, theirs) in [(ENTRIES, "total"), (WRITTEN, "last")] {
        let by_table = metrics.by("table", &format!("kubeproxy_sync_proxy_rules_iptables_{theirs}"))?;
        let by_map = metrics.by("map", ours)?;
        for table in Table::ALL {
            let maps = MapId::ALL.into_iter().filter(|map| map.table() == Some(table));
            assert_eq!(by_table[table.name()], maps.map(|map| by_map[map.name()]).sum::<u64>(), "{theirs}");
        }
    }
    let counted = MapId::ALL.iter().map(|map| Ok((map.name().into(), agent.dump(map.name())?.len() as u64)));
    assert_eq!(metrics.by("map", ENTRIES)?, counted.collect::<Result<BTreeMap<String, u64>>>()?);
    Ok(metrics)
}

#[test]
fn bpftool_prints_field_names() -> Result<()> {
    let mut lab = web_lab(Xdp::Off)?;
    lab.agents[Node::A as usize].shrink_flow_table()?;
    lab.expect(&["client -> remote:80/tcp on open = far"])?;
    for (map, field) in [
        ("frontends", "/key/port/number"),
        ("backend_slots", "/value/address/octets"),
        ("policy_rules", "/value/after/mark"),
        ("flow_table", "/value/flows/0/reply/tuple/source_port"),
    ] {
        let entries = lab.agent(Node::A).dump(map)?;
        assert!(entries.first().is_some_and(|entry| entry.pointer(field).is_some()), "{map}: {entries:?}");
    }
    Ok(())
}

#[test]
fn each_drop_is_counted_under_its_reason() -> Result<()> {
    let mut lab = web_lab(Xdp::Native)?;
    lab.play(
        "{services: {empty: {type: NodePort}},
          policies: {no-egress: {podSelector: {matchLabels: {name: client}}, policyTypes: [Egress]}}}",
    )?;
    for (line, reason) in [
        ("stranger -> local:80/udp = dropped", "policy_ingress"),
        ("client -> local:80/udp = dropped", "policy_egress"),
        ("stranger -> empty:80/udp = refused", "no_backend"),
        ("outside -> empty@node-a:80/udp = refused", "no_backend"),
    ] {
        let drops = |lab: &Lab| lab.agent(Node::A).metrics()?.by("reason", "tidegate_drops_total");
        let mut expected = drops(&lab)?;
        *expected.entry(reason.into()).or_default() += Family::ALL.len() as u64;
        lab.expect(&[line])?;
        assert_eq!(drops(&lab)?, expected, "{line}");
    }
    Ok(())
}
