//! The answer to `services`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use tidegate_core::{Algorithm, Forwarding};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    pub service: String,
    pub kind: String,
    /// `0.0.0.0` or `::` for a NodePort.
    pub address: IpAddr,
    pub port: u16,
    pub protocol: String,
    pub backends: Vec<SocketAddr>,
    /// Those for pods, where they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub internal_backends: Option<Vec<SocketAddr>>,
    /// Whether Maglev balances outside clients.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub maglev: bool,
    /// Why the frontend is not served.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// A frontend, with what later releases say of it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Served {
    #[serde(flatten)]
    pub frontend: Frontend,
    /// For the clients that Maglev does not balance. `None` for random.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub algorithm: Option<Algorithm>,
    /// `None` for SNAT, and where there is no need of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forwarding: Option<Forwarding>,
    /// The open ones that this node has balanced, by any frontend of the Service's port.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub connections: BTreeMap<SocketAddr, u64>,
}

impl From<Frontend> for Served {
    fn from(frontend: Frontend) -> Self {
        Self { frontend, algorithm: None, forwarding: None, connections: BTreeMap::new() }
    }
}
