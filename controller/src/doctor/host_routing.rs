//! Whether the node relies on rules that host-routed connections would skip, and whether any would be.

use anyhow::Result;
use ipnet::IpNet;
use tidegate_common::{Address, Family};
use tidegate_datapath::host::{Topology, conntrack, firewall};
use tidegate_kube::printable;

use super::{Finding, Level};
use crate::config::Options;
use crate::config::proxy::DetectLocal;

/// These chains never stop a connection from one pod's address to another's.
const HARMLESS: [&str; 4] =
    ["KUBE-FORWARD", "KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-FIREWALL"];

pub fn examine(options: &Options, topology: &Topology) -> Result<Finding> {
    let (tables, proxy) = (firewall::all_tables()?, &options.proxy);
    let unused = |why: &str, remedy| {
        Ok(Finding::new(Level::Warn, format!("no connection skips the stack, since {why}"), remedy))
    };
    if let Some(agent) = firewall::policy_agent()? {
        return unused(
            &format!("{agent} filters pods' traffic there"),
            "turn its policy off and remove its rules",
        );
    }
    if let Some(device) = topology.unhooked.first() {
        return unused(&format!("replies may arrive on {device}"), "name it with --uplink");
    }
    let is_routed_by_mark = |range: &IpNet| topology.routing.selects_by_fwmark(Family::of(range.addr()));
    if !proxy.cluster_cidrs.is_empty() && proxy.cluster_cidrs.iter().all(is_routed_by_mark) {
        return unused("a routing rule selects by mark", "leave --host-routing off on this node");
    }
    if proxy.cluster_cidrs.is_empty() && proxy.detect_local != DetectLocal::NodeCidr {
        return unused("the pod range is not known", "set --cluster-cidr");
    }

    let mut skipped = Vec::new();
    for table in tables.iter().filter(|table| table.name != "kube-proxy") {
        let chains =
            Vec::from_iter(table.filters_of_forwarded().into_iter().filter(|it| !HARMLESS.contains(it)));
        if !chains.is_empty() {
            skipped.push(
                printable(&format!("the filters in {} of {}", chains.join(", "), table.place)).to_string(),
            );
        }
    }
    let (is_pods, mut is_masqueraded) =
        (|it: Address| proxy.cluster_cidrs.iter().any(|range| range.contains(&it.ip())), false);
    conntrack::visit(|it| {
        let asked = it.original;
        is_masqueraded |= it.translated.source != asked.source
            && !topology.node_addresses.contains(&asked.source.ip())
            && !topology.node_addresses.contains(&asked.destination.ip())
            && is_pods(asked.source)
            && is_pods(asked.destination);
    })?;
    skipped.extend(is_masqueraded.then(|| "the rule that masquerades connections between pods now".into()));
    skipped.extend(
        (options.settings().egress_mark != 0).then(|| "the rules that read --policy-mark-bits".into()),
    );
    Ok(match skipped.is_empty() {
        true => Finding::ok("no rule was found that connections between pods depend on"),
        false => Finding::new(
            Level::Warn,
            format!("connections between pods skip {}", skipped.join("; ")),
            "if those must see them, leave --host-routing off, or say the same in network policy",
        ),
    })
}
