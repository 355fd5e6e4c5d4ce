//! The command line.

mod agent;
mod cleanup;
pub mod explain;
pub mod output;
mod plan;
mod services;
mod status;

use std::process::ExitCode;

use crate::agent::Folders;

#[derive(clap::Parser)]
#[command(name = "tidegate", version, about)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Balance Services and enforce network policy on this node
    #[command(after_help = "Example:\n  sudo tidegate agent --node-name node-a --manifests ./manifests")]
    Agent(Box<agent::Args>),
    /// Show the running agent's hooks, maps and problems
    #[command(after_help = "Example:\n  sudo tidegate status -o json")]
    Status(Query),
    /// List the Services that the running agent serves, with their backends
    #[command(after_help = "Example:\n  sudo tidegate services")]
    Services(Query),
    /// Say whether a connection is allowed, and which policy decides
    Explain(explain::Args),
    /// Show what a change would write, and which open connections it would cut
    Plan(plan::Args),
    /// Remove the hooks and maps that a stopped agent left in the kernel
    #[command(after_help = "Example:\n  sudo tidegate cleanup")]
    Cleanup(Folders),
}

/// The flags of a command that asks a running agent.
#[derive(clap::Args)]
struct Query {
    #[command(flatten)]
    folders: Folders,
    #[command(flatten)]
    output: output::Output,
}

impl Cli {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let done = match self.command {
            Command::Plan(args) => return plan::run(args),
            Command::Agent(args) => agent::run(*args),
            Command::Status(query) => status::run(&query),
            Command::Services(query) => services::run(&query),
            Command::Explain(args) => explain::run(args),
            Command::Cleanup(folders) => cleanup::run(&folders),
        };
        done.map(|()| ExitCode::SUCCESS)
    }
}
