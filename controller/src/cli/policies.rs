//! `tidegate policies`.

use std::collections::BTreeMap;

use anyhow::{Error, Result};
use tidegate_api::command;
use tidegate_api::policies::{Policy, Report};
use tidegate_core::text::printable;

use super::Query;
use super::output::{Format, Table, print, print_json};

/// JSON has them all.
const SHOWN_PODS: usize = 3;
const SHOWN_CHARACTERS: usize = 80;

pub fn run(query: &Query) -> Result<()> {
    let report = query.client().ask(&command::Policies {})?.map_err(Error::msg)?;
    if query.output.format == Format::Json {
        return print_json(&report);
    }
    let none = if report.policies.is_empty() { "No policy selects a pod on this node.\n\n" } else { "" };
    print(text(&report, none))
}

/// `remarks` go between the policies and the totals.
pub fn text(report: &Report, remarks: &str) -> String {
    let policies = report.policies.iter().map(|it| format!("{}\n{}\n", printable(&heading(it)), rules(it)));
    let [dropped, would_drop] = [&report.dropped, &report.would_drop].map(|it| printable(&totals(it)));
    format!("{}{remarks}Dropped:     {dropped}\nWould drop:  {would_drop}\n", String::from_iter(policies))
}

fn heading(policy: &Policy) -> String {
    let mut pods = policy.pods[..policy.pods.len().min(SHOWN_PODS)].join(", ");
    if policy.pods.len() > SHOWN_PODS {
        pods += &format!(" and {} more", policy.pods.len() - SHOWN_PODS);
    }
    let facts = [
        policy.audited.then(|| "audited".into()),
        policy.tier.as_ref().map(|tier| format!("{tier} tier")),
        policy.priority.map(|priority| format!("priority {priority}")),
        (!policy.isolates.is_empty()).then(|| format!("isolates {}", policy.isolates.join(" and "))),
    ];
    let facts: Vec<String> = facts.into_iter().flatten().collect();
    format!("{} {} ({}) on {pods}", policy.kind, policy.name, facts.join(", "))
}

fn rules(policy: &Policy) -> String {
    if policy.rules.is_empty() {
        return "  no rules\n".into();
    }
    let mut table = Table::new(["", "PACKETS", "BYTES", "RULE", "ACTION", "PORTS", "PEERS"]);
    for rule in &policy.rules {
        let [packets, bytes] =
            [rule.packets, rule.bytes].map(|count| count.map_or("-".into(), |count| count.to_string()));
        let name = format!("{}[{}] {}", rule.direction, rule.index, rule.name.as_deref().unwrap_or_default());
        table.row([
            "",
            &packets,
            &bytes,
            name.trim_end(),
            &rule.action,
            &shortened(&rule.ports),
            &shortened(&rule.peers),
        ]);
    }
    table.to_string()
}

fn shortened(text: &str) -> String {
    text.char_indices().nth(SHOWN_CHARACTERS).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

fn totals(by_reason: &BTreeMap<String, u64>) -> String {
    by_reason.iter().map(|(reason, count)| format!("{count} {reason}")).collect::<Vec<_>>().join(", ")
}
