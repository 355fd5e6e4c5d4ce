//! `tidegate plan`: what a change would write, and which connections it would cut.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use tidegate_api::plan::{Affected, Change, Effect, Forecast, MapCost};
use tidegate_api::{Client, MAX_REQUEST_BYTES, command};
use tidegate_core::text::printable;
use tidegate_kube::manifests;

use super::offline::{OfflineArgs, ensure_no_problems, list_problems};
use super::output::{self, Format, Output, Table};
use super::probes;
use crate::config::Folders;

/// 1 is any error, and 2 a mistake on the command line.
pub const WOULD_CUT: u8 = 3;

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
    offline: OfflineArgs,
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
            let (size, most) = (serde_json::to_vec(&change)?.len() as u64, MAX_REQUEST_BYTES);
            ensure!(size < most - 1024, "the change is larger than {} MiB; plan it in parts", most >> 20);
            Client::new(&args.folders.state_dir).ask_in_turn(&command::Plan { change })?
        }
    };
    list_problems(&forecast.problems);
    match args.output.format {
        Format::Table => output::print(text(&forecast))?,
        Format::Json => output::print_json(&forecast)?,
    }
    ensure_no_problems(forecast.problems.len())?;
    Ok(if forecast.cut.unwrap_or(0) > 0 { WOULD_CUT.into() } else { ExitCode::SUCCESS })
}

impl Args {
    fn forecast(&self, manifests: &Path, change: &Change) -> Result<Forecast> {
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
                let port = if *port == 0 { protocol.clone() } else { format!("{port}/{protocol}") };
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
        Ok(())
    })
}
