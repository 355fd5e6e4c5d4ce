//! `tidegate install-cni` and `tidegate remove-cni`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_core::text::printable;
use tidegate_kube::cluster::{ApiOptions, Servers};

use super::output::print;
use super::until_stopped;
use crate::cni::{self, Folders, PLUGIN};
use crate::config::DEFAULT_STATE_DIR;

#[derive(clap::Args)]
pub struct Install {
    #[command(flatten)]
    folders: Folders,

    /// The agent's --state-dir, as the node sees it
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,

    /// How long a new pod may wait for its policy
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,

    /// Stay, and put the gate back whenever the configuration is written anew
    #[arg(long)]
    keep: bool,

    /// With --keep, say in this file whether the gate is in the chain, for `tidegate probe`
    #[arg(long, value_name = "FILE", env = cni::REPORT_VARIABLE)]
    report: Option<PathBuf>,

    /// When stopped, take the gate out if this DaemonSet has gone, or no longer runs this command
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "keep", value_parser = parse_name)]
    daemon_set: Option<(String, String)>,

    /// The API server's addresses, with commas [default: the pod's]
    #[arg(long, value_name = "URL", requires = "daemon_set")]
    master: Option<String>,

    #[command(flatten)]
    api: ApiOptions,
}

pub fn install(args: &Install) -> Result<()> {
    let state_dir = std::path::absolute(&args.state_dir)?;
    let gate =
        json!({"type": PLUGIN, "stateDir": state_dir.to_string_lossy(), "timeoutSeconds": args.timeout});
    if args.keep {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(keep(args, &gate));
        runtime.shutdown_background();
        return outcome;
    }
    args.folders.copy_plugin()?;
    let file = args.folders.add_gate(&gate)?;
    print(format_args!("the gate is in {}\n", printable(&file.to_string_lossy())))
}

/// In doubt the gate stays: a pod that is only being replaced must not let others start without policy.
async fn keep(
    Install { folders, daemon_set, master, api, report, .. }: &Install,
    gate: &Value,
) -> Result<()> {
    let keeping = until_stopped(cni::keep_and_report(folders, gate, report.as_deref()));
    let Some((namespace, name)) = daemon_set else { return keeping.await };
    let servers = Servers::new(None, master.as_deref(), api).await?;
    keeping.await?;
    let is_wanted = cni::is_still_wanted(&servers, namespace, name).await;
    if is_wanted
        .with_context(|| format!("the gate stays, since DaemonSet {namespace}/{name} cannot be read"))?
    {
        return print("the gate stays, for the next pod\n");
    }
    folders.remove_gate()?;
    print("the gate is out of the chain\n")
}

pub fn remove(folders: &Folders) -> Result<()> {
    folders.remove_gate()?;
    let plugin = folders.plugin();
    if plugin.exists() {
        std::fs::remove_file(&plugin).with_context(|| format!("cannot remove {}", plugin.display()))?;
    }
    print("the gate is out of the chain, and its program is gone\n")
}

fn parse_name(text: &str) -> Result<(String, String), &'static str> {
    let is_name = |part: &str| {
        !part.is_empty() && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.".contains(&it))
    };
    let parts = text.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
    parts
        .map(|(namespace, name)| (namespace.into(), name.into()))
        .ok_or("expected a name such as kube-system/tidegate")
}
