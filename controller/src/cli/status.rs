//! `tidegate status`.

use anyhow::Result;
use tidegate_api::command;
use tidegate_api::status::{ApiStatus, Report, Status};
use tidegate_core::text::printable;

use super::Query;
use super::output::{Format, Table, print, print_json};
use crate::path;

pub fn run(query: &Query) -> Result<()> {
    let report = query.client().ask(&command::Status {})?;
    if query.output.format == Format::Json {
        return print_json(&report);
    }
    let problems: String = problems(&report).map(|problem| format!("\n  {}", printable(&problem))).collect();
    let Report { status, paths, .. } = report;

    let objects: Vec<String> = status.objects.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    let mut summary = Table::default();
    summary.row(["Node:", &status.node]);
    summary.row(["Version:", &status.version]);
    summary.row(["State:", state(&status)]);
    summary.row(["Source:", &status.source]);
    if let Some(api) = status.api_server {
        summary.row(["Server:", &format!("{}, {}", api.address, lag(&api))]);
        for class in api.flow_control {
            let text = format!("flow schema {}, priority level {}", class.flow_schema, class.priority_level);
            summary.row(["Flow control:", &text]);
        }
    }
    summary.row(["Objects:", &objects.join(", ")]);

    let mut interfaces = Table::new(["INTERFACE", "ROLE", "HOOKS", "NOTE"]);
    for interface in status.interfaces {
        let note = interface.pod.or(interface.without_xdp.map(|reason| format!("no XDP: {reason}")));
        let remarks = paths.iter().filter(|path| path.interface == interface.name).flat_map(path::remarks);
        let note = Vec::from_iter(note.into_iter().chain(remarks)).join("; ");
        let hooks = if interface.hooks.is_empty() { "none".into() } else { interface.hooks.join(",") };
        interfaces.row([interface.name, interface.role.name().into(), hooks, note]);
    }

    let mut maps = Table::new(["MAP", "ENTRIES", "LAST SYNC WROTE", "LAST SYNC DELETED"]);
    for map in status.maps {
        maps.row([
            map.name,
            map.entries.to_string(),
            map.last_sync_written.to_string(),
            map.last_sync_deleted.to_string(),
        ]);
    }

    let problems = if problems.is_empty() { " none" } else { &problems };
    print(format_args!("{summary}\n{interfaces}\n{maps}\nProblems:{problems}\n"))
}

pub fn state(status: &Status) -> &'static str {
    match (status.ready, status.listed) {
        (true, _) => "ready",
        (false, true) => "not ready: the first sync is incomplete",
        (false, false) => "not ready: waiting for the first list",
    }
}

pub fn lag(api: &ApiStatus) -> String {
    if api.stale_resources.is_empty() {
        return "up to date".into();
    }
    let stale = Vec::from_iter(api.stale_resources.iter().map(String::as_str)).join(", ");
    format!("up to {:.0} s behind on {stale}", api.staleness_seconds)
}

pub fn problems(Report { status, unenforced, .. }: &Report) -> impl Iterator<Item = String> {
    let open =
        unenforced.iter().map(|it| format!("the policy of Pod {} is not in force: {}", it.pod, it.reason));
    open.chain(status.problems.iter().cloned())
}
