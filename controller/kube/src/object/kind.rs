//! The kinds that are read, and how an object is named.

use std::fmt;

use tidegate_core::model::{Event, Name, PolicyKind};

use crate::protobuf::schema::{self, Schema};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Namespace,
    /// This node's own object.
    Node,
    /// Any Node object, this node's too, as a peer of cluster policies.
    PeerNode,
    Pod,
    NetworkPolicy,
    ClusterNetworkPolicy,
    AdminNetworkPolicy,
    BaselineAdminNetworkPolicy,
    EndpointSlice,
    Service,
    Deployment,
    StatefulSet,
    DaemonSet,
    ReplicaSet,
    ReplicationController,
    Job,
    CronJob,
}

impl Kind {
    /// What an agent always follows.
    pub const FOLLOWED: [Self; 9] = [
        Self::Namespace,
        Self::Node,
        Self::Pod,
        Self::NetworkPolicy,
        Self::ClusterNetworkPolicy,
        Self::AdminNetworkPolicy,
        Self::BaselineAdminNetworkPolicy,
        Self::EndpointSlice,
        Self::Service,
    ];
    pub const WORKLOADS: [Self; 7] = [
        Self::Deployment,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::ReplicaSet,
        Self::ReplicationController,
        Self::Job,
        Self::CronJob,
    ];
    pub const POLICY_GROUP: &str = "policy.networking.k8s.io";

    /// The kind, its resource, and its short name.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Namespace => ["Namespace", "namespaces", "ns"],
            Self::Node | Self::PeerNode => ["Node", "nodes", "no"],
            Self::Pod => ["Pod", "pods", "po"],
            Self::NetworkPolicy => ["NetworkPolicy", "networkpolicies", "netpol"],
            Self::ClusterNetworkPolicy => ["ClusterNetworkPolicy", "clusternetworkpolicies", "cnp"],
            Self::AdminNetworkPolicy => ["AdminNetworkPolicy", "adminnetworkpolicies", "anp"],
            Self::BaselineAdminNetworkPolicy => {
                ["BaselineAdminNetworkPolicy", "baselineadminnetworkpolicies", "banp"]
            }
            Self::EndpointSlice => ["EndpointSlice", "endpointslices", "endpointslice"],
            Self::Service => ["Service", "services", "svc"],
            Self::Deployment => ["Deployment", "deployments", "deploy"],
            Self::StatefulSet => ["StatefulSet", "statefulsets", "sts"],
            Self::DaemonSet => ["DaemonSet", "daemonsets", "ds"],
            Self::ReplicaSet => ["ReplicaSet", "replicasets", "rs"],
            Self::ReplicationController => ["ReplicationController", "replicationcontrollers", "rc"],
            Self::Job => ["Job", "jobs", "job"],
            Self::CronJob => ["CronJob", "cronjobs", "cj"],
        }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Self::FOLLOWED.into_iter().chain(Self::WORKLOADS)
    }

    /// By any name that kubectl takes.
    pub fn called(word: &str) -> Option<Self> {
        Self::all().find(|kind| kind.names().iter().any(|name| name.eq_ignore_ascii_case(word)))
    }

    pub fn name(self) -> &'static str {
        self.names()[0]
    }

    pub fn resource(self) -> &'static str {
        self.names()[1]
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::NetworkPolicy => "networking.k8s.io/v1",
            Self::ClusterNetworkPolicy => "policy.networking.k8s.io/v1alpha2",
            Self::AdminNetworkPolicy | Self::BaselineAdminNetworkPolicy => {
                "policy.networking.k8s.io/v1alpha1"
            }
            Self::EndpointSlice => "discovery.k8s.io/v1",
            Self::Deployment | Self::StatefulSet | Self::DaemonSet | Self::ReplicaSet => "apps/v1",
            Self::Job | Self::CronJob => "batch/v1",
            _ => "v1",
        }
    }

    /// For the kinds that are read as protobuf. A CRD has none, and a policy's checks read all of its JSON.
    pub(crate) fn schema(self) -> Option<Schema> {
        match self {
            Self::Namespace => Some(schema::NAMESPACE),
            Self::Node | Self::PeerNode => Some(schema::NODE),
            Self::Pod => Some(schema::POD),
            Self::EndpointSlice => Some(schema::ENDPOINT_SLICE),
            Self::Service => Some(schema::SERVICE),
            _ => None,
        }
    }

    /// These are the kinds that come from a CRD.
    pub fn cluster_policy(self) -> Option<PolicyKind> {
        match self {
            Self::ClusterNetworkPolicy => Some(PolicyKind::ClusterNetworkPolicy),
            Self::AdminNetworkPolicy => Some(PolicyKind::AdminNetworkPolicy),
            Self::BaselineAdminNetworkPolicy => Some(PolicyKind::BaselineAdminNetworkPolicy),
            _ => None,
        }
    }

    pub fn is_policy(self) -> bool {
        self == Self::NetworkPolicy || self.cluster_policy().is_some()
    }

    pub fn is_workload(self) -> bool {
        Self::WORKLOADS.contains(&self)
    }

    pub fn is_namespaced(self) -> bool {
        !matches!(self, Self::Namespace | Self::Node | Self::PeerNode) && self.cluster_policy().is_none()
    }
}

/// Which object. The namespace is empty for the kinds that have none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: Kind,
    pub name: Name,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        let namespace = match namespace {
            _ if !kind.is_namespaced() => "",
            "" => "default",
            given => given,
        };
        Self { kind, name: Name::new(namespace, name) }
    }

    /// `NAMESPACE/KIND/NAME` or `KIND/NAMESPACE/NAME`, or `KIND/NAME` as kubectl reads it.
    pub fn parse(text: &str) -> Option<Self> {
        let key = |kind, namespace: &str, name: &str| {
            let kind = Kind::called(kind).filter(|kind| kind.is_namespaced() || namespace.is_empty())?;
            (!name.is_empty()).then(|| Self::new(kind, namespace, name))
        };
        match text.split('/').collect::<Vec<_>>()[..] {
            [kind, name] => key(kind, "", name),
            [first, second, name] => key(second, first, name).or_else(|| key(first, second, name)),
            _ => None,
        }
    }

    /// The pod that stands for a workload is called `deployment/web`, which no real pod can be.
    pub fn name_in_model(&self) -> Name {
        if !self.kind.is_workload() {
            return self.name.clone();
        }
        Name::new(&self.name.namespace, &format!("{}/{}", self.kind.name().to_lowercase(), self.name.name))
    }

    pub fn removal(&self) -> Event {
        let name = self.name_in_model();
        if let Some(kind) = self.kind.cluster_policy() {
            return Event::ClusterPolicy(kind, name.name, None);
        }
        match self.kind {
            Kind::Namespace => Event::Namespace(name.name, None),
            Kind::Node => Event::Node(None),
            Kind::PeerNode => Event::PeerNode(name.name, None),
            Kind::NetworkPolicy => Event::NetworkPolicy(name, None),
            Kind::EndpointSlice => Event::EndpointSlice(name, None),
            Kind::Service => Event::Service(name, None),
            _ => Event::Pod(name, None),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind.is_namespaced() {
            write!(f, "{} {}", self.kind.name(), self.name)
        } else {
            write!(f, "{} {}", self.kind.name(), self.name.name)
        }
    }
}
