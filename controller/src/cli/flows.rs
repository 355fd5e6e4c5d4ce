//! `tidegate flows`.

mod attributed;
mod filter;
mod isolation;
pub mod lines;
pub mod paths;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
pub use attributed::Attributed;
pub use filter::Filter;
use tidegate_api::flows::{BATCH, News, Poll, Row};
use tidegate_api::{Client, command};
use tidegate_datapath::bpf::{Dns, FlowTable, LEASE};

use super::Query;
use super::history::Period;
use super::output::{Format, Table, print_json, print_to_reader};
use crate::config::parse_duration;

/// The command may share the agent's memory limit, and a full table would not fit.
pub const LISTED_ROWS: usize = 10_000;
const POLL_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: Query,

    /// Print verdicts as they fall, until interrupted. JSON comes as one object a line
    #[arg(short, long)]
    follow: bool,

    /// List the paths that were used in this period, up to now, from the history of the last day
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, conflicts_with_all = ["follow", "pod"])]
    since: Option<Duration>,

    /// Stop after this many rows [default: 10000, or none with --follow or --since]
    #[arg(long, value_name = "ROWS")]
    limit: Option<NonZeroUsize>,

    #[command(flatten)]
    filter: Filter,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(since) = args.since {
        let history = Period { since }.read(&args.query.client())?;
        return paths::print(
            history,
            &args.filter,
            args.limit.map(NonZeroUsize::get),
            args.query.output.format,
        );
    }
    if args.follow { follow(args) } else { list(args) }
}

/// Reads the maps itself, so the agent only gives names, and need not run.
fn list(Args { query, limit, filter, .. }: &Args) -> Result<()> {
    let table = FlowTable::open(&query.folders.pin_dir)
        .context("cannot read the flow table: run this as root, with the agent's version and --pin-dir")?;
    let limit = limit.map_or(LISTED_ROWS, NonZeroUsize::get);
    let (mut rows, mut batch, mut matches, mut named) = (Vec::new(), Vec::new(), 0, Ok(()));
    let knows_isolation = isolation::is_known(&query.client(), filter.has_policy());
    let dns = learnt_names(query);
    let mut sift = |batch: &mut Vec<Attributed>| {
        if named.is_ok() {
            named = fill_in_names(&query.client(), batch, knows_isolation);
        }
        batch.retain(|row| filter.admits(row));
        dns.iter().for_each(|dns| batch.iter_mut().for_each(|row| row.fill_in_domains(dns)));
        matches += batch.len();
        rows.extend(batch.drain(..).take(limit - rows.len()));
    };
    table.visit(|connection| {
        batch.push(Row { state: Some(connection.state.name().into()), ..Row::new(&connection, None) }.into());
        if batch.len() == BATCH {
            sift(&mut batch);
        }
    })?;
    sift(&mut batch);
    match named {
        Err(error) if filter.needs_names() => return Err(error),
        Err(error) => eprintln!("tidegate: names are missing: {error:#}"),
        Ok(()) => {}
    }
    if matches > limit {
        eprintln!("tidegate: showing {limit} of {matches} rows; filter them, or raise --limit");
    }

    rows.sort_by_key(|Attributed { row, .. }| {
        (row.client.socket(), row.server.socket(), row.direction.clone())
    });
    if query.output.format == Format::Json {
        return print_json(&rows);
    }
    let mut table = Table::new(lines::HEADER);
    rows.iter().for_each(|row| table.row(lines::cells(row)));
    table.print()
}

fn follow(Args { query, limit, filter, .. }: &Args) -> Result<()> {
    let (client, dns) = (query.client(), learnt_names(query));
    let knows_isolation = isolation::is_known(&client, filter.has_policy());
    let (mut since, mut room, mut last_poll) =
        (None, limit.map_or(usize::MAX, NonZeroUsize::get), Instant::now());
    loop {
        let news = client.ask(&Poll { outcomes: filter.verdicts(), since })?;
        let News { rows, lost, position } = news.map_err(Error::msg)?;
        if since.replace(position).is_none() {
            eprintln!("tidegate: following verdicts");
        } else if last_poll.elapsed() > LEASE {
            eprintln!(
                "tidegate: verdicts may be missing after a pause of {} s",
                last_poll.elapsed().as_secs()
            );
        }
        last_poll = Instant::now();
        if lost > 0 {
            eprintln!("tidegate: {lost} verdicts were lost to the rate limit or a full buffer");
        }

        let mut rows = Vec::from_iter(rows.into_iter().map(Attributed::from));
        fill_in_names(&client, &mut rows, knows_isolation)?;
        dns.iter().for_each(|dns| rows.iter_mut().for_each(|row| row.fill_in_domains(dns)));
        let mut text = String::new();
        for row in rows.iter().filter(|row| filter.admits(row)).take(room) {
            text += &if query.output.format == Format::Json {
                serde_json::to_string(row)?
            } else {
                lines::line(row)
            };
            text.push('\n');
            room -= 1;
        }
        if !print_to_reader(text)? || room == 0 {
            return Ok(());
        }
        std::thread::sleep(POLL_PERIOD.saturating_sub(last_poll.elapsed()));
    }
}

/// An agent of the last release has no such maps.
fn learnt_names(query: &Query) -> Option<Dns> {
    Dns::open(&query.folders.pin_dir).ok()
}

fn fill_in_names(client: &Client, rows: &mut [Attributed], knows_isolation: bool) -> Result<()> {
    let things: BTreeSet<_> =
        rows.iter_mut().flat_map(|it| it.row.blanks()).map(|(thing, _)| thing).collect();
    let mut names = BTreeMap::new();
    for batch in Vec::from_iter(things).chunks(BATCH) {
        let found = client.ask(&command::Names { of: batch.into() })?;
        names.extend(batch.iter().cloned().zip(found));
    }
    for (thing, blank) in rows.iter_mut().flat_map(|it| it.row.blanks()) {
        *blank = names.get(&thing).cloned().flatten();
    }
    if knows_isolation { isolation::fill_in(client, rows) } else { Ok(()) }
}
