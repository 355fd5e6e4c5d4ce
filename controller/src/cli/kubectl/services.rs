//! `kubectl tidegate services`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use tidegate_api::services::Served;

use super::agent::Agent;
use super::fleet::{Fleet, is_in};
use super::report::Output;
use crate::cli::output::Table;
use crate::cli::services::{HEADER, cells};

/// JSON has them all.
const SHOWN_NODES: usize = 5;

/// A frontend as some nodes have it.
#[derive(Serialize)]
struct Variant<'a> {
    #[serde(flatten)]
    frontend: Served,
    nodes: Vec<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Merged<'a> {
    /// As most nodes have it.
    #[serde(flatten)]
    frontend: Served,
    differences: Vec<Variant<'a>>,
    missing_on: Vec<&'a str>,
}

/// By Service, kind, address, port and protocol.
#[derive(Default)]
struct Variants<'a>(BTreeMap<(String, String, IpAddr, u16, String), Vec<Variant<'a>>>);

pub(super) async fn run(fleet: &Fleet, output: Output) -> Result<ExitCode> {
    let (namespaces, mut variants) = (fleet.namespaces(), Variants::default());
    let ask = async |agent: &Agent| agent.run::<Vec<Served>>(&["services"]).await;
    let take = |node, frontends: Vec<Served>| {
        frontends
            .into_iter()
            .filter(|it| is_in(&namespaces, &it.frontend.service))
            .for_each(|it| variants.add(node, it));
    };
    let coverage = fleet.gather(&ask, take).await?;
    let merged = variants.merge(coverage.answered());
    coverage.conclude(coverage.print(output, &json!({"frontends": merged}), || table(&merged)))
}

impl<'a> Variants<'a> {
    /// The connections of nodes that agree are added up.
    fn add(&mut self, node: &'a str, mut served: Served) {
        let new = &mut served.frontend;
        // Their order in the maps depends on each node's past.
        new.backends.sort();
        new.internal_backends.iter_mut().for_each(|backends| backends.sort());
        let key = (new.service.clone(), new.kind.clone(), new.address, new.port, new.protocol.clone());
        let variants = self.0.entry(key).or_default();
        fn traits(Served { frontend: it, algorithm, forwarding, .. }: &Served) -> impl PartialEq {
            (&it.backends, &it.internal_backends, it.maglev, &it.problem, algorithm, forwarding)
        }
        let Some(same) = variants.iter().position(|variant| traits(&variant.frontend) == traits(&served))
        else {
            return variants.push(Variant { frontend: served, nodes: vec![node] });
        };
        variants[same].nodes.push(node);
        for (backend, open) in served.connections {
            *variants[same].frontend.connections.entry(backend).or_default() += open;
        }
    }

    fn merge(self, answered: &'a BTreeSet<String>) -> Vec<Merged<'a>> {
        let merge = |mut variants: Vec<Variant<'a>>| {
            variants.iter_mut().for_each(|variant| variant.nodes.sort_unstable());
            variants.sort_by_key(|variant| (Reverse(variant.nodes.len()), variant.nodes[0]));
            let lacks_it = |node: &&str| variants.iter().all(|it| it.nodes.binary_search(node).is_err());
            let missing_on = answered.iter().map(String::as_str).filter(lacks_it).collect();
            Merged { frontend: variants.remove(0).frontend, differences: variants, missing_on }
        };
        self.0.into_values().map(merge).collect()
    }
}

fn table(merged: &[Merged]) -> Table {
    let mut table = Table::new(HEADER.into_iter().chain(["NODES"]));
    for Merged { frontend, differences, missing_on } in merged {
        let differing = Vec::from_iter(differences.iter().flat_map(|variant| variant.nodes.clone()));
        let remarks = [("differs", &differing), ("missing", missing_on)].into_iter();
        let remarks = remarks.filter(|(_, nodes)| !nodes.is_empty());
        let remarks = Vec::from_iter(remarks.map(|(what, nodes)| format!("{what} on {}", list(nodes))));
        let nodes = if remarks.is_empty() { "same".into() } else { remarks.join("; ") };
        table.row(cells(frontend).into_iter().chain([nodes]));
    }
    table
}

fn list(nodes: &[&str]) -> String {
    match nodes.split_at_checked(SHOWN_NODES) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => nodes.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_majority_is_shown_and_the_other_nodes_are_named() {
        let (one, two) = ("10.0.0.1:80", "10.0.0.2:80");
        let mut variants = Variants::default();
        for (node, backends) in [("a", vec![one]), ("c", vec![two, one]), ("b", vec![one, two])] {
            let frontend = json!({
                "service": "shop/web", "kind": "ClusterIP", "address": "10.96.0.9", "port": 80, "protocol": "TCP",
                "backends": backends, "connections": {one: 2},
            });
            variants.add(node, serde_json::from_value(frontend).unwrap());
        }
        let answered = ["a", "b", "c", "d"].map(String::from).into();
        let text = table(&variants.merge(&answered)).to_string();
        assert_eq!(text.lines().count(), 2);
        assert!(text.ends_with(&format!("{one} (4 open) {two}  differs on a; missing on d\n")), "{text}");
    }
}
