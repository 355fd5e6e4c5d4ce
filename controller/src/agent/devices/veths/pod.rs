//! What a note keeps of a Pod: all that policy needs.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tidegate_core::model::{Name, NamedPort, Pod, Protocol};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct NotedPod {
    namespace: String,
    name: String,
    /// As [`Pod::uid`].
    pub uid: Option<Box<str>>,
    labels: BTreeMap<String, String>,
    addresses: Vec<IpAddr>,
    /// Each with its name and its protocol's number.
    ports: Vec<(String, u8, u16)>,
    /// As [`Pod::owner`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<(String, String)>,
}

impl NotedPod {
    pub fn of(name: &Name, pod: &Pod) -> Self {
        Self {
            namespace: name.namespace.to_string(),
            name: name.name.to_string(),
            uid: pod.uid.clone(),
            labels: pod.labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            addresses: pod.addresses.clone(),
            owner: pod.owner().map(|(kind, name)| (kind.into(), name.into())),
            ports: pod.ports.iter().map(|it| (it.name.to_string(), it.protocol as u8, it.port)).collect(),
        }
    }

    pub fn in_model(&self) -> (Name, Pod) {
        let port = |(name, number, port): &(String, u8, u16)| {
            let protocol = Protocol::from_number(*number)?;
            Some(NamedPort { name: name.into(), protocol, port: *port })
        };
        let mut pod = Pod {
            uid: self.uid.clone(),
            labels: self.labels.clone().into_iter().collect(),
            addresses: self.addresses.clone(),
            ports: self.ports.iter().filter_map(port).collect(),
            ..Pod::default()
        };
        if let Some((kind, name)) = &self.owner {
            pod.set_owner(kind, name);
        }
        (Name::new(&self.namespace, &self.name), pod)
    }
}
