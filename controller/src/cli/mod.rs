//! The command line.

mod agent;
mod apply;
mod cleanup;
mod cni;
mod doctor;
mod draft;
pub mod explain;
mod flows;
mod graph;
mod history;
pub mod kubectl;
mod log;
mod manual;
mod offline;
pub mod output;
mod plan;
mod policies;
mod prepare_node;
mod probes;
mod remote;
mod services;
mod status;

use std::path::PathBuf;
use std::process::ExitCode;

use tidegate_api::Client;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Folders;
use crate::health::probe::{self, Probe};

#[derive(clap::Parser)]
#[command(name = "tidegate", version, about)]
#[command(after_help = "Example:\n  sudo tidegate doctor")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Balance Services and enforce network policy on this node
    #[command(after_help = "Example:\n  sudo tidegate agent --node-name node-a --manifests ./manifests")]
    Agent(Box<agent::Args>),
    /// Program this node once, from manifests or else from the agent's snapshot, and exit
    #[command(after_help = "Examples:\n  sudo tidegate apply\n  sudo tidegate apply --manifests ./manifests")]
    Apply(Box<apply::Args>),
    /// Show the running agent's hooks, maps and problems
    #[command(after_help = "Example:\n  sudo tidegate status -o json")]
    Status(Query),
    /// List the Services that the running agent serves, with their backends
    #[command(after_help = "Example:\n  sudo tidegate services")]
    Services(Query),
    /// List the policies that select pods on this node, with packets and bytes for each rule
    #[command(after_help = "Example:\n  sudo tidegate policies")]
    Policies(Query),
    /// List the connections in the flow table, or follow policy's verdicts as they fall
    #[command(after_help = "Examples:\n  sudo tidegate flows --pod shop/web\n  \
                            sudo tidegate flows --follow --verdict deny,would-drop -o json")]
    Flows(Box<flows::Args>),
    /// Say whether a connection is allowed, and which policy decides
    Explain(explain::Args),
    /// Show what a change would write, and which open connections it would cut
    Plan(plan::Args),
    /// Write the least NetworkPolicies that allow the traffic in the history
    #[command(after_help = "Example:\n  sudo tidegate draft -n shop > policies.yaml")]
    Draft(draft::Args),
    /// Draw the workloads and their traffic, from the history
    #[command(after_help = "Example:\n  sudo tidegate graph -n shop > shop.svg")]
    Graph(graph::Args),
    /// Check whether this node can run an agent with these flags, and say what to do if not
    #[command(after_help = "Example:\n  sudo tidegate doctor")]
    Doctor(Box<doctor::Args>),
    /// Remove the hooks, maps and snapshot that a stopped agent left, and restore the node's settings
    #[command(after_help = "Example:\n  sudo tidegate cleanup")]
    Cleanup {
        #[command(flatten)]
        folders: Folders,
        /// Then wait to be stopped, as the container of a DaemonSet must
        #[arg(long)]
        stay: bool,
    },
    /// Mount a bpffs if there is none, and set the one sysctl that the agent needs
    #[command(after_help = "Example:\n  sudo tidegate prepare-node")]
    PrepareNode(prepare_node::Args),
    /// Add the gate, which holds a new pod until its policy is in force, to this node's CNI chain
    #[command(after_help = "Example:\n  sudo tidegate install-cni --keep")]
    InstallCni(cni::Install),
    /// Take the gate out of this node's CNI chain, and delete its program
    #[command(after_help = "Example:\n  sudo tidegate remove-cni")]
    RemoveCni(crate::cni::Folders),
    /// Succeed if the agent behind a --probe-socket is live, or ready
    #[command(after_help = "Example:\n  tidegate probe ready --socket /run/tidegate/probe.sock")]
    Probe {
        #[arg(value_enum)]
        probe: Probe,
        /// The agent's --probe-socket
        #[arg(long, value_name = "FILE")]
        socket: PathBuf,
        /// The file of `install-cni --report`. Until that says the gate is in the chain, the node is not ready
        #[arg(long, value_name = "FILE", env = crate::cni::REPORT_VARIABLE)]
        gate_report: Option<PathBuf>,
    },
    /// Print the script that completes these commands in a shell
    #[command(after_help = "Example:\n  tidegate completions bash > /etc/bash_completion.d/tidegate")]
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    #[command(after_help = "Example:\n  sudo tidegate manual /usr/local/share/man/man1")]
    Manual {
        /// Where the pages go. It is created if it is missing
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// For `kubectl tidegate`: pass one line of the control API from standard input to the agent
    #[command(hide = true, after_help = "Example:\n  tidegate ask")]
    Ask(Folders),
    /// For `kubectl tidegate`: run a command until standard input closes
    #[command(hide = true, after_help = "Example:\n  tidegate attached flows")]
    Attached {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
}

/// The flags of a command that asks a running agent.
#[derive(clap::Args)]
struct Query {
    #[command(flatten)]
    folders: Folders,
    #[command(flatten)]
    output: output::Output,
}

impl Query {
    fn client(&self) -> Client {
        Client::new(&self.folders.state_dir)
    }
}

impl Cli {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let done = match self.command {
            Command::Plan(args) => return plan::run(args),
            Command::Doctor(args) => return doctor::run(&args),
            Command::Apply(args) => return apply::run(*args),
            Command::Agent(args) => return agent::run(*args),
            Command::Attached { command } => {
                remote::exit_when_input_closes();
                return <Self as clap::Parser>::parse_from([vec!["tidegate".into()], command].concat()).run();
            }
            Command::Ask(folders) => remote::ask(&folders),
            Command::Status(query) => status::run(&query),
            Command::Services(query) => services::run(&query),
            Command::Policies(query) => policies::run(&query),
            Command::Flows(args) => flows::run(&args),
            Command::Draft(args) => draft::run(&args),
            Command::Graph(args) => graph::run(&args),
            Command::Explain(args) => explain::run(args),
            Command::Cleanup { folders, stay: false } => cleanup::run(&folders),
            Command::Cleanup { folders, stay: true } => cleanup::run_and_stay(&folders),
            Command::PrepareNode(args) => prepare_node::run(&args),
            Command::InstallCni(args) => cni::install(&args),
            Command::RemoveCni(folders) => cni::remove(&folders),
            Command::Probe { probe, socket, gate_report } => probe::ask(&socket, probe).and_then(|()| {
                gate_report
                    .filter(|_| probe == Probe::Ready)
                    .map_or(Ok(()), |it| crate::cni::check_report(&it))
            }),
            Command::Completions { shell } => manual::print_completions(shell),
            Command::Manual { folder } => manual::write_pages(&folder),
        };
        done.map(|()| ExitCode::SUCCESS)
    }
}

/// A container's first process ignores the signals that it does not handle.
async fn until_stopped(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        ended = work => ended,
    }
}
