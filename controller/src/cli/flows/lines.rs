//! A row of `tidegate flows` as text.

use tidegate_api::flows::{End, Named, Row, with_domains};
use tidegate_core::connection::Verdict;
use tidegate_core::text::printable;

use super::Attributed;

pub const HEADER: [&str; 9] =
    ["PROTO", "CLIENT", "SERVER", "SERVICE", "STATE", "AT", "VERDICT", "MARKS", "WHY"];

pub const EXPIRED: &str = "; the name was resolved, but its answer had expired";

pub fn cells(Attributed { row, isolated_by, domains, answer_expired }: &Attributed) -> [String; 9] {
    [
        row.protocol.clone(),
        end(row, &row.client),
        with_domains(end(row, &row.server), domains),
        row.service.as_ref().map_or("-".into(), |service| end(row, service)),
        row.state.clone().unwrap_or_default(),
        row.direction.clone().unwrap_or("uplink".into()),
        row.verdict.name().into(),
        format!("{:#06x}", row.marks),
        why(row, isolated_by) + if *answer_expired { EXPIRED } else { "" },
    ]
}

/// For a stream, whose columns cannot be aligned.
pub fn line(attributed: &Attributed) -> String {
    let row = &attributed.row;
    let [protocol, client, server, service, _, direction, verdict, marks, why] = cells(attributed);
    let via = if row.service.is_some() { format!(" via {service}") } else { String::new() };
    let time = row.time.as_deref().unwrap_or_default();
    printable(&format!(
        "{time} {verdict:10} {direction:7} {marks} {protocol} {client} -> {server}{via}: {why}"
    ))
}

fn end(row: &Row, end: &End) -> String {
    let has_ports = matches!(row.protocol.as_str(), "TCP" | "UDP" | "SCTP");
    let address = if has_ports { end.socket().to_string() } else { end.address.to_string() };
    end.name.as_ref().map_or(address.clone(), |name| format!("{name} ({address})"))
}

fn why(row: &Row, isolated_by: &[String]) -> String {
    let name = |rule: &Named| rule.name.clone().unwrap_or(format!("rule {}", rule.id));
    let rule = if row.verdict == Verdict::WouldDrop { &row.audited_rule } else { &row.rule };
    match (row.reason.as_deref(), rule, &row.pod) {
        (_, _, None) => "-".into(),
        (Some("spoofed_source"), _, Some(pod)) => {
            format!("spoofed source, from {}", pod.name.clone().unwrap_or(format!("interface {}", pod.id)))
        }
        (Some(reason), ..) if !reason.starts_with("policy_") => reason.replace('_', " "),
        (_, Some(rule), _) => name(rule),
        (Some(_), None, _) if isolated_by.is_empty() => "isolated, and no rule matches".into(),
        (Some(_), None, _) => format!("isolated by {}, and no rule matches", isolated_by.join(", ")),
        (None, None, _) if row.exempt => "from the pod's own node, or itself".into(),
        (None, None, _) => row
            .audited_rule
            .as_ref()
            .map_or("not isolated".into(), |rule| format!("{} (audited)", name(rule))),
    }
}
