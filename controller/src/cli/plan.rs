//! `tidegate plan`: what a change would write, and which connections it would cut.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use tidegate_core::model::Name;

use super::offline::{Offline, World, ensure_no_problems, list_problems};
use super::output::{self, Format, Output};
use super::probes;
use crate::agent::{Folders, control, what_if};
use crate::refusals::refusals;
use crate::what_if::{Affected, Change, Forecast, difference, overlay};
use tidegate_kube::manifests;

/// 1 is any error, and 2 a mistake on the command line.
const WOULD_CUT: u8 = 3;

const EXAMPLES: &str = "Exit status: 0 if it would cut no connection, 3 if it would, 1 or 2 after an error.

Examples:
  sudo tidegate plan -f deny-all.yaml
  sudo tidegate plan --delete shop/networkpolicy/web
  tidegate plan --manifests ./deploy -f deny-all.yaml --probes must-work.tsv";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Objects to create or replace: a file, a folder, or - for standard input; repeatable
    #[arg(short = 'f', long = "filename", value_name = "PATH", required_unless_present = "deletions")]
    files: Vec<PathBuf>,
    /// An object to delete; repeatable
    #[arg(long = "delete", value_name = "[NS/]KIND/NAME")]
    deletions: Vec<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    folders: Folders,
    #[command(flatten)]
    offline: Offline,
    /// The connections to take as open, in the format of `explain --probes`
    #[arg(long, value_name = "FILE", requires = "manifests")]
    probes: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut change = Change { files: Vec::new(), deletions: args.deletions.clone() };
    for path in &args.files {
        let files = manifests::read_texts(if path == "-" { Path::new("/dev/stdin") } else { path })?;
        ensure!(!files.is_empty(), "{} holds no .yaml, .yml or .json file", path.display());
        change.files.extend(files);
    }
    let forecast = match &args.offline.manifests {
        Some(path) => args.forecast(path, &change)?,
        None => {
            let (size, most) = (serde_json::to_vec(&change)?.len() as u64, control::MAX_REQUEST_BYTES);
            ensure!(size < most - 1024, "the change is larger than {} MiB; plan it in parts", most >> 20);
            what_if::ask(&args.folders.state_dir, what_if::Request::Plan(change))?
        }
    };
    list_problems(&forecast.problems);
    match args.output.format {
        Format::Table => output::print(&forecast)?,
        Format::Json => output::print_json(&forecast)?,
    }
    ensure_no_problems(forecast.problems.len())?;
    Ok(if forecast.cut.unwrap_or(0) > 0 { WOULD_CUT.into() } else { ExitCode::SUCCESS })
}

impl Args {
    fn forecast(&self, manifests: &Path, change: &Change) -> Result<Forecast> {
        let offline = &self.offline;
        let (base, (change, deletions)) = (offline.load(manifests)?, change.read(offline.node_name())?);
        let mut problems: Vec<_> =
            base.problems.iter().chain(&change.problems).map(ToString::to_string).collect();
        let changed = overlay(base.clone(), change, &deletions)?;

        let mut stand_ins = offline.stand_ins();
        let before = World::new(base, &mut stand_ins, None)?;
        let mut simulation = offline.simulate(&before, offline.node_name())?;
        simulation.attach(self.local_pods(&before));
        simulation.sync()?;
        let after = World::new(changed, &mut stand_ins, Some(&simulation.engine))?;
        simulation.observe(difference(&before.events, &after.events));
        simulation.attach(self.local_pods(&after));
        let report = simulation.sync()?;
        problems.extend(refusals(&simulation.engine));

        let mut notes = Vec::new();
        match &offline.node_name {
            None => notes.push("That is for one node with every pod; --node-name picks a real one.".into()),
            Some(node) if simulation.engine.local_pods().next().is_none() => {
                notes.push(format!("No pod is on {node}, so policy costs nothing there."));
            }
            Some(_) => {}
        }
        let connections =
            self.probes.as_ref().map(|path| self.affected(path, &before, &after)).transpose()?;
        if connections.is_none() {
            notes.push("Manifests have no open connections; --probes names some.".into());
        }
        Ok(Forecast { notes, problems, ..Forecast::new(&report, connections) })
    }

    /// A pod that names no node may come to any.
    fn local_pods<'a>(&'a self, world: &'a World) -> impl Iterator<Item = &'a Name> {
        let is_here =
            |node: &str| node.is_empty() || self.offline.node_name.as_ref().is_none_or(|here| here == node);
        world.places.pods.iter().filter(move |(_, placement)| is_here(&placement.node)).map(|(name, _)| name)
    }

    fn affected(&self, path: &Path, before: &World, after: &World) -> Result<Vec<Affected>> {
        let probes = probes::read(path)?;
        let questions: Vec<_> = probes.iter().map(|probe| &probe.question).collect();
        let answers =
            |world| self.offline.ask_each(world, &questions, |it, index| Ok(it.answer(questions[index])));
        let mut affected = Vec::new();
        for ((probe, old), new) in probes.iter().zip(answers(before)?).zip(answers(after)?) {
            affected.extend(Affected::between(old.with_context(|| probes::place(path, probe.line))?, new));
        }
        affected.sort_by_key(|connection| connection.fate);
        Ok(affected)
    }
}
