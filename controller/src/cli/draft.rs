//! `tidegate draft`.

use anyhow::Result;
use tidegate_api::Client;
use tidegate_api::history::History;
use tidegate_explain::draft::{Draft, Settings};

use super::history::{Period, warn_of_gaps};
use super::output;
use crate::config::Folders;

/// Warnings past this many are only counted.
const SHOWN_WARNINGS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Only this namespace's workloads; repeatable [default: all]
    #[arg(short, long = "namespace", value_name = "NS", value_delimiter = ',')]
    namespaces: Vec<String>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    folders: Folders,
}

/// The flags that `kubectl tidegate draft` has too.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub period: Period,
    /// Annotate the policies, so that Tidegate only reports what they would drop
    #[arg(long)]
    audit: bool,
    /// Also allow the paths that were denied
    #[arg(long)]
    include_denied: bool,
    /// Allow only the DNS traffic that was seen, instead of UDP and TCP for every workload
    #[arg(long)]
    no_dns: bool,
    /// Allow outside servers by the domain names that were learnt for them, in ClusterNetworkPolicies
    #[arg(long)]
    domain_names: bool,
}

pub fn run(Args { namespaces, options, folders }: &Args) -> Result<()> {
    let history = options.period.read(&Client::new(&folders.state_dir))?;
    eprintln!("tidegate: this is one node's history; `kubectl tidegate draft` reads that of every node");
    print(options, namespaces, &history)
}

/// No `namespaces` means all.
pub fn print(options: &Options, namespaces: &[String], history: &History) -> Result<()> {
    let Options { audit, include_denied, no_dns, domain_names, .. } = *options;
    let Draft { yaml, warnings } =
        Draft::new(history, Settings { namespaces, audit, include_denied, no_dns, domain_names })?;
    warn_of_gaps(&history.gaps);
    for warning in warnings.iter().take(SHOWN_WARNINGS) {
        eprintln!("tidegate: {warning}");
    }
    if warnings.len() > SHOWN_WARNINGS {
        eprintln!("tidegate: the draft's comments have {} more warnings", warnings.len() - SHOWN_WARNINGS);
    }
    output::print(yaml)
}
