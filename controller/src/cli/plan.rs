//! `tidegate plan`: what a change would write, and which traffic it would cut.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use tidegate_api::command::Command;
use tidegate_api::flows::with_domains;
use tidegate_api::plan::{Affected, Change, Effect, Forecast, LostPath, MapCost};
use tidegate_api::{Client, MAX_REQUEST_BYTES, command};
use tidegate_core::text::printable;
use tidegate_kube::manifests;

use super::flows::paths;
use super::history::{Period, warn_of_gaps};
use super::offline::{OfflineArgs, ensure_no_problems, list_problems};
use super::output::{self, Format, Output, Table};
use super::probes;
use crate::config::Folders;

/// 1 is any error, and 2 a mistake on the command line.
pub const WOULD_CUT: u8 = 3;

const EXAMPLES: &str = "Exit status: 3 if it would cut a connection or deny a path that was used, 0 if not, 1 or 2 after an error.

Examples:
  sudo tidegate plan -n shop -f deny-all.yaml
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
    /// The namespace of the objects that name none [default: default]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    folders: Folders,
    #[command(flatten)]
    offline: OfflineArgs,
    /// The connections to take as open, in the format of `explain --probes`
    #[arg(long, value_name = "FILE", requires = "manifests")]
    probes: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let change = read_change(&args.files, &args.deletions)?;
    let forecast = match &args.offline.manifests {
        Some(path) => args.forecast(path, &change)?,
        None => args.ask(change)?,
    };
    list_problems(&forecast.problems);
    warn_of_gaps(&forecast.gaps);
    match args.output.format {
        Format::Table => output::print(text(&forecast))?,
        Format::Json => output::print_json(&forecast)?,
    }
    ensure_no_problems(forecast.problems.len())?;
    Ok(if forecast.denies_traffic() { WOULD_CUT.into() } else { ExitCode::SUCCESS })
}

pub fn read_change(paths: &[PathBuf], deletions: &[String]) -> Result<Change> {
    let mut change = Change { files: Vec::new(), deletions: deletions.into() };
    for path in paths {
        let files = manifests::read_texts(if path == "-" { Path::new("/dev/stdin") } else { path })?;
        ensure!(!files.is_empty(), "{} holds no .yaml, .yml or .json file", path.display());
        change.files.extend(files);
    }
    Ok(change)
}

impl Args {
    fn ask(&self, change: Change) -> Result<Forecast> {
        let (size, most) = (serde_json::to_vec(&change)?.len() as u64, MAX_REQUEST_BYTES);
        ensure!(size < most - 1024, "the change is larger than {} MiB; plan it in parts", most >> 20);
        let (client, namespace) = (Client::new(&self.folders.state_dir), self.namespace.clone());
        if namespace.is_some() || client.version()? >= command::PlanWithHistory::SINCE {
            let seconds = self.period.since.as_secs();
            return client.ask_in_turn(&command::PlanWithHistory { change, namespace, seconds });
        }
        let mut forecast = client.ask_in_turn(&command::Plan { change })?;
        forecast
            .notes
            .push("This agent's release keeps no history, so only open connections were judged.".into());
        Ok(forecast)
    }

    fn forecast(&self, manifests: &Path, change: &Change) -> Result<Forecast> {
        let change = (change, self.namespace.as_deref().unwrap_or_default());
        let Some(path) = &self.probes else {
            return self.offline.settings().plan(manifests, change, None, |_| String::new());
        };
        let probes = probes::read(path)?;
        let questions = Vec::from_iter(probes.iter().map(|probe| &probe.question));
        self.offline
            .settings()
            .plan(manifests, change, Some(&questions), |at| probes::place(path, probes[at].line))
    }
}

pub fn text(forecast: &Forecast) -> impl Display {
    fmt::from_fn(move |f| {
        write!(
            f,
            "The change would write {} map entries and delete {}.",
            forecast.written, forecast.deleted
        )?;
        match forecast.cut {
            None => writeln!(f)?,
            Some(0) => writeln!(f, " It would cut no connection.")?,
            Some(1) => writeln!(f, " It would cut 1 connection.")?,
            Some(count) => writeln!(f, " It would cut {count} connections.")?,
        }
        let lost = forecast.history.as_deref().unwrap_or_default();
        match lost.iter().filter(|path| path.effect == Effect::Cut).count() {
            _ if forecast.history.is_none() => {}
            0 => writeln!(f, "It would deny no path in the history.")?,
            1 => writeln!(f, "It would deny 1 path in the history.")?,
            count => writeln!(f, "It would deny {count} paths in the history.")?,
        }
        for note in &forecast.notes {
            writeln!(f, "{}", printable(note))?;
        }
        if !forecast.maps.is_empty() {
            let mut table = Table::new(["MAP", "WRITTEN", "DELETED"]);
            for MapCost { map, written, deleted } in &forecast.maps {
                table.row([map, &written.to_string(), &deleted.to_string()]);
            }
            write!(f, "\n{table}")?;
        }
        if !forecast.connections.is_empty() {
            let mut table = Table::new(["FATE", "COUNT", "CLIENT", "SERVER", "PORT", "SERVICE", "REASON"]);
            for Affected { effect, count, client, server, protocol, port, service, reason } in
                &forecast.connections
            {
                let effect = match effect {
                    Effect::Cut => "cut",
                    Effect::Kept => "kept",
                    Effect::WouldDrop => "would drop",
                };
                let port = paths::port(protocol, *port);
                let service = service.as_deref().unwrap_or("-");
                table.row([
                    effect,
                    &count.to_string(),
                    &client.label(),
                    &server.label(),
                    &port,
                    service,
                    reason,
                ]);
            }
            write!(f, "\n{table}")?;
        }
        if !lost.is_empty() {
            write!(f, "\n{}", history_table(lost))?;
        }
        Ok(())
    })
}

fn history_table(lost: &[LostPath]) -> Table {
    let mut table =
        Table::new(["FATE", "COUNT", "LAST USED", "CLIENT", "SERVER", "PORT", "SERVICE", "REASON"]);
    for LostPath { effect, client, server, domains, protocol, port, service, usage, reason } in lost {
        table.row([
            if *effect == Effect::Cut { "denied" } else { "would drop" }.into(),
            usage.count.to_string(),
            paths::ago(Timestamp::now().duration_since(usage.last).as_secs()),
            client.to_string(),
            with_domains(server, domains),
            paths::port(protocol, *port),
            service.clone().unwrap_or("-".into()),
            reason.clone(),
        ]);
    }
    table
}
