//! Connections that are older than the agent. `differential/older.rs` has those that kube-proxy translated.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytemuck::pod_read_unaligned;
use tidegate::bpf::RawMap;
use tidegate_common::FlowKey;
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Outcome, SILENCE, TIMEOUT, Transport, UPLINK, eventually};
use tidegate_scenarios::{Kept, Lab};

use super::{expect_on, lab_with_netfilter, remove_tidegate, start};

/// Each denied connection would be allowed if its server were the client.
const ISOLATED: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  near: {node: a}
  far: {node: b}
services:
  web: {backends: [far]}
policies:
  client:
    podSelector: {matchLabels: {name: client}}
    policyTypes: [Ingress, Egress]
    egress: [{ports: [{port: 80}, {port: 80, protocol: UDP}, {port: 8080, protocol: UDP}]}]
  near:
    podSelector: {matchLabels: {name: near}}
    policyTypes: [Ingress, Egress]
    ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [stranger]}}]}]
    egress: [{to: [{ipBlock: {cidr: stranger}}]}]
";

#[test]
fn an_isolated_pods_connections_are_judged_as_they_were_opened() -> Result<()> {
    let mut lab = lab_with_netfilter(ISOLATED)?;
    remove_tidegate(&mut lab.agents[0])?;
    let connections = [
        ("client -> near:80", "near", "near"),
        ("client -> far:80", "far", "far"),
        ("client -> outside:80", "outside from node-a", "outside"),
        ("far -> near:80", "near", "near"),
        ("outside -> near:80", "near", "near"),
        ("stranger -> near:80", "near", "dropped"),
    ];
    for (path, before, _) in connections {
        expect_on(&mut lab, "asks", &[path], before)?;
        expect_on(&mut lab, "hears", &[path], before)?;
    }
    // With no proxy at all. netfilter remembers that nobody translated it.
    let mut unserved = Vec::new();
    for family in Family::ALL {
        let flow = lab.host("client")?.open(Transport::Udp, None, lab.target("web", 80, family)?)?;
        assert_eq!(flow.ask(SILENCE)?, Outcome::Silence);
        unserved.push(flow);
    }

    start(&mut lab.agents[0])?;
    for (path, _, after) in connections {
        expect_on(&mut lab, "asks", &[path], after)?;
        expect_on(&mut lab, "hears", &[path.replace("->", "<-")], after)?;
    }
    for flow in unserved {
        let answer = flow.ask(TIMEOUT)?.answer().context("netfilter's entry hides the Service")?;
        assert_eq!(answer.server, "far");
    }
    Ok(())
}

#[test]
fn they_are_listed_at_the_first_hooks_alone_and_until_netfilter_forgets_them() -> Result<()> {
    let mut lab = lab_with_netfilter("pods: {client: {node: a}, near: {node: a}, far: {node: b}}")?;
    let node = lab.host("node-a")?.netns.clone();
    let confined = confine(&lab)?;
    remove_tidegate(&mut lab.agents[0])?;
    lab.agents[0].binary = confined;
    let mut older = Kept::open_all(&lab, &["client -> far:80"])?;

    // An agent that ends after its first hooks, and before the pods have theirs.
    lab.cluster.occupy_xdp(Node::A, UPLINK)?;
    let refusal = start(&mut lab.agents[0]).err().context("the agent took an XDP hook that is in use")?;
    ensure!(format!("{refusal:#}").contains("--xdp native cannot be had"), refusal);
    node.ip(&format!("link set {UPLINK} xdpdrv off"))?;
    older.extend(Kept::open_all(&lab, &["client -> near:80"])?);
    start(&mut lab.agents[0])?;
    expect_listed(&lab, &older, &[])?;

    let younger = Kept::open_all(&lab, &["client -> far:80"])?;
    lab.agents[0].flags.push("--check-period=100ms".into());
    start(&mut lab.agents[0])?;
    expect_listed(&lab, &older, &younger)?;
    assert!(has_datagrams(&lab)?);

    let (mut streams, flows): (Vec<_>, Vec<_>) =
        older.into_iter().partition(|kept| kept.transport == Transport::Tcp);
    let closed = streams.pop().context("there is no TCP connection")?.answer.peer.port();
    eventually(|| {
        ensure!(!listed(&lab)?.contains(&closed), "a closed connection is still listed");
        Ok(())
    })?;
    expect_listed(&lab, &flows, &[])?;
    // A flow takes on a new timeout with its next packet.
    for key in ["udp_timeout", "udp_timeout_stream"] {
        node.sysctl(&format!("net.netfilter.nf_conntrack_{key}"), "1")?;
    }
    flows.iter().try_for_each(Kept::expect_same_answer)?;
    eventually(|| {
        expect_listed(&lab, &streams, &flows)?;
        ensure!(!has_datagrams(&lab)?, "older_kinds still has datagrams");
        Ok(())
    })
}

/// The agent with the chart's capabilities, and one to reach the lab's bpffs by way of /proc.
fn confine(lab: &Lab) -> Result<PathBuf> {
    let (script, binary) = (lab.cluster.folder().join("confined"), lab.agent(Node::A).binary.display());
    let capabilities = "-all,+bpf,+net_admin,+net_broadcast,+perfmon,+sys_ptrace";
    fs::write(&script, format!("#!/bin/sh\nexec setpriv --bounding-set={capabilities} '{binary}' \"$@\"\n"))?;
    fs::set_permissions(&script, Permissions::from_mode(0o755))?;
    Ok(script)
}

/// The clients' ports, of which the lab gives none twice.
fn listed(lab: &Lab) -> Result<BTreeSet<u16>> {
    let mut ports = BTreeSet::new();
    let map = RawMap::open(&lab.agent(Node::A).pin_dir.join("older_flows"))?;
    map.visit(|key, _| _ = ports.insert(pod_read_unaligned::<FlowKey>(key).tuple.source_port.number))?;
    Ok(ports)
}

fn expect_listed(lab: &Lab, present: &[Kept], absent: &[Kept]) -> Result<()> {
    let listed = listed(lab)?;
    for (connections, is_due) in [(present, true), (absent, false)] {
        for kept in connections {
            ensure!(listed.contains(&kept.answer.peer.port()) == is_due, "{kept}: listed is not {is_due}");
        }
    }
    Ok(())
}

fn has_datagrams(lab: &Lab) -> Result<bool> {
    let map = RawMap::open(&lab.agent(Node::A).pin_dir.join("older_kinds"))?;
    let kinds: u32 = bytemuck::pod_read_unaligned(&map.get(&[0; 4])?.context("the array is empty")?);
    Ok(kinds & tidegate_common::older::DATAGRAMS != 0)
}
