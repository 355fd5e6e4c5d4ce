//! `kubectl tidegate plan`.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tidegate_api::client::encode;
use tidegate_api::command::PlanWithHistory;
use tidegate_api::plan::{Affected, Effect, Forecast, LostPath, MapCost};

use super::fleet::Fleet;
use super::history;
use super::report::Output;
use crate::cli::history::{Period, warn_of_gaps};
use crate::cli::offline::{ensure_no_problems, list_problems};
use crate::cli::plan::{WOULD_CUT, read_change, text};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Objects to create or replace: a file, a folder, or - for standard input; repeatable
    #[arg(short = 'f', long = "filename", value_name = "PATH", required_unless_present = "deletions")]
    files: Vec<PathBuf>,
    /// An object to delete; repeatable
    #[arg(long = "delete", value_name = "[NS/]KIND/NAME")]
    deletions: Vec<String>,
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn run(fleet: &Fleet, Args { files, deletions, period, output }: Args) -> Result<ExitCode> {
    let change = read_change(&files, &deletions)?;
    let namespace = Some(fleet.namespace()?.into());
    let request = PlanWithHistory { change, namespace, seconds: period.since.as_secs() };
    // One that is too large is no node's fault.
    encode(&request)?;
    let (forecasts, coverage) = fleet.collect(async |agent| agent.ask_in_turn(&request).await).await?;
    let mut forecast = merge(forecasts.into_values());
    forecast.gaps.splice(..0, history::gaps(&coverage, period));
    forecast
        .notes
        .extend((!coverage.is_complete()).then(|| "Only the nodes that answered are counted.".into()));

    list_problems(&forecast.problems);
    warn_of_gaps(&forecast.gaps);
    let outcome = coverage.print(output, &forecast, || text(&forecast));
    let outcome = outcome.and_then(|()| ensure_no_problems(forecast.problems.len()));
    let status = if forecast.denies_traffic() { WOULD_CUT.into() } else { ExitCode::SUCCESS };
    coverage.conclude_with(outcome.map(|()| status))
}

/// The nodes at both ends of a connection report it. So counts add up within a node, and the largest node's holds.
fn merge(forecasts: impl Iterator<Item = Forecast>) -> Forecast {
    let (mut sum, mut maps) = (Forecast::default(), BTreeMap::new());
    let (mut connections, mut paths) = (BTreeMap::new(), None::<BTreeMap<_, _>>);
    let (mut notes, mut problems) = (BTreeSet::new(), Vec::new());
    for forecast in forecasts {
        sum.written += forecast.written;
        sum.deleted += forecast.deleted;
        sum.cut = sum.cut.or(forecast.cut);
        sum.gaps.extend(forecast.gaps);
        notes.extend(forecast.notes);
        problems.extend(Vec::from_iter(forecast.problems.into_iter().filter(|it| !problems.contains(it))));
        fold(&mut maps, forecast.maps, |it| it.map.clone(), add_cost);

        let ends =
            |it: &Affected| (it.effect, it.client.address, it.server.address, it.protocol.clone(), it.port);
        let mut own = BTreeMap::new();
        fold(&mut own, forecast.connections, ends, |one, other| {
            join_connections(one, other, usize::saturating_add)
        });
        fold(&mut connections, own.into_values(), ends, |one, other| {
            join_connections(one, other, usize::max)
        });

        if let Some(lost) = forecast.history {
            let ends = |it: &LostPath| {
                (it.effect, it.client.clone(), it.server.clone(), it.protocol.clone(), it.port)
            };
            let mut own = BTreeMap::new();
            fold(&mut own, lost, ends, |one, other| join_paths(one, other, u64::saturating_add));
            fold(paths.get_or_insert_default(), own.into_values(), ends, |one, other| {
                join_paths(one, other, u64::max)
            });
        }
    }
    let cut = connections.values().filter(|it| it.effect == Effect::Cut).map(|it| it.count).sum();
    Forecast {
        maps: maps.into_values().collect(),
        cut: sum.cut.map(|_| cut),
        connections: connections.into_values().collect(),
        history: paths.map(|paths| paths.into_values().collect()),
        notes: notes.into_iter().collect(),
        problems,
        ..sum
    }
}

fn fold<K: Ord, T>(
    all: &mut BTreeMap<K, T>,
    more: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
    join: impl Fn(&mut T, T),
) {
    for item in more {
        match all.entry(key(&item)) {
            Entry::Occupied(mut known) => join(known.get_mut(), item),
            Entry::Vacant(place) => drop(place.insert(item)),
        }
    }
}

fn add_cost(one: &mut MapCost, other: MapCost) {
    one.written += other.written;
    one.deleted += other.deleted;
}

/// Only the client's node knows the Service.
fn join_connections(one: &mut Affected, other: Affected, count: fn(usize, usize) -> usize) {
    one.count = count(one.count, other.count);
    one.service = one.service.take().or(other.service);
}

fn join_paths(one: &mut LostPath, other: LostPath, count: fn(u64, u64) -> u64) {
    let count = count(one.usage.count, other.usage.count);
    one.usage.add(other.usage);
    one.usage.count = count;
    one.service = one.service.take().or(other.service);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn forecast(service: Option<&str>, counts: &[u64], last: &str) -> Forecast {
        let connection = |count| {
            json!({
                "fate": "cut", "count": count, "client": {"address": "10.0.0.1"}, "server": {"address": "10.0.1.1"},
                "protocol": "TCP", "port": 80, "service": service, "reason": "isolated",
            })
        };
        let path = |count| {
            json!({
                "fate": "cut", "client": {"block": "192.0.2.1/32"}, "server": "unknownPod", "protocol": "TCP",
                "port": 80, "service": service, "reason": "isolated", "count": count, "first": last, "last": last,
                "clientAddress": "192.0.2.1", "serverAddress": "10.0.1.1",
            })
        };
        let forecast = json!({
            "written": 2, "deleted": 1, "maps": [{"map": "rules", "written": 2, "deleted": 1}],
            "cut": counts.iter().sum::<u64>(), "connections": Vec::from_iter(counts.iter().map(connection)),
            "history": Vec::from_iter(counts.iter().map(path)), "notes": ["a note"], "problems": ["a problem"],
        });
        serde_json::from_value(forecast).unwrap()
    }

    #[test]
    fn what_both_ends_report_counts_once_and_the_cost_adds_up() {
        let (early, late) = ("2025-01-01T00:00:00Z", "2025-01-02T00:00:00Z");
        let merged =
            merge([forecast(None, &[3], late), forecast(Some("shop/web"), &[2, 2], early)].into_iter());
        assert_eq!((merged.written, merged.deleted, merged.maps[0].written, merged.cut), (4, 2, 4, Some(4)));
        assert_eq!([merged.connections.len(), merged.notes.len(), merged.problems.len()], [1; 3]);
        let [path] = &merged.history.unwrap()[..] else { panic!("there should be one path") };
        assert_eq!((path.usage.count, path.service.as_deref()), (4, Some("shop/web")));
        assert_eq!([path.usage.first, path.usage.last].map(|time| time.to_string()), [early, late]);
    }
}
