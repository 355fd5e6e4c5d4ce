//! Outside servers that have names, in drafts and in graphs.

use tidegate_api::history::{Entry, History};
use tidegate_core::model::{Event, Peer};
use tidegate_explain::draft::{Draft, Settings};
use tidegate_kube::manifests;

use crate::histories::{allowed, app, block, history};

fn named(number: usize, port: &str, names: &[&str]) -> Vec<Entry> {
    let mut entries =
        allowed(&app("shop", "web"), &block(&format!("198.18.{}.{}/32", number / 256, number % 256)), port);
    entries[0].path.domains = names.iter().map(|name| name.parse().unwrap()).collect();
    entries
}

fn draft(history: &History, domain_names: bool) -> Draft {
    Draft::new(history, Settings { no_dns: true, domain_names, ..Settings::default() }).unwrap()
}

/// The names of each rule of each cluster policy, and the blocks of the others.
fn read(draft: &Draft) -> (Vec<Vec<Vec<String>>>, Vec<String>) {
    let loaded = manifests::parse("draft.yaml", draft.yaml.as_bytes(), "");
    assert!(loaded.problems.is_empty(), "{:?}", loaded.problems);
    let (mut names, mut blocks) = (Vec::new(), Vec::new());
    for event in loaded.events {
        match event {
            Event::ClusterPolicy(_, _, Some(policy)) => {
                let peers = policy.egress.iter().flat_map(|it| it.rule.peers.iter().flatten());
                names.push(
                    peers
                        .map(|it| it.domain_names().unwrap().iter().map(|it| it.to_string()).collect())
                        .collect(),
                );
            }
            Event::NetworkPolicy(_, Some(policy)) => {
                for peer in policy.egress.iter().flatten().flat_map(|it| it.peers.iter().flatten()) {
                    blocks.extend(if let Peer::Block { network, .. } = peer {
                        Some(network.to_string())
                    } else {
                        None
                    });
                }
            }
            _ => {}
        }
    }
    (names, blocks)
}

#[test]
fn a_draft_allows_the_names_that_the_api_takes_and_the_addresses_of_the_rest() {
    let history = history([
        named(1, "443/TCP", &["api.example.com"]),
        named(3, "443/TCP", &["api.example.com", "cdn.example.com"]),
        named(5, "5432/TCP", &["db.example.com", "x+y.test"]),
        named(7, "443/TCP", &["*.evil.test"]),
        named(9, "443/TCP", &["a'\"<b>.test"]),
        named(11, "443/TCP", &[]),
    ]);
    let (names, blocks) = read(&draft(&history, true));
    assert_eq!(names, [vec![vec!["api.example.com", "cdn.example.com"], vec!["db.example.com"]]]);
    assert_eq!(blocks, ["198.18.0.7/32", "198.18.0.9/32", "198.18.0.11/32"]);

    let warnings = draft(&history, true).warnings;
    assert!(warnings.iter().any(|it| it.contains("api.example.com, cdn.example.com share")), "{warnings:?}");

    let plain = draft(&history, false);
    assert_eq!((read(&plain).0.len(), read(&plain).1.len()), (0, 6));
    assert!(plain.warnings.iter().any(|it| it.contains("--domain-names")), "{:?}", plain.warnings);
}

#[test]
fn a_draft_keeps_to_the_apis_25_rules_and_names() {
    let history =
        history((0..700).map(|number| named(number, "443/TCP", &[&format!("n{number}.example.com")])));
    let (policies, _) = read(&draft(&history, true));
    assert_eq!(Vec::from_iter(policies.iter().map(Vec::len)), [25, 3]);
    assert!(policies.iter().flatten().all(|names| names.len() == 25));
}

#[test]
fn a_graph_has_one_node_for_all_the_addresses_of_a_name() {
    let history =
        history((0..20).map(|number| named(number, "443/TCP", &[["a.test", "<b>.test"][number % 2]])));
    let svg = tidegate_explain::graph::svg(&history, &[]);
    assert!(
        svg.contains("a.test 443/TCP: allowed, 100 connections") && svg.contains("&lt;b&gt;.test"),
        "{svg}"
    );
    assert!(!svg.contains("198.18.") && !svg.contains("<b>"));
}
