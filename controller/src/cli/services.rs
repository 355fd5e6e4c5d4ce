//! `tidegate services`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::Result;
use tidegate_api::command;
use tidegate_api::services::Served;
use tidegate_core::Algorithm;

use super::Query;
use super::output::{Format, Table, print_json};

pub const HEADER: [&str; 4] = ["SERVICE", "KIND", "FRONTEND", "BACKENDS"];
/// JSON has them all.
const SHOWN_BACKENDS: usize = 8;

pub fn run(query: &Query) -> Result<()> {
    let frontends = query.client().ask(&command::Services {})?;
    if query.output.format == Format::Json {
        return print_json(&frontends);
    }
    let mut table = Table::new(HEADER);
    frontends.iter().for_each(|frontend| table.row(cells(frontend)));
    table.print()
}

pub fn cells(served @ Served { frontend, .. }: &Served) -> [String; 4] {
    let address = format!("{}/{}", SocketAddr::new(frontend.address, frontend.port), frontend.protocol);
    let list = |backends: &[SocketAddr]| list(backends, &served.connections);
    let mut backends = match (&frontend.problem, &frontend.internal_backends) {
        (Some(problem), _) => problem.clone(),
        (None, Some(internal)) => format!("{}; for pods: {}", list(&frontend.backends), list(internal)),
        (None, None) => list(&frontend.backends),
    };
    let listed =
        BTreeSet::from_iter(frontend.backends.iter().chain(frontend.internal_backends.iter().flatten()));
    let draining = Vec::from_iter(served.connections.keys().copied().filter(|it| !listed.contains(it)));
    if !draining.is_empty() {
        backends += &format!("; draining: {}", list(&draining));
    }
    let ways = [
        frontend.maglev.then_some("Maglev"),
        served.algorithm.map(Algorithm::as_str),
        served.forwarding.map(|_| "DSR"),
    ];
    let ways = Vec::from_iter(ways.into_iter().flatten());
    if !ways.is_empty() {
        backends += &format!(" ({})", ways.join(", "));
    }
    [frontend.service.clone(), frontend.kind.clone(), address, backends]
}

fn list(backends: &[SocketAddr], connections: &BTreeMap<SocketAddr, u64>) -> String {
    let show = |it| connections.get(it).map_or_else(|| format!("{it}"), |open| format!("{it} ({open} open)"));
    let shown = Vec::from_iter(backends.iter().take(SHOWN_BACKENDS).map(show));
    match backends.len() {
        0 => "none".into(),
        1..=SHOWN_BACKENDS => shown.join(" "),
        all => format!("{} and {} more", shown.join(" "), all - SHOWN_BACKENDS),
    }
}
