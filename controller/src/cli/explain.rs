//! `tidegate explain`: what the compiled tables make of a connection.

pub mod text;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tidegate_api::answer::Answer;
use tidegate_api::question::{End, Port, Question};
use tidegate_api::{Client, command};

use super::offline::{OfflineArgs, ensure_no_problems, list_problems};
use super::output::{self, Format, Output};
use super::probes;
use crate::config::Folders;

const EXAMPLES: &str = "Examples:
  sudo tidegate explain --from shop/client --to shop/service/web --port 80/TCP
  tidegate explain --manifests ./deploy --from shop/deployment/client --to api.example.com --port 443
  tidegate explain --manifests ./deploy --probes probes.tsv";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The client: a pod, a workload or an address
    #[arg(long, value_name = "NS/POD|IP", required_unless_present = "probes")]
    from: Option<End>,
    /// The server: a pod, a workload, NS/service/NAME, a domain name, or any address, a Service's included
    #[arg(long, value_name = "NS/POD|DOMAIN|IP", required_unless_present = "probes")]
    to: Option<End>,
    /// The destination port, with TCP (the default), UDP or SCTP
    #[arg(long, value_name = "80/TCP", required_unless_present = "probes")]
    port: Option<Port>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    folders: Folders,
    #[command(flatten)]
    offline: OfflineArgs,
    /// Many questions: tab-separated `from to protocol port`, under a header line
    #[arg(long, value_name = "FILE", conflicts_with_all = ["from", "to", "port"], requires = "manifests")]
    probes: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(path) = &args.offline.manifests {
        return args.read(path);
    }
    let request = command::Explain { question: args.question()? };
    let answer = Client::new(&args.folders.state_dir).ask_in_turn(&request)?;
    args.print(&answer)?;
    ensure!(
        answer.kernel.is_none_or(|kernel| kernel.agrees != Some(false)),
        "the kernel does not do what the agent expects; look for problems in `tidegate status`. \
         If something else has changed the maps, restarting the agent repairs them"
    );
    Ok(())
}

impl Args {
    fn question(&self) -> Result<Question> {
        let question = || Some(Question { from: self.from.clone()?, to: self.to.clone()?, port: self.port? });
        question().context("give --from, --to and --port, or --probes")
    }

    fn print(&self, answer: &Answer) -> Result<()> {
        match self.output.format {
            Format::Table => output::print(text::of(answer)),
            Format::Json => output::print_json(answer),
        }
    }

    fn read(&self, manifests: &Path) -> Result<()> {
        let offline = self.offline.settings();
        let loaded = offline.load(manifests)?;
        list_problems(&loaded.problems);
        let problem_count = loaded.problems.len();
        ensure!(
            !loaded.events.is_empty() || !loaded.placements.is_empty(),
            "found no usable pod, workload, policy or Service in {}",
            manifests.display()
        );
        let world = offline.world(loaded)?;
        if let Some(path) = &self.probes {
            let probes = probes::read(path)?;
            let questions: Vec<_> = probes.iter().map(|probe| &probe.question).collect();
            let verdicts = offline.ask_each(&world, &questions, |simulation, index| {
                simulation.verdict(questions[index]).with_context(|| probes::place(path, probes[index].line))
            })?;
            probes::print(probes.iter().zip(verdicts), self.output.format)?;
        } else {
            let question = self.question()?;
            offline
                .ask_each(&world, &[&question], |simulation, _| self.print(&simulation.answer(&question)?))?;
        }
        ensure_no_problems(problem_count)
    }
}
