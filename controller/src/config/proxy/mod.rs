//! The settings that the agent shares with kube-proxy, from its flags or its configuration file.

mod file;
mod ignored;
mod row;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::{Arg, ArgAction, ArgMatches, Command};
use ipnet::IpNet;
use row::{Effect, Row};
use serde_json::{Value, json};
use table::rows;
use tidegate_datapath::host::conntrack_limits::Limits;
pub use value::{duration as parse_duration, switch as parse_switch};

const HEADING: &str = "As in kube-proxy";

#[derive(Clone, Debug, PartialEq)]
pub struct ProxySettings {
    pub node_name: String,
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
    /// Which kube-proxy to resemble. It changes defaults and `/proxyMode`.
    pub mode: Mode,
    pub cluster_cidrs: Vec<IpNet>,
    pub detect_local: DetectLocal,
    pub masquerade_all: bool,
    pub node_port_addresses: NodePortAddresses,
    pub(crate) localhost_node_ports: bool,
    /// The word `localhost` is among the NodePort addresses.
    names_localhost: bool,
    pub(crate) conntrack: Limits,
    pub(crate) logs_json: bool,
    pub(crate) ipvs_scheduler: String,
    /// Replaces the Node's primary address of its family.
    pub primary_address: Option<IpAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub health_address: Option<SocketAddr>,
    pub sync_period: Duration,
    pub verbosity: u32,
    /// A log line for each setting that was given and has no effect.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
}

impl Mode {
    const ALL: [Self; 3] = [Self::Iptables, Self::Ipvs, Self::Nftables];

