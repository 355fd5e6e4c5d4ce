//! `tidegate flows --since`: the history as a table.

use anyhow::Result;
use tidegate_api::flows::with_domains;
use tidegate_api::history::{Entry, History, Path};
use tidegate_core::connection::Verdict;

use super::Filter;
use super::lines::EXPIRED;
use crate::cli::history::warn_of_gaps;
use crate::cli::output::{Format, Table, print_json};

pub fn print(mut history: History, filter: &Filter, limit: Option<usize>, format: Format) -> Result<()> {
    history.paths.retain(|entry| filter.admits_path(entry));
    if let Some(limit) = limit.filter(|&limit| limit < history.paths.len()) {
        eprintln!("tidegate: showing {limit} of {} rows; filter them, or raise --limit", history.paths.len());
        history.paths.truncate(limit);
    }
    warn_of_gaps(&history.gaps);
    if format == Format::Json {
        return print_json(&history);
    }
    let mut table =
        Table::new(["CLIENT", "SERVER", "PORT", "SERVICE", "AT", "VERDICT", "COUNT", "FIRST", "LAST", "WHY"]);
    for Entry { path, usage } in &history.paths {
        table.row([
            path.client.to_string(),
            with_domains(&path.server, &path.domains),
            port(&path.protocol, path.port),
            path.service.clone().unwrap_or("-".into()),
            path.direction.as_str().into(),
            path.verdict.name().into(),
            usage.count.to_string(),
            ago(history.until.duration_since(usage.first).as_secs()),
            ago(history.until.duration_since(usage.last).as_secs()),
            why(path) + if path.answer_expired { EXPIRED } else { "" },
        ]);
    }
    table.print()
}

pub fn port(protocol: &str, port: u16) -> String {
    if port == 0 { protocol.into() } else { format!("{port}/{protocol}") }
}

/// In the largest unit of which there are at least two, as kubectl shows an age.
pub fn ago(seconds: i64) -> String {
    let mut units = [(86_400, 'd'), (3600, 'h'), (60, 'm')].into_iter();
    let (length, unit) = units.find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{unit} ago", seconds.max(0) / length)
}

fn why(path: &Path) -> String {
    match (path.reason.as_deref(), &path.rule) {
        (Some(reason), _) if !reason.starts_with("policy_") => reason.replace('_', " "),
        (_, Some(rule)) => rule.clone(),
        _ if path.verdict != Verdict::Allow => {
            format!("isolated by {}, and no rule matches", path.policies.join(", "))
        }
        _ if path.exempt => "from the pod's own node, or itself".into(),
        _ => "not isolated".into(),
    }
}
