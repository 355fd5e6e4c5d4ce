//! The real kube-proxy, on one node of the lab.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::address::{Node, PODS};
use crate::process::log_tail;
use crate::{ApiServer, Cluster, Daemon, Netns, Relay, output_of};

/// The nf_tables back end is many times slower.
const LEGACY_IPTABLES: &str = "/usr/sbin/xtables-legacy-multi";

/// Without these it would change settings of the whole machine.
const LEAVE_THE_MACHINE_ALONE: [&str; 4] = [
    "--conntrack-max-per-core=0",
    "--conntrack-tcp-timeout-established=0",
    "--conntrack-tcp-timeout-close-wait=0",
    "--oom-score-adj=0",
];

pub struct KubeProxy {
    pub cluster_cidr: Option<String>,
    node: Node,
    netns: Arc<Netns>,
    binary: PathBuf,
    kubeconfig: PathBuf,
    /// Holds the log, and the iptables commands with their lock.
    folder: PathBuf,
    process: Option<Daemon>,
    _relay: Option<Relay>,
}

impl KubeProxy {
    /// One that is not running yet.
    pub fn new(cluster: &Cluster, node: Node, api: &ApiServer) -> Result<Self> {
        Self::with_kubeconfig(
            cluster.node(node).netns.clone(),
            node,
            cluster.folder(),
            api,
            api.admin_kubeconfig(),
        )
    }

    /// The same, on a node that the caller has built. It needs no route to the API server.
    pub fn in_namespace(netns: Arc<Netns>, node: Node, folder: &Path, api: &ApiServer) -> Result<Self> {
        let (relay, kubeconfig) = api.extend_to_loopback(netns.clone())?;
        Ok(Self { _relay: Some(relay), ..Self::with_kubeconfig(netns, node, folder, api, kubeconfig)? })
    }

    fn with_kubeconfig(
        netns: Arc<Netns>,
        node: Node,
        folder: &Path,
        api: &ApiServer,
        kubeconfig: PathBuf,
    ) -> Result<Self> {
        ensure!(fs::exists(LEGACY_IPTABLES)?, "there is no {LEGACY_IPTABLES}: install iptables");
        let folder = folder.join(format!("kube-proxy-{}", node.name()));
        fs::create_dir(&folder)?;
        for tool in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                symlink(LEGACY_IPTABLES, folder.join(format!("{tool}{suffix}")))?;
            }
        }
        let (binary, cluster_cidr) = (api.programs.join("kube-proxy"), Some(PODS.dual_stack()));
        Ok(Self { cluster_cidr, node, netns, binary, kubeconfig, folder, process: None, _relay: None })
    }

    /// In iptables mode. Returns once it has written the rules of both families.
    pub fn start(&mut self) -> Result<()> {
        let mut process = self.spawn(&["--proxy-mode=iptables", "--iptables-min-sync-period=0"])?;
        process.wait_until(|| {
            for tool in ["iptables-save", "ip6tables-save"] {
                let rules = output_of(self.command(tool).args(["-t", "nat"]))?;
                ensure!(rules.contains("-j KUBE-NODEPORTS"), "{tool} shows no Service rules");
            }
            Ok(())
        })?;
        self.process = Some(process);
        Ok(())
    }

    /// Does not wait for it, and leaves the process to the caller.
    pub fn spawn(&self, flags: &[&str]) -> Result<Daemon> {
        let mut command = self.kube_proxy();
        command.args(flags);
        Daemon::start(command, &self.folder.join("log"))
    }

    /// SIGTERM. Its rules stay.
    pub fn stop(&mut self) -> Result<()> {
        self.process.take().context("kube-proxy was not started")?.stop().map(drop)
    }

    /// `kube-proxy --cleanup`
    pub fn clean_up(&self) -> Result<()> {
        output_of(self.kube_proxy().arg("--cleanup")).map(drop)
    }

    /// A command on this node, for which `iptables` is the one that kube-proxy uses.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.netns.command(program);
        command.env("PATH", format!("{}:{}", self.folder.display(), env::var("PATH").unwrap_or_default()));
        command.env("XTABLES_LOCKFILE", self.folder.join("lock"));
        command
    }

    /// The end of the log, under a heading.
    pub fn recent_log(&self) -> String {
        format!("--- kube-proxy on {} ---\n{}", self.node.name(), log_tail(&self.folder.join("log")))
    }

    fn kube_proxy(&self) -> Command {
        let mut command = self.command(&self.binary);
        command.args(LEAVE_THE_MACHINE_ALONE).arg("--kubeconfig").arg(&self.kubeconfig);
        command.args(["--hostname-override", self.node.name()]);
        command.args(self.cluster_cidr.iter().flat_map(|ranges| ["--cluster-cidr", ranges]));
        command
    }
}
