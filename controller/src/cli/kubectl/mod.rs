//! `kubectl tidegate`: a command on every node, through the API server, with the answers merged.

mod agent;
mod doctor;
mod explain;
mod filters;
mod fleet;
mod flows;
mod follow;
mod history;
mod plan;
mod policies;
mod progress;
mod report;
mod services;
mod settings;
mod status;
mod wait;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use self::fleet::Fleet;
use self::report::{Output, warn};
use self::settings::Settings;
use super::{draft, graph};

/// kubectl looks for a program of this name on `PATH`.
const PROGRAM: &str = "kubectl-tidegate";

const EXIT_STATUSES: &str =
    "Exit status: 0 for a whole answer, 4 if a node did not answer, 1 or 2 after an error.

Example:
  kubectl tidegate flows -n shop --since 15m --verdict deny,would-drop";

/// Ask the Tidegate agents of a cluster, and merge their answers
#[derive(Parser)]
#[command(name = PROGRAM, bin_name = "kubectl tidegate", version, after_help = EXIT_STATUSES)]
struct Plugin {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each agent's state and problems
    #[command(after_help = "Example:\n  kubectl tidegate status")]
    Status(Output),
    /// List each Service's frontends, and the nodes on which they differ
    #[command(after_help = "Example:\n  kubectl tidegate services -A")]
    Services(Output),
    /// List the policies, with packets and bytes for each rule, and those that select no pod
    #[command(after_help = "Example:\n  kubectl tidegate policies -n shop")]
    Policies(Output),
    /// List the open connections or the history, or follow policy's verdicts as they fall
    #[command(after_help = "Examples:\n  kubectl tidegate flows -n shop --since 1h\n  \
                            kubectl tidegate flows -A --follow --verdict deny")]
    Flows(flows::Args),
    /// Say whether a connection is allowed, and which policy decides
    #[command(
        after_help = "Example:\n  kubectl tidegate explain -n shop --from client --to service/web --port 80"
    )]
    Explain(explain::Args),
    /// Show which open connections, and which paths of the history, a change would deny. If any, exit with 3
    #[command(after_help = "Example:\n  kubectl tidegate plan -n shop -f policies.yaml")]
    Plan(plan::Args),
    /// Check each node with its agent's flags, and say what to do about what is wrong
    #[command(after_help = "Example:\n  kubectl tidegate doctor --node node-a")]
    Doctor(Output),
    /// Write the least NetworkPolicies that allow the traffic in the history
    #[command(after_help = "Example:\n  kubectl tidegate draft -n shop > policies.yaml")]
    Draft(draft::Options),
    /// Draw the workloads and their traffic, from the history
    #[command(after_help = "Example:\n  kubectl tidegate graph -n shop > shop.svg")]
    Graph(graph::Options),
    /// Wait until a policy is in force on every node that has a pod which it selects
    #[command(after_help = "Examples:\n  kubectl tidegate wait policy web -n shop\n  \
                            kubectl tidegate wait policy clusternetworkpolicy/guard --timeout 2m")]
    Wait(wait::Args),
}

pub fn is_called() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(PROGRAM))
}

pub fn run() -> ExitCode {
    let plugin = Plugin::parse();
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(plugin.run());
        // A credential plugin or a name lookup that timed out may still hold a thread.
        runtime.shutdown_background();
        outcome
    };
    run().unwrap_or_else(|error| {
        warn(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

impl Plugin {
    async fn run(self) -> Result<ExitCode> {
        let fleet = Fleet::find(self.settings).await?;
        match self.command {
            Command::Status(output) => status::run(&fleet, output).await,
            Command::Services(output) => services::run(&fleet, output).await,
            Command::Policies(output) => policies::run(&fleet, output).await,
            Command::Flows(args) if args.follow => follow::run(fleet, &args).await,
            Command::Flows(args) => flows::run(&fleet, &args).await,
            Command::Explain(args) => explain::run(&fleet, &args).await,
            Command::Plan(args) => plan::run(&fleet, args).await,
            Command::Doctor(output) => doctor::run(&fleet, output).await,
            Command::Draft(options) => {
                let (history, coverage) = history::read(&fleet, options.period).await?;
                coverage.conclude(draft::print(&options, &fleet.namespaces(), &history))
            }
            Command::Graph(options) => {
                let (history, coverage) = history::read(&fleet, options.period).await?;
                coverage.conclude(graph::print(&options, &fleet.namespaces(), &history))
            }
            Command::Wait(args) => wait::run(fleet, &args).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_example_in_the_help_and_the_docs_is_accepted() {
        let command = Plugin::command();
        let helps = command.get_subcommands().map(|it| it.get_after_help().expect("an example").to_string());
        let page = include_str!("../../../../docs/kubectl.md");
        let text = Vec::from_iter(helps.chain([EXIT_STATUSES.into(), page.into()])).join("\n");
        let examples =
            Vec::from_iter(text.lines().filter_map(|it| it.trim().strip_prefix("kubectl tidegate ")));
        assert!(examples.len() > command.get_subcommands().count());
        for example in examples {
            let words = example.split_whitespace().take_while(|word| ![">", "|", "#"].contains(word));
            if let Err(error) = Plugin::try_parse_from([PROGRAM].into_iter().chain(words)) {
                panic!("{example}: {error}");
            }
        }
    }
}
