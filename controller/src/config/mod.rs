//! Everything that configures the agent: its flags, and kube-proxy's flags and file.

mod balancing;
mod maps;
mod policy;
pub mod proxy;
mod quotas;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use tidegate_common::Settings;
use tidegate_core::{Algorithm, Balancing, Config, LocalDetection, MapId};
pub use tidegate_datapath::attach::xdp::XdpMode;
use tidegate_datapath::bpf::{Programs, Recipe};
use tidegate_kube::cluster::{ApiOptions, Servers};
use tidegate_kube::{Kind, check_label};

use self::maps::MapOptions;
use self::policy::PolicyOptions;
use self::proxy::{DetectLocal, Mode, ProxySettings};
pub use self::proxy::{parse_duration, parse_switch};

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Follow a file or folder of YAML or JSON, and no cluster
    #[arg(long, value_name = "PATH", conflicts_with_all = ["kubeconfig", "master"])]
    pub manifests: Option<PathBuf>,

    /// Do one of the two jobs [default: both]
    #[arg(long, value_enum, value_name = "JOB")]
    pub only: Option<Duty>,

    /// Serve only this interface, and the tunnels; repeatable [default: every device that a Service can arrive on]
    #[arg(long = "uplink", value_name = "IFACE", value_delimiter = ',')]
    pub uplinks: Vec<String>,

    /// When to use native XDP on uplinks
    #[arg(long, value_enum, default_value_t)]
    pub xdp: XdpMode,

    /// The source ports of masqueraded connections
    #[arg(long, value_name = "FIRST-LAST", default_value = "1024-65535", value_parser = parse_ports)]
    pub source_ports: RangeInclusive<u16>,

    /// Whether to serve the `externalIPs` of Services
    #[arg(long, value_name = "BOOL", default_value = "true", value_parser = parse_switch)]
    #[arg(action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub external_ips: bool,

    /// Pick the backends of outside clients by Maglev hashing, so that every node picks the same
    #[arg(long)]
    pub maglev: bool,

    /// How often to look for map entries and hooks that something else has changed
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_period)]
    pub check_period: Duration,

    /// Remove the taints with this key from the Node once it is programmed
    #[arg(long, value_name = "KEY", value_parser = parse_label_key, conflicts_with = "manifests")]
    pub startup_taint: Option<String>,

    /// Answer `tidegate probe` on this Unix socket
    #[arg(long, value_name = "FILE")]
    pub probe_socket: Option<PathBuf>,

    #[command(flatten)]
    pub api: ApiOptions,

    #[command(flatten)]
    pub folders: Folders,

    /// Log every dropped packet, from the kernel programs
    #[arg(long)]
    pub debug_events: bool,

    #[command(flatten)]
    pub maps: MapOptions,

    #[command(flatten)]
    pub policy: PolicyOptions,

    #[command(flatten)]
    pub proxy: ProxySettings,
}

/// The default of `--source-ports`.
pub const SOURCE_PORTS: RangeInclusive<u16> = 1024..=65535;

pub const DEFAULT_PIN_DIR: &str = "/sys/fs/bpf/tidegate";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/tidegate";

/// An empty folder among the pins. It says that open connections may be host-routed, whatever the flag is now.
pub(crate) const HOST_ROUTING_NOTE: &str = "host_routing";

/// What tells one agent from another on the same kernel.
#[derive(Clone, Debug, clap::Args)]
pub struct Folders {
    /// The folder of pinned maps and links, on a bpffs
    #[arg(long, value_name = "DIR", default_value = DEFAULT_PIN_DIR)]
    pub pin_dir: PathBuf,

    /// The folder of the control socket and the snapshot
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
}

/// The jobs of `--only`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Duty {
    /// Enforce no policy
    Services,
    /// Leave all Service addresses but ClusterIPs to kube-proxy
    Policy,
}

