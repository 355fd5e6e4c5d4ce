//! `kubectl tidegate flows`: the open connections, or the history.

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::agent::{Agent, remark};
use super::filters::Filters;
use super::fleet::Fleet;
use super::history;
use super::report::{Format, Output, warn};
use crate::cli::flows::{Attributed, LISTED_ROWS, lines, paths};
use crate::cli::history::Period;
use crate::cli::output::{self, Table};
use crate::config::parse_duration;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    pub output: Output,
    /// Print verdicts as they fall, until interrupted. JSON comes as one object a line
    #[arg(short, long)]
    pub follow: bool,
    /// List the paths that were used in this period, up to now, from the history of the last day
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, conflicts_with_all = ["follow", "pod"])]
    since: Option<Duration>,
    /// Stop after this many rows [default: 10000, or none with --follow or --since]
    #[arg(long, value_name = "ROWS")]
    pub limit: Option<NonZeroUsize>,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(Serialize)]
pub(super) struct NodeRow<'a> {
    pub node: &'a str,
    #[serde(flatten)]
    pub row: Attributed,
}

pub(super) async fn run(fleet: &Fleet, args: &Args) -> Result<ExitCode> {
    match args.since {
        Some(since) => list_paths(fleet, args, Period { since }).await,
        None => list_connections(fleet, args).await,
    }
}

async fn list_connections(fleet: &Fleet, args: &Args) -> Result<ExitCode> {
    let limit = args.limit.map_or(LISTED_ROWS, NonZeroUsize::get);
    let command = [vec!["flows".into(), format!("--limit={limit}")], args.filters.flags(fleet)].concat();
    let command = Vec::from_iter(command.iter().map(String::as_str));
    let ask = async |agent: &Agent| agent.run_with_remarks::<Vec<Attributed>>(&command).await;
    let (mut rows, mut found, mut notes) = (Vec::new(), 0, Vec::new());
    let take = |node, (more, remarks): (Vec<Attributed>, String)| {
        notes.extend(remarks.lines().map(|line| format!("{node}: {}", remark(line))));
        found += more.len();
        rows.extend(more.into_iter().take(limit - rows.len()).map(|row| NodeRow { node, row }));
    };
    let coverage = fleet.gather(&ask, take).await?;
    notes.sort();
    notes.extend(
        (found > limit).then(|| format!("showing {limit} of {found} rows; filter them, or raise --limit")),
    );
    notes.iter().for_each(warn);

    // The two ends of a connection come together.
    rows.sort_by_key(|NodeRow { node, row: Attributed { row, .. } }| {
        (row.client.socket(), row.server.socket(), row.direction.clone(), *node)
    });
    let table = || {
        let mut table = Table::new(["NODE"].into_iter().chain(lines::HEADER));
        rows.iter().for_each(|it| table.row([it.node.into()].into_iter().chain(lines::cells(&it.row))));
        table
    };
    coverage.conclude(coverage.print(args.output, &json!({"flows": rows, "notes": notes}), table))
}

async fn list_paths(fleet: &Fleet, args: &Args, period: Period) -> Result<ExitCode> {
    let (filter, limit) = (args.filters.parse(fleet)?, args.limit.map(NonZeroUsize::get));
    let (mut history, coverage) = history::read(fleet, period).await?;
    if args.output.format == Format::Table {
        return coverage.conclude(paths::print(history, &filter, limit, output::Format::Table));
    }
    history.paths.retain(|entry| filter.admits_path(entry));
    if let Some(limit) = limit.filter(|&limit| limit < history.paths.len()) {
        warn(format_args!("showing {limit} of {} rows; filter them, or raise --limit", history.paths.len()));
        history.paths.truncate(limit);
    }
    coverage.conclude(coverage.print_data(args.output, &history))
}
