//! The flags that `explain` and `plan` share, to read manifests in place of asking an agent.

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use tidegate_core::text::printable;
use tidegate_explain::Offline;
use tidegate_kube::parse_network;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Without an agent")]
pub struct OfflineArgs {
    /// Read a file or folder of Kubernetes YAML or JSON, and ask no agent
    #[arg(long, value_name = "PATH")]
    pub manifests: Option<PathBuf>,
    /// Take the part of this node
    #[arg(long, value_name = "NAME", requires = "manifests")]
    node_name: Option<String>,
    /// Answer as an agent with --policy-audit would
    #[arg(long, requires = "manifests")]
    policy_audit: bool,
    /// Answer as an agent with --masquerade-all would
    #[arg(long, requires = "manifests")]
    masquerade_all: bool,
    /// Where pods without an address get one [default: 10.244.0.0/16,fd00:10:244::/64]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = parse_network, requires = "manifests")]
    cluster_cidr: Vec<IpNet>,
}

impl OfflineArgs {
    pub fn settings(&self) -> Offline<'_> {
        Offline {
            node_name: self.node_name.as_deref(),
            audit: self.policy_audit,
            masquerade_all: self.masquerade_all,
            pod_ranges: &self.cluster_cidr,
        }
    }
}

pub fn list_problems(problems: &[impl Display]) {
    for problem in problems {
        // With standard error closed, the exit status still tells.
        let _ = writeln!(std::io::stderr(), "{}", printable(&problem.to_string()));
    }
}

pub fn ensure_no_problems(count: usize) -> Result<()> {
    ensure!(
        count == 0,
        "the manifests have {count} problem(s), listed above; the answer may change once they are fixed"
    );
    Ok(())
}
