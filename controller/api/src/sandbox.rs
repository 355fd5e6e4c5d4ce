//! What the CNI plugin tells the agent of a starting pod.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tidegate_core::model::Name;

/// What the container runtime says of a pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
    pub addresses: Vec<IpAddr>,
    /// Those on the node that the CNI made or used.
    pub interfaces: Vec<String>,
}

impl Sandbox {
    pub fn pod(&self) -> Name {
        Name::new(&self.namespace, &self.name)
    }
}
