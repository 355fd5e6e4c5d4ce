//! The answer to `services`.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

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
