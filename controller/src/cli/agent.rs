//! `tidegate agent`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ArgAction;
use tracing_subscriber::EnvFilter;

use super::cleanup;
use super::output::print;
use crate::agent::{self, Options, parse_switch};

/// Beside the agent's options, the flags with which kube-proxy does one thing and exits.
#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    options: Options,

    /// Run `tidegate cleanup` and exit
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = parse_switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    cleanup: Option<bool>,

    /// Write the settings in force as a KubeProxyConfiguration, and exit
    #[arg(long, value_name = "FILE")]
    write_config_to: Option<PathBuf>,

    #[arg(long, hide = true, action = ArgAction::Set, value_parser = parse_switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    init_only: Option<bool>,

    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    version: Option<String>,
}

pub fn run(Args { options, cleanup, write_config_to, init_only, version }: Args) -> Result<()> {
    start_log(&options)?;
    options.proxy.notes.iter().for_each(|note| tracing::warn!("{note}"));
    match version.as_deref() {
        Some("true" | "raw") => return print(format_args!("tidegate {}\n", env!("CARGO_PKG_VERSION"))),
        Some("false") | None => {}
        Some(_) => tracing::warn!("--version has no effect: the reported version cannot be set"),
    }
    if let Some(path) = write_config_to {
        return std::fs::write(&path, format!("{:#}\n", options.proxy.as_file()))
            .with_context(|| format!("cannot write {}", path.display()));
    }
    if cleanup == Some(true) {
        return cleanup::run(&options.folders);
    }
    if init_only == Some(true) {
        tracing::info!("--init-only: there is nothing to set up ahead of the agent");
        return Ok(());
    }

    crate::bpf::share_freed_memory();
    end_on_panic();
    // The sync loop has this thread. The worker does the I/O, so a long sync delays no health check.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(agent::run(options));
    runtime.shutdown_background();
    outcome
}

/// An agent that has lost a task must not look alive, and the kernel carries on without it.
fn end_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

pub(super) fn start_log(options: &Options) -> Result<()> {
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
    let colours = std::io::stderr().is_terminal();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(colours)
        .with_writer(std::io::stderr)
        // It would panic once the log's reader has gone.
        .log_internal_errors(false)
        .init();
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::process::Command;

    /// It runs itself again, as the agent.
    #[tokio::test(flavor = "multi_thread")]
    async fn a_panic_in_a_task_that_nobody_awaits_ends_the_process() {
        if env::var_os("AS_THE_AGENT").is_some() {
            super::end_on_panic();
            let _ = tokio::spawn(async { panic!("on purpose") }).await;
            return;
        }
        let mut agent = Command::new(env::current_exe().unwrap());
        let end = agent.args(["a_panic_in_a_task", "--nocapture"]).env("AS_THE_AGENT", "1").output().unwrap();
        assert_eq!(end.status.code(), Some(101), "{end:?}");
        assert!(String::from_utf8_lossy(&end.stderr).contains("on purpose"), "{end:?}");
    }
}
