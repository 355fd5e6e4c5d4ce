//! The answer of `tidegate explain` as text.

use std::fmt::{self, Display};
use std::net::SocketAddr;

use tidegate_api::answer::{Answer, Connection, DryRun, Explanation, KernelCheck, Miss, Party};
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
            for Connection { source, destination, port, egress, ingress, .. } in &answer.connections {
                let target = SocketAddr::new(destination.address, *port).to_string();
                add_rows(egress, &mut table, &target, "egress", source);
                add_rows(ingress, &mut table, &target, "ingress", destination);
            }
            write!(f, "\n{table}")?;
        }
        answer.kernel.as_ref().map_or(Ok(()), |kernel| write_kernel_check(f, kernel))
    })
}

fn add_rows(explanation: &Explanation, table: &mut Table, target: &str, direction: &str, party: &Party) {
    table.row([target, direction, &party.label(), explanation.verdict.name(), &explanation.reason]);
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
