//! What a container runtime tells a CNI plugin, and how the plugin fails.

use std::path::PathBuf;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;
use tidegate_api::sandbox::Sandbox;

use crate::config::DEFAULT_STATE_DIR;

pub const LATEST_VERSION: &str = "1.1.0";
/// Older ones have no chains.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", LATEST_VERSION];

/// The specification's own.
pub enum Code {
    Version = 1,
    Environment = 4,
    Io = 5,
    Undecodable = 6,
    Config = 7,
    TryAgain = 11,
    Unavailable = 50,
}

pub struct Failure(pub Code, pub String);

#[derive(Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    cni_version: String,
    prev_result: Option<Previous>,
    pub state_dir: PathBuf,
    pub timeout_seconds: u16,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cni_version: String::new(),
            prev_result: None,
            state_dir: DEFAULT_STATE_DIR.into(),
            timeout_seconds: 30,
        }
    }
}

/// What the plugins before this one have made.
#[derive(Deserialize)]
struct Previous {
    interfaces: Option<Vec<Interface>>,
    ips: Option<Vec<Ip>>,
}

#[derive(Deserialize)]
struct Interface {
    name: String,
    /// Empty for one on the node.
    #[serde(default)]
    sandbox: String,
}

#[derive(Deserialize)]
struct Ip {
    address: IpNet,
}

impl Config {
    pub fn read(json: &Value) -> Result<Self, Failure> {
        let config: Self = serde_path_to_error::deserialize(json)
            .map_err(|error| Failure(Code::Config, error.to_string()))?;
        if !VERSIONS.contains(&config.cni_version.as_str()) {
            let message =
                format!("cniVersion: {:?} is not one of {}", config.cni_version, VERSIONS.join(", "));
            return Err(Failure(Code::Version, message));
        }
        Ok(config)
    }

    /// `None` for a container that is no Kubernetes pod. `arguments` are `KEY=VALUE;...`.
    pub fn sandbox(&self, arguments: &str) -> Result<Option<Sandbox>, Failure> {
        let invalid = |message: &str| Failure(Code::Config, message.into());
        let previous = self.prev_result.as_ref();
        let previous = previous.ok_or_else(|| {
            invalid("prevResult is missing: put tidegate after the plugin that connects the pod")
        })?;
        let argument = |key| {
            let mut pairs = arguments.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|&(name, value)| name == key && !value.is_empty()).map(|(_, value)| value.to_owned())
        };
        let Some((namespace, name)) = argument("K8S_POD_NAMESPACE").zip(argument("K8S_POD_NAME")) else {
            return Ok(None);
        };
        let mut addresses: Vec<_> = previous.ips.iter().flatten().map(|ip| ip.address.addr()).collect();
        // A Pod's status has the first of each family.
        addresses.sort_by_key(|address| address.is_ipv6());
        addresses.dedup_by_key(|address| address.is_ipv6());
        if addresses.is_empty() {
            return Err(invalid("prevResult.ips: the pod has no address"));
        }
        let on_node = previous.interfaces.iter().flatten().filter(|interface| interface.sandbox.is_empty());
        let interfaces = on_node.map(|interface| interface.name.clone()).collect();
        Ok(Some(Sandbox { namespace, name, uid: argument("K8S_POD_UID"), addresses, interfaces }))
    }
}
