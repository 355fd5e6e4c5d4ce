//! `tidegate agent`.

use std::io::IsTerminal;

use anyhow::Result;
use tracing_subscriber::EnvFilter;

use crate::agent::{self, Options};

pub fn run(options: Options) -> Result<()> {
    let mut filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("error,tidegate=info"));
    if options.debug_events {
        filter = filter.add_directive("dataplane=debug".parse()?);
    }
    let colours = std::io::stderr().is_terminal();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(colours)
        .with_writer(std::io::stderr)
        .init();

    // The sync loop has this thread. The worker does the I/O, so a long sync delays no health check.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(agent::run(options));
    runtime.shutdown_background();
    outcome
}
