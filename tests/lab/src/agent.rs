//! The real `tidegate agent`, on one node of the lab.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::address::{Node, PODS};
use crate::http::http_get;
use crate::process::log_tail;
use crate::{Bpffs, Cluster, Daemon, Metrics, Netns, Xdp, eventually, output_of};

const METRICS_PORT: u16 = 10249;
const HEALTH_PORT: u16 = 10256;

/// `$TIDEGATE_BIN`, or else the workspace's debug build.
pub fn tidegate_binary() -> Result<PathBuf> {
    let built = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/debug/tidegate");
    let path = std::env::var_os("TIDEGATE_BIN").map_or_else(built, PathBuf::from);
    path.canonicalize().with_context(|| {
        format!("there is no agent at {}: run `cargo build`, or set TIDEGATE_BIN", path.display())
    })
}

/// Where an agent gets its objects.
#[derive(Clone, Debug)]
pub enum Source {
    Manifests(PathBuf),
    Kubeconfig(PathBuf),
}

pub struct Agent {
    pub node: Node,
    pub pin_dir: PathBuf,
    pub state_dir: PathBuf,
    /// Further flags for the next start.
    pub flags: Vec<String>,
    /// Values of `--map-capacity`, for a start on a node that has no maps yet. `flags` override them.
    pub first_capacities: Vec<String>,
    pub binary: PathBuf,
    pub cluster_cidr: Option<String>,
    source: Source,
    xdp: Xdp,
    netns: Arc<Netns>,
    log: PathBuf,
    process: Option<Daemon>,
}

impl Agent {
    /// An agent that is not running yet.
    pub fn new(cluster: &Cluster, node: Node, binary: &Path, source: Source) -> Self {
        let netns = cluster.node(node).netns.clone();
        let agent = Self::in_namespace(netns, node, &cluster.bpffs, cluster.folder(), binary, source);
        Self { xdp: cluster.options.xdp, ..agent }
    }

    /// The same, on a node that the caller has built. Its state and its log go into `folder`.
    pub fn in_namespace(
        netns: Arc<Netns>,
        node: Node,
        bpffs: &Bpffs,
        folder: &Path,
        binary: &Path,
        source: Source,
    ) -> Self {
        Self {
            node,
            pin_dir: bpffs.path().join(node.name()),
            state_dir: folder.join(node.name()),
            flags: Vec::new(),
            first_capacities: Vec::new(),
            binary: binary.into(),
            source,
            cluster_cidr: Some(PODS.dual_stack()),
            xdp: Xdp::Auto,
            netns,
            log: folder.join(node.name()).with_extension("log"),
            process: None,
        }
    }

    /// Starts the process, or starts it again on what the last one left.
    pub fn start(&mut self) -> Result<()> {
        let mut command = self.command("agent");
        command.args(["--node-name", self.node.name()]);
        command.args(self.cluster_cidr.iter().flat_map(|ranges| ["--cluster-cidr", ranges]));
        command.args(["--xdp", &format!("{:?}", self.xdp).to_lowercase()]).env("NO_COLOR", "1");
        match &self.source {
            Source::Manifests(path) => command.arg("--manifests").arg(path),
            Source::Kubeconfig(path) => command.arg("--kubeconfig").arg(path),
        };
        if !self.pin_dir.exists() {
            command.args(self.first_capacities.iter().flat_map(|it| ["--map-capacity", it]));
        }
        command.args(&self.flags);
        self.kill();
        self.process = Some(Daemon::start(command, &self.log)?);
        Ok(())
    }

    pub fn wait_ready(&mut self) -> Result<()> {
        let process = self.process.as_mut().context("the agent was not started")?;
        let is_ready = || {
            let (status, body) = http_get(&self.netns, HEALTH_PORT, "/readyz")?;
            ensure!(status == 200, "/readyz answers {status}: {body}");
            Ok(())
        };
        // An emulated processor may need several waits to verify the programs.
        let mut ready = process.wait_until(is_ready);
        for _ in 0..3 {
            ready = ready.or_else(|_| process.wait_until(is_ready));
        }
        ready.with_context(|| format!("the agent on {} did not get ready", self.node.name()))
    }

    /// Until then, a new veth is taken for a pod's.
    pub fn wait_for_uplink(&self, device: &str) -> Result<()> {
        eventually(|| {
            let status: Value =
                serde_json::from_str(&output_of(self.command("status").args(["-o", "json"]))?)?;
            let mut interfaces = status["interfaces"].as_array().into_iter().flatten();
            ensure!(interfaces.any(|it| it["name"] == device && it["role"] == "uplink"), "{status}");
            Ok(())
        })
    }

    pub fn process_id(&self) -> Result<u32> {
        Ok(self.process.as_ref().context("the agent was not started")?.id())
    }

    /// SIGTERM.
    pub fn stop(&mut self) -> Result<ExitStatus> {
        self.process.take().context("the agent was not started")?.stop()
    }

    /// SIGSTOP.
    pub fn pause(&self) -> Result<()> {
        self.process.as_ref().context("the agent was not started")?.signal(Signal::SIGSTOP)
    }

    pub fn resume(&self) -> Result<()> {
        self.process.as_ref().context("the agent was not started")?.signal(Signal::SIGCONT)
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// A `tidegate` subcommand on this node, with this agent's folders.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = self.netns.command(&self.binary);
        command.arg(subcommand).arg("--pin-dir").arg(&self.pin_dir).arg("--state-dir").arg(&self.state_dir);
        command
    }

    /// The status of a page on the health port.
    pub fn health(&self, path: &str) -> Result<u16> {
        Ok(http_get(&self.netns, HEALTH_PORT, path)?.0)
    }

    pub fn metrics(&self) -> Result<Metrics> {
        let (status, body) = http_get(&self.netns, METRICS_PORT, "/metrics")?;
        ensure!(status == 200, "/metrics answers {status}: {body}");
        Metrics::parse(&body)
    }

    /// The entries of a pinned map, as bpftool prints them for people.
    pub fn dump(&self, map: &str) -> Result<Vec<Value>> {
        let mut command = Command::new("bpftool");
        command.args(["--nomount", "map", "dump", "pinned"]).arg(self.pin_dir.join(map));
        let dump = output_of(&mut command)?;
        serde_json::from_str(&dump).with_context(|| format!("bpftool finds no BTF for {map}: {dump}"))
    }

    /// Restarts it with a flow table that is quick to dump.
    pub fn shrink_flow_table(&mut self) -> Result<()> {
        self.flags.push("--map-capacity=flows=3072,flows_pending=1024".into());
        self.start()?;
        self.wait_ready()
    }

    /// The records of `flow_table` that have been used.
    pub fn dump_flows(&self) -> Result<Vec<Value>> {
        let groups = self.dump("flow_table")?;
        let records = groups.iter().filter_map(|group| group["value"]["flows"].as_array()).flatten();
        Ok(records.filter(|record| record["life"]["phase"] != 0).cloned().collect())
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.log)?)
    }

    /// The end of the log, under a heading.
    pub fn recent_log(&self) -> String {
        format!("--- the agent on {} ---\n{}", self.node.name(), log_tail(&self.log))
    }
}