    pub fn name(self) -> &'static str {
        ["iptables", "ipvs", "nftables"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DetectLocal {
    ClusterCidr,
    NodeCidr,
    BridgeInterface,
    InterfaceNamePrefix,
}

impl DetectLocal {
    const ALL: [Self; 4] =
        [Self::ClusterCidr, Self::NodeCidr, Self::BridgeInterface, Self::InterfaceNamePrefix];

    fn name(self) -> &'static str {
        ["ClusterCIDR", "NodeCIDR", "BridgeInterface", "InterfaceNamePrefix"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodePortAddresses {
    /// And those in these ranges.
    Primary(Vec<IpNet>),
    /// A family with no range here has NodePorts on all its addresses.
    Within(Vec<IpNet>),
}

impl Default for ProxySettings {
    fn default() -> Self {
        Self {
            node_name: String::new(),
            kubeconfig: None,
            master: None,
            mode: Mode::Iptables,
            cluster_cidrs: Vec::new(),
            detect_local: DetectLocal::ClusterCidr,
            masquerade_all: false,
            node_port_addresses: NodePortAddresses::Within(Vec::new()),
            localhost_node_ports: true,
            names_localhost: false,
            conntrack: Limits::default(),
            logs_json: false,
            ipvs_scheduler: String::new(),
            primary_address: None,
            metrics_address: Some((Ipv4Addr::LOCALHOST, 10249).into()),
            health_address: Some((Ipv4Addr::UNSPECIFIED, 10256).into()),
            sync_period: Duration::from_secs(30),
            verbosity: 0,
            notes: Vec::new(),
        }
    }
}

impl ProxySettings {
    fn resolve(flags: &ArgMatches) -> Result<Self> {
        let mut settings = Self::default();
        let config = flags.get_one::<String>("config").filter(|path| !path.is_empty());
        if let Some(path) = config {
            file::read(path.as_ref(), &mut settings).with_context(|| format!("--config {path}"))?;
        }
        for row in rows().filter(|row| !row.flag.is_empty()) {
            let Some(texts) = flags.get_many::<String>(row.flag) else { continue };
            let label = format!("--{}", row.flag);
            let fills_gap = row.flag == "kubeconfig" && settings.kubeconfig.is_none();
            if config.is_some() && row.yields_to_file() && !fills_gap {
                settings.notes.push(format!("{label} has no effect: as in kube-proxy, --config replaces it"));
            } else {
                settings.apply(&row, &label, texts.map(String::as_str))?;
            }
        }
        settings.complete()
    }

    fn apply<'a>(&mut self, row: &Row, label: &str, texts: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let reason = match row.effect {
            Effect::Sets(set) if row.modes.contains(&self.mode) => {
                let outcome = texts.into_iter().try_for_each(|text| set(self, text.trim()));
                return outcome.map_err(|reason| anyhow!("{label}: {reason}"));
            }
            Effect::Sets(_) => &format!("the mode is {}", self.mode.name()),
            Effect::None(reason) => reason,
        };
        self.notes.push(format!("{label} has no effect: {reason}"));
        Ok(())
    }

    /// Fills in the defaults that depend on the machine or on other settings.
    fn complete(mut self) -> Result<Self> {
        if self.node_name.is_empty() {
            let from_pod = std::env::var("NODE_NAME").ok().filter(|name| !name.trim().is_empty());
            let name = from_pod.map_or_else(|| std::fs::read_to_string("/proc/sys/kernel/hostname"), Ok);
            self.node_name = name.context("cannot read the host name: pass --node-name")?.trim().into();
        }
        self.node_name.make_ascii_lowercase();
        self.localhost_node_ports &= self.mode == Mode::Iptables || self.names_localhost;
        match &self.node_port_addresses {
            NodePortAddresses::Within(ranges) if ranges.is_empty() && self.mode == Mode::Nftables => {
                self.node_port_addresses = NodePortAddresses::Primary(Vec::new());
            }
            NodePortAddresses::Primary(ranges) | NodePortAddresses::Within(ranges)
                if !self.localhost_node_ports && ranges.iter().any(|range| range.addr().is_loopback()) =>
            {
                self.notes.push("a loopback range has no effect: localhost NodePorts are off".into());
            }
            _ => {}
        }
        Ok(self)
    }

    /// The body of `/configz`, under the names that kube-proxy uses there.
    pub fn configz(&self) -> Value {
        let address = |address: Option<SocketAddr>| address.map_or_else(String::new, |on| on.to_string());
        json!({"kubeproxy.config.k8s.io": {
            "BindAddress": self.primary_address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
            "ClientConnection": {"Kubeconfig": self.kubeconfig.clone().unwrap_or_default().to_string_lossy()},
            "DetectLocal": {"ClusterCIDRs": self.cluster_cidrs},
            "DetectLocalMode": self.detect_local.name(),
            "HealthzBindAddress": address(self.health_address),
            "HostnameOverride": self.node_name,
            "IPTables": {"LocalhostNodePorts": self.localhost_node_ports},
            "Linux": {"Conntrack": self.conntrack_section(true), "MasqueradeAll": self.masquerade_all},
            "Logging": self.logging_section(),
            "MetricsBindAddress": address(self.metrics_address),
            "Mode": self.mode.name(),
            "NodePortAddresses": self.node_port_list(),
            "SyncPeriod": value::show_duration(self.sync_period),
        }})
    }

    fn node_port_list(&self) -> Value {
        let (is_primary, ranges) = match &self.node_port_addresses {
            NodePortAddresses::Primary(ranges) => (true, ranges),
            NodePortAddresses::Within(ranges) => (false, ranges),
        };
        let words = [(is_primary, "primary"), (self.names_localhost, "localhost")];
        let words = words.into_iter().filter(|(is_named, _)| *is_named).map(|(_, word)| word.to_owned());
        let others = ranges.iter().filter(|range| !self.names_localhost || !range.addr().is_loopback());
        words.chain(others.map(ToString::to_string)).collect()
    }

    fn logging_section(&self) -> Value {
        json!({"format": if self.logs_json { "json" } else { "text" }, "verbosity": self.verbosity})
    }

    /// What is not set is null. `/configz` has Go's names of the fields.
    fn conntrack_section(&self, for_configz: bool) -> Value {
        let (limits, time) =
            (&self.conntrack, |time: Option<Duration>| json!(time.map(value::show_duration)));
        let fields = [
            (["maxPerCore", "MaxPerCore"], json!(limits.max_per_core)),
            (["min", "Min"], json!(limits.min)),
            (["tcpBeLiberal", "TCPBeLiberal"], json!(limits.tcp_be_liberal)),
            (["tcpCloseWaitTimeout", "TCPCloseWaitTimeout"], time(limits.tcp_close_wait)),
            (["tcpEstablishedTimeout", "TCPEstablishedTimeout"], time(limits.tcp_established)),
            (["udpStreamTimeout", "UDPStreamTimeout"], time(limits.udp_stream)),
            (["udpTimeout", "UDPTimeout"], time(limits.udp)),
        ];
        fields.into_iter().map(|(names, value)| (names[usize::from(for_configz)], value)).collect()
    }
}

impl clap::Args for ProxySettings {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config").long("config").value_name("FILE").help_heading(HEADING);
        let config =
            config.help("A KubeProxyConfiguration, in YAML or JSON. It replaces most flags of this group");
        command.arg(config).args(rows().filter(|row| !row.flag.is_empty()).map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

fn flag(row: Row) -> Arg {
    let flag = (Arg::new(row.flag).long(row.flag).short((row.flag == "v").then_some('v')))
        .action(ArgAction::Append)
        .allow_negative_numbers(true)
        .value_name(row.value_name)
        .help(row.help)
        .help_heading(HEADING)
        .hide(row.help.is_empty());
    if row.value_name == row::SWITCH {
        flag.num_args(0..=1).require_equals(true).default_missing_value("true")
    } else {
        flag
    }
}

impl clap::FromArgMatches for ProxySettings {
    fn from_arg_matches(flags: &ArgMatches) -> Result<Self, clap::Error> {
        Self::resolve(flags).map_err(|error| {
            let message = tidegate_core::text::printable(&format!("{error:#}"));
            clap::Error::raw(clap::error::ErrorKind::ValueValidation, message)
                .format(&mut Command::new("tidegate agent"))
        })
    }

    fn update_from_arg_matches(&mut self, flags: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(flags).map(|settings| *self = settings)
    }
}
