//! The fields of Kubernetes objects that the dataplane needs: typed, checked, defaults applied.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use ipnet::IpNet;
pub use smol_str::SmolStr as Text;
pub use tidegate_common::Family;
use tidegate_common::{Interface, InterfaceIndex, protocol};

pub use crate::domain::{BadDomainName, DomainName, DomainPattern};

/// One change. `None` removes the object.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Service(Name, Option<Service>),
    EndpointSlice(Name, Option<EndpointSlice>),
    Pod(Name, Option<Pod>),
    Namespace(Text, Option<Namespace>),
    NetworkPolicy(Name, Option<NetworkPolicy>),
    /// A policy of any kind that has no namespace.
    ClusterPolicy(PolicyKind, Text, Option<ClusterPolicy>),
    /// Any node, this one included, as a peer of cluster policies.
    PeerNode(Text, Option<PeerNode>),
    /// This node's own object.
    Node(Option<Node>),
    Interface(InterfaceIndex, Option<Interface>),
    /// An address that lies behind a pod's veth on this node.
    PodAddress(IpAddr, Option<InterfaceIndex>),
    /// Whether NodePorts answer on an address.
    NodeAddress(IpAddr, bool),
}

impl Event {
    pub fn object(&self) -> Object {
        let named = |kind, name: &Name| Object { kind, name: name.clone() };
        let global = |kind, name: &str| Object { kind, name: Name::new("", name) };
        match self {
            Self::Service(name, _) => named("Service", name),
            Self::EndpointSlice(name, _) => named("EndpointSlice", name),
            Self::Pod(name, _) => named("Pod", name),
            Self::NetworkPolicy(name, _) => named("NetworkPolicy", name),
            Self::Namespace(name, _) => global("Namespace", name),
            Self::ClusterPolicy(kind, name, _) => global(kind.as_str(), name),
            Self::PeerNode(name, _) => global("Node", name),
            Self::Node(_) => global("Node", ""),
            Self::Interface(index, _) => global("interface", &index.id.to_string()),
            Self::PodAddress(address, _) => global("pod address", &address.to_string()),
            Self::NodeAddress(address, _) => global("node address", &address.to_string()),
        }
    }

    /// The event that removes the same object.
    pub fn removal(&self) -> Self {
        match self {
            Self::Service(name, _) => Self::Service(name.clone(), None),
            Self::EndpointSlice(name, _) => Self::EndpointSlice(name.clone(), None),
            Self::Pod(name, _) => Self::Pod(name.clone(), None),
            Self::NetworkPolicy(name, _) => Self::NetworkPolicy(name.clone(), None),
            Self::Namespace(name, _) => Self::Namespace(name.clone(), None),
            Self::ClusterPolicy(kind, name, _) => Self::ClusterPolicy(*kind, name.clone(), None),
            Self::PeerNode(name, _) => Self::PeerNode(name.clone(), None),
            Self::Node(_) => Self::Node(None),
            Self::Interface(index, _) => Self::Interface(*index, None),
            Self::PodAddress(address, _) => Self::PodAddress(*address, None),
            Self::NodeAddress(address, _) => Self::NodeAddress(*address, false),
        }
    }
}

/// What an [`Event`] is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object {
    pub kind: &'static str,
    pub name: Name,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub namespace: Text,
    pub name: Text,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{}", self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// What a network device is to Tidegate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Uplink,
    Tunnel,
    Pod,
    Loopback,
}

impl Role {
    pub fn name(self) -> &'static str {
        ["uplink", "tunnel", "pod", "loopback"][self as usize]
    }
}

/// How the API server's flow control classifies the agent's requests. Each field is a name, or a UID if the name is not known.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FlowControlClass {
    pub flow_schema: String,
    pub priority_level: String,
}

