//! The answer of `tidegate explain` as text.

use std::fmt::{self, Display};
use std::net::SocketAddr;

use tidegate_api::answer::{Answer, Connection, DryRun, Explanation, KernelCheck, Miss};
use tidegate_core::text::printable;

use crate::cli::output::Table;

pub fn of(answer: &Answer) -> impl Display {
    fmt::from_fn(move |f| {
        let Answer { from, to, port, protocol, .. } = answer;
        let audit = if answer.would_drop { ", would drop" } else { "" };
        write!(f, "{}{audit}: {from} -> {to} on {port}/{protocol}", answer.verdict.name())?;
        match &answer.service {
            Some(service) => writeln!(f, " (Service {service})")?,
            None => writeln!(f)?,
        }
        for note in &answer.notes {
            writeln!(f, "{}", printable(note))?;
        }
        if !answer.connections.is_empty() {
            let mut table = Table::new(["DESTINATION", "DIRECTION", "AT", "VERDICT", "REASON"]);
            for (index, connection) in answer.connections.iter().enumerate() {
                let Connection { source, destination, egress, ingress, .. } = connection;
                let (first_hop, backend) = hops(connection);
                if index == 0 || hops(&answer.connections[index - 1]).0 != first_hop {
                    add_rows(egress, &mut table, first_hop, "egress", &source.label());
                }
                add_rows(
                    ingress,
                    &mut table,
                    backend,
                    "ingress",
                    &(destination.label() + &arrival(connection)),
                );
            }
            write!(f, "\n{table}")?;
        }
        answer.kernel.as_ref().map_or(Ok(()), |kernel| write_kernel_check(f, kernel))
    })
}

/// The destination that egress policy sees, and the one that ingress policy sees.
fn hops(connection: &Connection) -> (SocketAddr, SocketAddr) {
    let backend = SocketAddr::new(connection.destination.address, connection.port);
    (connection.node_port.unwrap_or(backend), backend)
}

fn arrival(Connection { via, masqueraded_as, .. }: &Connection) -> String {
    let Some(address) = masqueraded_as else { return String::new() };
    let via = via.as_ref().map(|node| format!(" via {}", printable(node))).unwrap_or_default();
    format!(" (from {address}{via})")
}

fn add_rows(explanation: &Explanation, table: &mut Table, target: SocketAddr, direction: &str, at: &str) {
    table.row([&target.to_string(), direction, at, explanation.verdict.name(), &explanation.reason]);
    let mut add = |verdict: &str, reason: &str| table.row(["", "", "", verdict, reason]);
    for rule in &explanation.passed_by {
        add("", &format!("  after the Pass of {rule}"));
    }
    if let Some(reason) = &explanation.would_drop {
        add("would drop", reason);
    }
    for Miss { policy, rule, reason, .. } in &explanation.misses {
        let rule = rule.map(|index| format!(", spec.{direction}[{index}]")).unwrap_or_default();
        add("", &format!("  {policy}{rule}: {reason}"));
    }
}

fn write_kernel_check(f: &mut fmt::Formatter<'_>, check: &KernelCheck) -> fmt::Result {
    writeln!(f)?;
    let summary = match check.agrees {
        None if check.runs.is_empty() => {
            return writeln!(f, "The kernel was not asked: no hook on this node judges the connection.");
        }
        None => "The kernel was not asked at a pod that has no veth.",
        Some(true) => "Kernel and model agree.",
        Some(false) => "Kernel and model DISAGREE.",
    };
    let mut table = Table::new(["TEST RUN", "AT", "KERNEL", "MODEL"]);
    for DryRun { direction, pod, agrees, kernel, model } in &check.runs {
        table.row([direction.as_str(), pod, kernel, if *agrees { "the same" } else { model }]);
    }
    write!(f, "{table}\n{summary}\n")
}
