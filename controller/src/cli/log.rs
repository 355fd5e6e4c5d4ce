//! The log of the commands that program a node.

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;

use anyhow::Result;
use tracing_subscriber::EnvFilter;

use crate::config::Options;

pub struct Log {
    is_json: bool,
}

pub fn start(options: &Options) -> Result<Log> {
    // Many clusters run kube-proxy at level 2 all the time.
    let levels = match options.proxy.verbosity {
        0..4 => "error,tidegate=info",
        4..6 => "error,tidegate=debug",
        6.. => "debug",
    };
    let mut filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(levels));
    if options.debug_events {
        filter = filter.add_directive("dataplane=debug".parse()?);
    }
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(stderr().is_terminal())
        .with_writer(stderr)
        // It would panic once the log's reader has gone.
        .log_internal_errors(false);
    let is_json = options.proxy.logs_json;
    match is_json {
        true => log.json().flatten_event(true).init(),
        false => log.init(),
    }
    Ok(Log { is_json })
}

impl Log {
    /// The error that ends the command is the line that a collector most needs to parse.
    pub fn conclude(self, outcome: Result<()>) -> Result<ExitCode> {
        match outcome {
            Err(error) if self.is_json => {
                tracing::error!("{error:#}");
                Ok(ExitCode::FAILURE)
            }
            outcome => outcome.map(|()| ExitCode::SUCCESS),
        }
    }
}