/// Seconds since 1970, or 0 if the object does not say.
pub type Timestamp = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Protocol {
    Tcp = protocol::TCP,
    Udp = protocol::UDP,
    Sctp = protocol::SCTP,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&known| known as u8 == number)
    }

    /// The reverse of [`Self::as_str`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.as_str() == name)
    }

    /// The spelling of the Kubernetes API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A Service to balance. Headless and ExternalName ones, and those of another proxy, never get here.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    pub created: Timestamp,
    /// The families that the Service has. Addresses of any other are ignored.
    pub families: Vec<Family>,
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    /// Those in `VIP` mode.
    pub load_balancer_ips: Vec<IpAddr>,
    /// Read them by [`Self::client_ranges`].
    pub source_ranges: Vec<IpNet>,
    pub ports: Vec<ServicePort>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    pub affinity_seconds: Option<u32>,
    pub health_check_node_port: Option<u16>,
    /// Whether Maglev balances outside clients. `None` leaves that to [`crate::Config::maglev`].
    pub maglev: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub name: Text,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

/// An IPv4 or IPv6 slice that belongs to a Service.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointSlice {
    /// In the slice's own namespace.
    pub service: Text,
    pub ports: Vec<NamedPort>,
    pub endpoints: Vec<Endpoint>,
    pub trigger: Option<Trigger>,
}

/// When the change to a pod or Service happened that a slice's last update follows from. For metrics only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trigger {
    pub family: Family,
    pub time: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamedPort {
    pub name: Text,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    /// Empty if the slice does not say.
    pub node: Text,
    pub hints: Option<Box<Hints>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints {
    pub zones: Vec<Text>,
    pub nodes: Vec<Text>,
}

/// A pod that holds addresses of its own, or is starting on this node and has none yet. `hostNetwork` pods
/// and finished ones never get here.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    /// Kept only for a pod on this node. Empty if its manifest has none.
    pub uid: Option<Box<str>>,
    pub created: Timestamp,
    pub terminating: bool,
    pub labels: Labels,
    /// At most one of each family.
    pub addresses: Vec<IpAddr>,
    /// The container ports that have a name.
    pub ports: Vec<NamedPort>,
}

impl Pod {
    /// The kind and name of the workload that it belongs to, such as a Deployment. `None` for a pod with no controller.
    pub fn owner(&self) -> Option<(&str, &str)> {
        self.labels.get(Labels::OWNER)?.split_once('/')
    }

    /// Released callers build this struct, so it can gain no field. The owner is a label that no selector can name.
    pub fn set_owner(&mut self, kind: &str, name: &str) {
        let owner = (Labels::OWNER.into(), smol_str::format_smolstr!("{kind}/{name}"));
        self.labels = self.labels.0.iter().cloned().chain([owner]).collect();
    }
}

/// A namespace without an object has the one label [`Namespace::NAME_LABEL`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Namespace {
    /// They include [`Namespace::NAME_LABEL`].
    pub labels: Labels,
}

impl Namespace {
    pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub zone: Option<Text>,
    /// Internal addresses first, then external ones.
    pub addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    /// It is being deleted, or the cluster autoscaler is about to delete it.
    pub leaving: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkPolicy {
    pub pods: Selector,
    /// `None` if `policyTypes` leaves the direction out.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
    /// What it would drop is reported, and not dropped.
    pub audited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PolicyKind {
    ClusterNetworkPolicy,
    AdminNetworkPolicy,
    NetworkPolicy,
    BaselineAdminNetworkPolicy,
}

impl PolicyKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ClusterNetworkPolicy => "ClusterNetworkPolicy",
            Self::AdminNetworkPolicy => "AdminNetworkPolicy",
            Self::NetworkPolicy => "NetworkPolicy",
            Self::BaselineAdminNetworkPolicy => "BaselineAdminNetworkPolicy",
        }
    }
}

