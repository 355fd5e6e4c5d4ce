//! The agent's flags.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use ipnet::IpNet;
use tidegate_common::Settings;
use tidegate_core::Config;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// This node's name in the cluster
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    pub node_name: String,

    /// Watch the cluster in this kubeconfig [default: the in-cluster configuration]
    #[arg(long, value_name = "FILE", conflicts_with = "manifests")]
    pub kubeconfig: Option<PathBuf>,

    /// Follow a file or folder of YAML or JSON, and no cluster
    #[arg(long, value_name = "PATH")]
    pub manifests: Option<PathBuf>,

    /// An interface that leads off the node; repeatable [default: those with a default route or the Node's address]
    #[arg(long = "uplink", value_name = "IFACE", value_delimiter = ',')]
    pub uplinks: Vec<String>,

    /// When to use native XDP on uplinks
    #[arg(long, value_enum, default_value_t)]
    pub xdp: XdpMode,

    /// The pod ranges. Clients outside them are masqueraded on their way to a ClusterIP
    #[arg(long = "cluster-cidr", value_name = "CIDR", value_delimiter = ',', value_parser = parse_cidr)]
    pub cluster_cidrs: Vec<IpNet>,

    /// The source ports of masqueraded connections
    #[arg(long, value_name = "FIRST-LAST", default_value = "12000-29999", value_parser = parse_ports)]
    pub source_ports: RangeInclusive<u16>,

    #[command(flatten)]
    pub folders: Folders,

    /// Where to serve /metrics
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10249")]
    pub metrics_bind_address: SocketAddr,

    /// Where to serve /healthz, /livez and /readyz
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:10256")]
    pub healthz_bind_address: SocketAddr,

    /// Log every dropped packet, from the kernel programs
    #[arg(long)]
    pub debug_events: bool,
}

/// What tells one agent from another on the same kernel.
#[derive(Clone, Debug, clap::Args)]
pub struct Folders {
    /// The folder of pinned maps and links, on a bpffs
    #[arg(long, value_name = "DIR", default_value = "/sys/fs/bpf/tidegate")]
    pub pin_dir: PathBuf,

    /// The folder of the control socket
    #[arg(long, value_name = "DIR", default_value = "/var/lib/tidegate")]
    pub state_dir: PathBuf,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum XdpMode {
    /// Where it is known to forward, and tc elsewhere
    #[default]
    Auto,
    /// On every uplink, or fail
    Native,
    /// Never
    Off,
}

impl Options {
    pub fn settings(&self) -> Settings {
        Settings { first_source_port: *self.source_ports.start(), last_source_port: *self.source_ports.end() }
    }

    pub fn config(&self) -> Config {
        Config {
            node_name: self.node_name.as_str().into(),
            cluster_cidrs: self.cluster_cidrs.clone(),
            ..Config::default()
        }
    }
}

fn parse_cidr(text: &str) -> Result<IpNet, &'static str> {
    text.trim().parse().map(|cidr: IpNet| cidr.trunc()).map_err(|_| "expected a range such as 10.244.0.0/16")
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let range = text
        .split_once('-')
        .and_then(|(first, last)| Some(first.trim().parse().ok()?..=last.trim().parse().ok()?));
    range
        .filter(|range| !range.is_empty() && *range.start() > 0)
        .ok_or("expected two ports, the lower first, such as 12000-29999")
}
