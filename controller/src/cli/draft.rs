//! `tidegate draft`.

use anyhow::Result;
use tidegate_api::Client;
use tidegate_api::history::History;

use super::history::{Period, warn_of_gaps};
use crate::config::Folders;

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
}

pub fn run(Args { namespaces, options, folders }: &Args) -> Result<()> {
    print(options, namespaces, &options.period.read(&Client::new(&folders.state_dir))?)
}

/// No `namespaces` means all.
pub fn print(_options: &Options, _namespaces: &[String], history: &History) -> Result<()> {
    warn_of_gaps(&history.gaps);
    unimplemented!()
}
