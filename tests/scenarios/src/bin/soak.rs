//! What `cargo xtask soak` runs as root.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tidegate_lab::Xdp;
use tidegate_scenarios::soak::Case;

/// Run mixed real sockets through Tidegate and through kube-proxy, and fail if Tidegate loses or delays more
#[derive(Parser)]
#[command(
    bin_name = "cargo xtask soak",
    after_help = "Example:\n  cargo xtask soak --case udp-source-ports --seconds 60"
)]
struct Options {
    /// Which load
    #[arg(long, default_value = "mixed", ignore_case = true)]
    case: Case,
    /// Run for this long, and not for the case's own time
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    seconds: Option<u32>,
    /// Serve the uplinks with tc, and not with XDP
    #[arg(long)]
    no_xdp: bool,
    /// A further flag for the agents, such as --agent-flag=--source-ports=20000-29999; repeatable
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    agent_flag: Vec<String>,
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<()> {
    let mut plan = options.case.plan(options.seconds);
    plan.flags.extend(options.agent_flag);
    if options.no_xdp {
        plan.xdp = Xdp::Off;
    }
    eprintln!("==> Building two clusters, and soaking them for {} s", plan.length().as_secs());
    let report = plan.run()?;
    print!("{report}");
    report.judge()
}
