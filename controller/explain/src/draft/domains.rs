//! Allows a workload's domain names. A NetworkPolicy cannot, so these are ClusterNetworkPolicies.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;

use super::needs::{DomainPorts, Port};
use super::selectors::Selector;
use super::yaml::{LabelSelector, Metadata, Object, Text};

/// The API's limit on rules, and on the names and the ports of each.
const MOST_ITEMS: usize = 25;
/// The last of the Admin tier, so that an administrator's `Deny` comes first.
const PRIORITY: u32 = 1000;

/// One document for each policy. `name` is unique in the namespace.
pub(super) fn to_yaml(
    (namespace, name): (&str, &str),
    selector: &Selector,
    domains: &DomainPorts,
    audit: bool,
) -> Result<Vec<String>> {
    let mut by_ports = BTreeMap::<&BTreeSet<Port>, Vec<&str>>::new();
    domains.iter().for_each(|(name, ports)| by_ports.entry(ports).or_default().push(name));
    let mut rules = Vec::new();
    for (ports, names) in by_ports {
        for ports in Vec::from_iter(ports).chunks(MOST_ITEMS) {
            rules.extend(names.chunks(MOST_ITEMS).map(|names| Rule::new(names, ports)));
        }
    }
    let document = |(place, egress)| {
        let name =
            if place == 0 { format!("{name}.{namespace}") } else { format!("{name}.{namespace}.{place}") };
        let pods = Pods {
            namespace_selector: LabelSelector::of_namespace(namespace),
            pod_selector: LabelSelector::of(selector),
        };
        Ok(serde_saphyr::to_string(&Object {
            api_version: "policy.networking.k8s.io/v1alpha2",
            kind: "ClusterNetworkPolicy",
            metadata: Metadata::new(None, &name, audit),
            spec: Spec { tier: "Admin", priority: PRIORITY, subject: Subject { pods }, egress },
        })?)
    };
    rules.chunks(MOST_ITEMS).enumerate().map(document).collect()
}

#[derive(Serialize)]
struct Spec<'a> {
    tier: &'a str,
    priority: u32,
    subject: Subject<'a>,
    egress: &'a [Rule<'a>],
}

#[derive(Serialize)]
struct Subject<'a> {
    pods: Pods<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Pods<'a> {
    namespace_selector: LabelSelector<'a>,
    pod_selector: LabelSelector<'a>,
}

#[derive(Serialize)]
struct Rule<'a> {
    action: &'a str,
    to: [Peer<'a>; 1],
    /// Each is keyed by its protocol.
    protocols: Vec<BTreeMap<String, Transport>>,
}

impl<'a> Rule<'a> {
    fn new(names: &[&'a str], ports: &[&Port]) -> Self {
        let protocol = |&&Port { number, protocol }: &&Port| {
            [(protocol.as_str().to_lowercase(), Transport { destination_port: Number { number } })].into()
        };
        let to = [Peer { domain_names: names.iter().map(|name| Text(name)).collect() }];
        Self { action: "Accept", to, protocols: ports.iter().map(protocol).collect() }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Peer<'a> {
    domain_names: Vec<Text<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Transport {
    destination_port: Number,
}

#[derive(Serialize)]
struct Number {
    number: u16,
}
