//! The settings that an engine starts with.

use ipnet::IpNet;

use crate::model::{Selector, Text};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub node_name: Text,
    /// The ranges that pods get their addresses from.
    pub cluster_cidrs: Vec<IpNet>,
    pub masquerade_all: bool,
    /// Use Maglev for every frontend but ClusterIPs, unless the Service says otherwise.
    pub maglev: bool,
    pub local_detection: LocalDetection,
    /// Every policy counts as audited.
    pub audit: bool,
    /// The pods that may send from any address: those in the namespace that match the selector.
    pub any_source: Vec<(Text, Selector)>,
}

/// How to tell a pod from an outside client, which is masqueraded on its way to a ClusterIP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LocalDetection {
    /// By [`Config::cluster_cidrs`].
    #[default]
    ClusterCidr,
    /// By the pod ranges of this node's object.
    NodeCidr,
    /// By whether the packet came from a pod's veth.
    PodInterface,
}
