//! Writes a policy as Kubernetes reads it.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Serialize, Serializer};
use serde_saphyr::DoubleQuoted;

use super::rules::{Peer, Rule};
use super::selectors::Selector;

const DRAFTED_LABEL: &str = "tidegate.io/drafted";
const AUDIT_ANNOTATION: &str = "tidegate.io/audit";
const NAMESPACE_LABEL: &str = "kubernetes.io/metadata.name";

pub(super) struct Policy<'a> {
    pub(super) namespace: &'a str,
    pub(super) name: &'a str,
    /// `None` selects the whole namespace.
    pub(super) selector: Option<&'a Selector<'a>>,
    pub(super) ingress: Vec<Rule<'a>>,
    pub(super) egress: Vec<Rule<'a>>,
}

impl<'a> Policy<'a> {
    pub(super) fn default_deny(namespace: &'a str, name: &'a str) -> Self {
        Self { namespace, name, selector: None, ingress: Vec::new(), egress: Vec::new() }
    }

    pub(super) fn to_yaml(&self, audit: bool) -> Result<String> {
        let metadata = Metadata::new(Some(self.namespace), self.name, audit);
        let spec = Spec {
            pod_selector: self.selector.map(LabelSelector::of).unwrap_or_default(),
            policy_types: ["Ingress", "Egress"],
            ingress: self.ingress.iter().map(|rule| self.rule(rule, Peers::From)).collect(),
            egress: self.egress.iter().map(|rule| self.rule(rule, Peers::To)).collect(),
        };
        let object = Object { api_version: "networking.k8s.io/v1", kind: "NetworkPolicy", metadata, spec };
        Ok(serde_saphyr::to_string(&object)?)
    }

    fn rule(&self, rule: &Rule<'a>, side: fn(Vec<PolicyPeer<'a>>) -> Peers<'a>) -> PolicyRule<'a> {
        let peer = |peer: &Peer<'a>| match *peer {
            Peer::Block(block) => {
                PolicyPeer::Block { ip_block: IpBlock { cidr: DoubleQuoted(block.to_string()) } }
            }
            Peer::Pods { namespace, selector } => PolicyPeer::Pods {
                namespace_selector: (namespace != self.namespace)
                    .then(|| LabelSelector::of_namespace(namespace)),
                pod_selector: LabelSelector::of(selector),
            },
        };
        let ports =
            rule.ports.iter().map(|it| PolicyPort { protocol: it.protocol.as_str(), port: it.number });
        PolicyRule { peers: side(rule.peers.iter().map(peer).collect()), ports: ports.collect() }
    }
}

/// Text from the cluster. It is quoted unless no reader of any YAML version can take it for anything but a string.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Text<'a>(pub &'a str);

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
        let is_plain = self.0.starts_with(|it: char| it.is_ascii_alphabetic())
            && self.0.chars().all(|it| it.is_ascii_alphanumeric() || "-_./".contains(it))
            && !KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(self.0));
        if is_plain { self.0.serialize(serializer) } else { DoubleQuoted(self.0).serialize(serializer) }
    }
}

type Map<'a> = BTreeMap<Text<'a>, Text<'a>>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Object<'a, S> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub metadata: Metadata<'a>,
    pub spec: S,
}

#[derive(Serialize)]
pub(super) struct Metadata<'a> {
    name: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<Text<'a>>,
    labels: Map<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    annotations: Option<Map<'a>>,
}

impl<'a> Metadata<'a> {
    pub(super) fn new(namespace: Option<&'a str>, name: &'a str, audit: bool) -> Self {
        let flag = |key| Map::from([(Text(key), Text("true"))]);
        let annotations = audit.then(|| flag(AUDIT_ANNOTATION));
        Self { name: Text(name), namespace: namespace.map(Text), labels: flag(DRAFTED_LABEL), annotations }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    pod_selector: LabelSelector<'a>,
    policy_types: [&'a str; 2],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ingress: Vec<PolicyRule<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    egress: Vec<PolicyRule<'a>>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LabelSelector<'a> {
    #[serde(skip_serializing_if = "Map::is_empty")]
    match_labels: Map<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<Requirement<'a>>,
}

impl<'a> LabelSelector<'a> {
    pub(super) fn of_namespace(namespace: &'a str) -> Self {
        Self { match_labels: [(Text(NAMESPACE_LABEL), Text(namespace))].into(), ..Self::default() }
    }

    pub(super) fn of(selector: &Selector<'a>) -> Self {
        let absent =
            selector.absent.iter().map(|key| Requirement { key: Text(key), operator: "DoesNotExist" });
        Self {
            match_labels: selector.labels.iter().map(|(key, value)| (Text(key), Text(value))).collect(),
            match_expressions: absent.collect(),
        }
    }
}

#[derive(Serialize)]
struct Requirement<'a> {
    key: Text<'a>,
    operator: &'a str,
}

#[derive(Serialize)]
struct PolicyRule<'a> {
    #[serde(flatten)]
    peers: Peers<'a>,
    ports: Vec<PolicyPort<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Peers<'a> {
    From(Vec<PolicyPeer<'a>>),
    To(Vec<PolicyPeer<'a>>),
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum PolicyPeer<'a> {
    Pods {
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace_selector: Option<LabelSelector<'a>>,
        pod_selector: LabelSelector<'a>,
    },
    Block {
        ip_block: IpBlock,
    },
}

#[derive(Serialize)]
struct IpBlock {
    cidr: DoubleQuoted<String>,
}

#[derive(Serialize)]
struct PolicyPort<'a> {
    protocol: &'a str,
    port: u16,
}