/// Within a tier, policies are tried by priority, then by [`PolicyKind`], then by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterPolicy {
    pub tier: Tier,
    /// The lowest comes first. A BaselineAdminNetworkPolicy, which has none, gets `i32::MAX`.
    pub priority: i32,
    pub namespaces: Selector,
    pub pods: Selector,
    pub ingress: Vec<OrderedRule>,
    pub egress: Vec<OrderedRule>,
    pub audited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// Decides before NetworkPolicies.
    #[default]
    Admin,
    /// Decides after them, for a pod that none isolates.
    Baseline,
}

impl Tier {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "Admin",
            Self::Baseline => "Baseline",
        }
    }
}

/// The first that matches decides. In its [`Peer::Pods`], `namespaces` is never `None`.
#[derive(Clone, Debug, PartialEq)]
pub struct OrderedRule {
    /// Empty if it has none.
    pub name: Text,
    pub action: Action,
    pub rule: Rule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Allow,
    Deny,
    /// Skips the rest of the tier.
    Pass,
}

impl Action {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "Allow",
            Self::Deny => "Deny",
            Self::Pass => "Pass",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PeerNode {
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const ALL: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn opposite(self) -> Self {
        match self {
            Self::Ingress => Self::Egress,
            Self::Egress => Self::Ingress,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }
}

/// `None` matches everything. An empty list matches nothing: it is what is left of an unreadable rule.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    pub peers: Option<Vec<Peer>>,
    pub ports: Option<Vec<RulePort>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    /// With no `namespaces`, the policy's own.
    Pods { namespaces: Option<Selector>, pods: Selector },
    /// Host bits are zero.
    Block { network: IpNet, except: Vec<IpNet> },
    /// Every address of the nodes that it selects. [`Self::of_domain_names`] makes one that selects none.
    Nodes(Selector),
}

impl Peer {
    const DOMAIN_NAME: &str = "domain name";

    /// A `domainNames` peer, which counts only in an Admin rule that allows egress. Released callers match this enum,
    /// so it can gain no variant. The names are the values of a label that no node can have.
    pub fn of_domain_names(patterns: impl IntoIterator<Item = DomainPattern>) -> Self {
        let operator = Operator::In(patterns.into_iter().map(|pattern| pattern.as_str().into()).collect());
        Self::Nodes(Selector(vec![Requirement { key: Self::DOMAIN_NAME.into(), operator }]))
    }

    /// The text of each [`DomainPattern`]. `None` for another kind of peer.
    pub fn domain_names(&self) -> Option<&[Text]> {
        let Self::Nodes(Selector(requirements)) = self else { return None };
        match &requirements[..] {
            [Requirement { key, operator: Operator::In(names) }] if key == Self::DOMAIN_NAME => Some(names),
            _ => None,
        }
    }

    /// `None` for another kind of peer.
    pub fn nodes(&self) -> Option<&Selector> {
        if let Self::Nodes(nodes) = self {
            Some(nodes).filter(|_| self.domain_names().is_none())
        } else {
            None
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum RulePort {
    /// A port entry with no number is `0..=65535`.
    Range(Protocol, RangeInclusive<u16>),
    Named(Protocol, Text),
}

/// Sorted by key. Clones share their memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels(Arc<[(Text, Text)]>);

impl Labels {
    const OWNER: &str = "owner workload";

    pub fn get(&self, key: &str) -> Option<&Text> {
        self.0.binary_search_by(|(other, _)| other.as_str().cmp(key)).ok().map(|found| &self.0[found].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Text, Text)> {
        self.0.iter().filter(|(key, _)| key != Self::OWNER)
    }
}

/// Of two values for a key, the last stays.
impl<K: Into<Text>, V: Into<Text>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let sorted: std::collections::BTreeMap<Text, Text> =
            pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        Self(sorted.into_iter().collect())
    }
}

/// Every requirement must hold, so an empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    pub key: Text,
    pub operator: Operator,
}

/// A `matchLabels` entry is an `In` with one value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    In(Vec<Text>),
    NotIn(Vec<Text>),
    Exists,
    DoesNotExist,
}
