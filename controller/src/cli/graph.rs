//! `tidegate graph`.

use anyhow::Result;
use tidegate_api::Client;
use tidegate_api::history::History;
use tidegate_explain::graph;

use super::history::{Period, warn_of_gaps};
use super::output;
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

/// The flags that `kubectl tidegate graph` has too.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub period: Period,
    /// What to write to standard output
    #[arg(long, value_enum, default_value = "svg")]
    format: Picture,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Picture {
    /// A picture that highlights a workload's paths in a browser
    Svg,
    /// The same, with a filter and a table of every path
    Html,
    /// For Graphviz
    Dot,
}

pub fn run(Args { namespaces, options, folders }: &Args) -> Result<()> {
    print(options, namespaces, &options.period.read(&Client::new(&folders.state_dir))?)
}

/// No `namespaces` means all.
pub fn print(options: &Options, namespaces: &[String], history: &History) -> Result<()> {
    warn_of_gaps(&history.gaps);
    output::print(match options.format {
        Picture::Svg => graph::svg(history, namespaces),
        Picture::Html => graph::html(history, namespaces),
        Picture::Dot => graph::dot(history, namespaces),
    })
}
