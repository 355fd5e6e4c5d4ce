//! `tidegate status`.

use anyhow::Result;
use tidegate_api::command;
use tidegate_api::status::Report;
use tidegate_core::text::printable;

use super::Query;
use super::output::{Format, Table, print, print_json};
use crate::path;

pub fn run(query: &Query) -> Result<()> {
    let report = query.client().ask(&command::Status {})?;
    if query.output.format == Format::Json {
        return print_json(&report);
    }
    let Report { status, paths, unenforced } = report;

    let state = match (status.ready, status.listed) {
        (true, _) => "ready",
        (false, true) => "not ready: the first sync is incomplete",
        (false, false) => "not ready: waiting for the first list",
    };
    let objects: Vec<String> = status.objects.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    let mut summary = Table::default();
    summary.row(["Node:", &status.node]);
    summary.row(["Version:", &status.version]);
    summary.row(["State:", state]);
    summary.row(["Source:", &status.source]);
    if let Some(api) = status.api_server {
        let stale = Vec::from_iter(api.stale_resources).join(", ");
        let lag = format!("up to {:.0} s behind on {stale}", api.staleness_seconds);
        summary.row([
            "Server:",
            &format!("{}, {}", api.address, if stale.is_empty() { "up to date" } else { &lag }),
        ]);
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

    let open =
        unenforced.iter().map(|it| format!("the policy of Pod {} is not in force: {}", it.pod, it.reason));
    let problems: String =
        open.chain(status.problems).map(|problem| format!("\n  {}", printable(&problem))).collect();
    let problems = if problems.is_empty() { " none" } else { &problems };
    print(format_args!("{summary}\n{interfaces}\n{maps}\nProblems:{problems}\n"))
}
