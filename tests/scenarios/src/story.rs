//! What a scenario file holds.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Transport};

use crate::check::{Check, split_transports};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Story {
    #[serde(default)]
    single_stack: bool,
    /// It shows one of the differences in docs/migrating-from-kube-proxy.md.
    #[serde(default)]
    unlike_kube_proxy: bool,
    pub(crate) steps: Vec<Step>,
}

impl Story {
    pub fn parse(yaml: &str) -> Result<Self> {
        let story: Self = from_yaml(yaml)?;
        ensure!(story.steps.last().is_some_and(|step| !step.expect.is_empty()), "it must end with `expect`");
        Ok(story)
    }

    /// kube-proxy enforces no policy.
    pub fn suits_kube_proxy(&self) -> bool {
        !self.unlike_kube_proxy && self.steps.iter().all(|step| step.policies.is_empty())
    }

    /// The families of the cluster, for each time that the story is played.
    pub(crate) fn stacks(&self) -> &'static [&'static [Family]] {
        if self.single_stack { &[&[Family::V4], &[Family::V6]] } else { &[&Family::ALL] }
    }
}

pub fn from_yaml<T: DeserializeOwned>(yaml: &str) -> Result<T> {
    serde_saphyr::from_str(yaml).map_err(|error| anyhow!("{error}"))
}

pub type Labels = BTreeMap<String, String>;

/// A change, and what must hold after it. `null` deletes an object.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    pub namespaces: BTreeMap<String, Labels>,
    pub outside: BTreeMap<String, Ipv4Addr>,
    pub pods: BTreeMap<String, Option<Pod>>,
    pub services: BTreeMap<String, Option<Service>>,
    pub slices: BTreeMap<String, Option<Slice>>,
    pub policies: BTreeMap<String, Option<Value>>,
    pub expect: Vec<Check>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Pod {
    #[serde(with = "NodeLetter")]
    pub node: Node,
    #[serde(default)]
    pub labels: Labels,
    /// Named TCP ports.
    #[serde(default)]
    pub ports: BTreeMap<String, u16>,
    #[serde(default)]
    pub host_network: bool,
    #[serde(default)]
    pub unready: bool,
    /// Its veth is gone, and its object is being deleted but still has the address.
    #[serde(default)]
    pub terminated: bool,
    /// The last part of its address, where that matters.
    pub number: Option<u8>,
}

#[derive(Deserialize)]
#[serde(remote = "Node", rename_all = "lowercase")]
enum NodeLetter {
    A,
    B,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Service {
    #[serde(rename = "type")]
    pub kind: String,
    pub ports: Vec<Ports>,
    /// Short for a slice with the Service's name.
    pub backends: Option<Vec<Backend>>,
    /// The last part of its load balancer address, where that matters.
    pub balancer: Option<u8>,
    pub ip_mode: Option<String>,
    pub external_ip: bool,
    pub headless: bool,
    pub source_ranges: Vec<String>,
    pub annotations: BTreeMap<String, String>,
    /// Lists the source ranges in this family alone: 4 or 6.
    pub range_family: Option<u8>,
    /// The Service has this family alone: 4 or 6.
    pub family: Option<u8>,
    pub labels: Labels,
    /// Further fields, as Kubernetes spells them.
    pub spec: BTreeMap<String, Value>,
}

impl Default for Service {
    fn default() -> Self {
        let ports = Ports { port: 80, target: 8080, transports: vec![Transport::Tcp, Transport::Udp] };
        Self {
            kind: "ClusterIP".into(),
            ports: vec![ports],
            backends: None,
            balancer: None,
            ip_mode: None,
            external_ip: false,
            headless: false,
            source_ranges: Vec::new(),
            annotations: BTreeMap::new(),
            range_family: None,
            family: None,
            labels: Labels::new(),
            spec: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slice {
    pub service: String,
    pub backends: Vec<Backend>,
    /// All of the Service's, unless given.
    pub ports: Option<Vec<Ports>>,
}

/// `PORT:TARGET[/tcp|/udp]`
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Ports {
    pub port: u16,
    pub target: u16,
    pub transports: Vec<Transport>,
}

impl TryFrom<String> for Ports {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let (ports, transports) = split_transports(&text)?;
        let (port, target) = ports.split_once(':').ok_or_else(|| anyhow!("{text} is not PORT:TARGET"))?;
        Ok(Self { port: port.parse()?, target: target.parse()?, transports })
    }
}

/// `HOST [unready|terminating|stopped] [for HINT...]`. A terminating one still serves, a stopped one does not.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Backend {
    pub host: String,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    /// Names of nodes and zones.
    pub hints: Vec<String>,
}

impl TryFrom<String> for Backend {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let (text, hints) = text.split_once(" for ").unwrap_or((&text, ""));
        let (host, state) = text.split_once(' ').unwrap_or((text, "ready"));
        let (serving, terminating) = match state {
            "ready" => (true, false),
            "unready" => (false, false),
            "terminating" => (true, true),
            "stopped" => (false, true),
            _ => bail!("{state} is not an endpoint's state"),
        };
        let hints = hints.split_whitespace().map(String::from).collect();
        Ok(Self { host: host.into(), ready: serving && !terminating, serving, terminating, hints })
    }
}
