//! Runs the reference CNI plugins, as a container runtime does.

use std::env;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_common::Family;

use crate::address::{Node, in_family};
use crate::process::output_for;
use crate::{Netns, Network, UPLINK};

/// `$CNI_PATH`, or where packages put the plugins.
fn plugin_folder() -> Result<PathBuf> {
    let named =
        env::var_os("CNI_PATH").unwrap_or_else(|| "/usr/lib/cni:/usr/libexec/cni:/opt/cni/bin".into());
    let found = env::split_paths(&named).find(|folder| folder.join("portmap").exists());
    found.context("there are no CNI plugins: install containernetworking-plugins, or set CNI_PATH")
}

/// A pod's place on the network. Dropping it runs `DEL`.
pub(crate) struct Attachment {
    node: Arc<Netns>,
    pod: Arc<Netns>,
    container: String,
    config: Value,
    pub result: Value,
}

impl Attachment {
    /// Runs `ADD`. The address leases are kept in `folder`.
    pub fn new(
        network: Network,
        (node, node_netns): (Node, Arc<Netns>),
        (address, pod): (Ipv4Addr, Arc<Netns>),
        folder: &Path,
    ) -> Result<Self> {
        let ipam = json!({
            "type": "host-local",
            "dataDir": folder.join(format!("{}-leases", node.name())),
            "ranges": Family::ALL.map(|family| [json!({"subnet": node.pods().cidr(family)})]),
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        });
        let config = json!({
            "cniVersion": "1.0.0", "name": "lab", "type": network.plugin(), "mtu": network.mtu(),
            "ipMasq": true, "isGateway": true, "hairpinMode": true, "ipam": ipam,
            "runtimeConfig": {"ips": Family::ALL.map(|family| in_family(family, address))},
        });
        let container = std::iter::repeat_with(fastrand::alphanumeric).take(16).collect();
        let mut attachment = Self { node: node_netns, pod, container, config, result: Value::Null };
        attachment.result = serde_json::from_str(&attachment.run("ADD", &attachment.config)?)?;
        Ok(attachment)
    }

    /// The name of the host side, which the plugins list last among the node's interfaces.
    pub fn veth(&self) -> Result<String> {
        let interfaces = self.result["interfaces"].as_array().into_iter().flatten();
        let mut on_node = interfaces.filter(|interface| interface.get("sandbox").is_none());
        Ok(on_node.next_back().and_then(|veth| veth["name"].as_str()).context("no veth was made")?.into())
    }

    pub fn map_port(&self, host_port: u16, port: u16) -> Result<()> {
        let mappings = ["tcp", "udp"]
            .map(|protocol| json!({"hostPort": host_port, "containerPort": port, "protocol": protocol}));
        let config = json!({
            "cniVersion": "1.0.0", "name": "lab", "type": "portmap", "prevResult": self.result,
            "runtimeConfig": {"portMappings": mappings},
        });
        self.run("ADD", &config).map(drop)
    }

    fn run(&self, verb: &str, config: &Value) -> Result<String> {
        run(verb, config, &self.node, (&self.pod, &self.container))
    }
}

pub(crate) fn limit_egress(
    node: &Netns,
    (pod, address): (&Netns, Ipv4Addr),
    veth: &str,
    rate: u32,
) -> Result<()> {
    let previous = json!({
        "cniVersion": "1.0.0", "ips": [{"address": format!("{address}/32"), "interface": 1}],
        "interfaces": [{"name": veth}, {"name": UPLINK, "sandbox": pod.path()}],
    });
    let config = json!({
        "cniVersion": "1.0.0", "name": "lab", "type": "bandwidth", "prevResult": previous,
        "runtimeConfig": {"bandwidth": {"egressRate": rate, "egressBurst": rate}},
    });
    run("ADD", &config, node, (pod, veth)).map(drop)
}

fn run(verb: &str, config: &Value, node: &Netns, (pod, container): (&Netns, &str)) -> Result<String> {
    let (folder, plugin) = (plugin_folder()?, config["type"].as_str().context("no plugin is named")?);
    let mut command = node.command(folder.join(plugin));
    command.env("CNI_COMMAND", verb).env("CNI_CONTAINERID", container).env("CNI_IFNAME", UPLINK);
    command.env("CNI_NETNS", pod.path()).env("CNI_PATH", folder);
    output_for(&mut command, &config.to_string())
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let _ = self.run("DEL", &self.config);
    }
}
