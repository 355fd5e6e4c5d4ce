//! `tidegate agent`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ArgAction;

use super::output::print;
use super::{cleanup, log};
use crate::agent;
use crate::config::{Options, parse_switch};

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

    /// Set netfilter's limits, which takes more privileges than the agent needs, and exit
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = parse_switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    init_only: Option<bool>,

    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    version: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    log::start(&args.options)?.conclude(obey(args))
}

fn obey(Args { options, cleanup, write_config_to, init_only, version }: Args) -> Result<()> {
    options.proxy.notes.iter().for_each(|note| tracing::warn!("{note}"));
    options.scheduler_note().inspect(|note| tracing::info!("{note}"));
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
        options.set_conntrack_limits().iter().for_each(|problem| tracing::warn!("{problem}"));
        return Ok(());
    }

    tidegate_datapath::bpf::share_freed_memory();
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