impl Options {
    pub(crate) fn followed_kinds(&self) -> &'static [Kind] {
        match self.only {
            Some(Duty::Services) => &[Kind::Node, Kind::EndpointSlice, Kind::Service],
            _ => &Kind::FOLLOWED,
        }
    }

    /// For the Services that have no annotation.
    pub(crate) fn balancing(&self) -> Balancing {
        let (flags, is_ipvs) = (&self.maps.balancing, self.proxy.mode == Mode::Ipvs);
        let of_ipvs = balancing::nearest_to(&self.proxy.ipvs_scheduler).filter(|_| is_ipvs);
        Balancing::new(flags.algorithm.or(of_ipvs), flags.forwarding)
    }

    pub(crate) fn uses_maglev(&self) -> bool {
        self.maglev || self.balancing().algorithm == Some(Algorithm::Maglev)
    }

    pub(crate) fn wants_host_routing(&self) -> bool {
        self.maps.host_routing
    }

    pub(crate) fn may_have_host_routing(&self) -> bool {
        self.wants_host_routing() || self.folders.pin_dir.join(HOST_ROUTING_NOTE).exists()
    }

    /// For the log, in IPVS mode.
    pub(crate) fn scheduler_note(&self) -> Option<String> {
        let scheduler = Some(self.proxy.ipvs_scheduler.as_str()).filter(|it| !it.is_empty()).unwrap_or("rr");
        let ours = self.balancing().algorithm.unwrap_or(Algorithm::Random).as_str();
        let relation = match balancing::nearest_to(scheduler) {
            _ if self.maps.balancing.algorithm.is_some() => "gives way to --algorithm",
            Some(_) => "has a counterpart",
            None => "has no counterpart",
        };
        (self.proxy.mode == Mode::Ipvs)
            .then(|| format!("the IPVS scheduler {scheduler:?} {relation}: the algorithm is {ours}"))
    }

    /// Returns the problems. Under `--only policy` the limits are left to kube-proxy.
    pub(crate) fn set_conntrack_limits(&self) -> Vec<String> {
        if self.only == Some(Duty::Policy) { Vec::new() } else { self.proxy.conntrack.apply() }
    }

    /// `None` with manifests.
    pub async fn api_servers(&self) -> anyhow::Result<Option<Servers>> {
        if self.manifests.is_some() {
            return Ok(None);
        }
        let mut servers =
            Servers::new(self.proxy.kubeconfig.as_deref(), self.proxy.master.as_deref(), &self.api).await?;
        servers.first_lists_may_lag = !self.folders.pin_dir.join(MapId::Frontends.name()).exists();
        Ok(Some(servers))
    }

    pub fn settings(&self) -> Settings {
        let of_policy = self.policy.settings();
        Settings {
            flags: of_policy.flags | if self.may_have_host_routing() { Settings::HOST_ROUTING } else { 0 },
            first_source_port: *self.source_ports.start(),
            last_source_port: *self.source_ports.end(),
            flow_quota: self.maps.pod_flow_quota.unwrap_or(Settings::DEFAULT.flow_quota),
            flow_rate: self.maps.pod_flow_rate,
            ..of_policy
        }
    }

    /// The programs must be installed, under the writer's lock, before they are attached.
    pub fn prepare_programs(&self) -> anyhow::Result<Programs> {
        let recipe = Recipe {
            pin_dir: self.folders.pin_dir.clone(),
            settings: self.settings(),
            debug_events: self.debug_events,
            capacities: self.maps.capacities.clone(),
        };
        Programs::prepare_for_layout(recipe, self.maps.layout)
    }

    pub fn config(&self) -> Config {
        let proxy = &self.proxy;
        Config {
            node_name: proxy.node_name.as_str().into(),
            cluster_cidrs: proxy.cluster_cidrs.clone(),
            masquerade_all: proxy.masquerade_all,
            maglev: self.uses_maglev(),
            local_detection: match proxy.detect_local {
                DetectLocal::ClusterCidr => LocalDetection::ClusterCidr,
                DetectLocal::NodeCidr => LocalDetection::NodeCidr,
                DetectLocal::BridgeInterface | DetectLocal::InterfaceNamePrefix => {
                    LocalDetection::PodInterface
                }
            },
            audit: self.policy.audit,
            any_source: self.policy.any_source.clone(),
        }
    }
}

fn parse_label_key(text: &str) -> Result<String, String> {
    check_label(text, &[]).map(|()| text.into())
}

fn parse_period(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?).filter(|period| !period.is_zero()).ok_or("it must be longer than 0".into())
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let range = text
        .split_once('-')
        .and_then(|(first, last)| Some(first.trim().parse().ok()?..=last.trim().parse().ok()?));
    range
        .filter(|range| !range.is_empty() && *range.start() > 0)
        .ok_or("expected two ports, the lower first, such as 12000-29999")
}
