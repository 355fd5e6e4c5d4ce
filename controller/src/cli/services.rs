//! `tidegate services`.

use std::net::SocketAddr;

use anyhow::Result;
use tidegate_api::command;
use tidegate_api::services::Frontend;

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

pub fn cells(frontend: &Frontend) -> [String; 4] {
    let address = format!("{}/{}", SocketAddr::new(frontend.address, frontend.port), frontend.protocol);
    let backends = match (&frontend.problem, &frontend.internal_backends) {
        (Some(problem), _) => problem.clone(),
        (None, Some(internal)) => format!("{}; for pods: {}", list(&frontend.backends), list(internal)),
        (None, None) => list(&frontend.backends),
    };
    let backends = if frontend.maglev { backends + " (Maglev)" } else { backends };
    [frontend.service.clone(), frontend.kind.clone(), address, backends]
}

fn list(backends: &[SocketAddr]) -> String {
    let shown: Vec<String> = backends.iter().take(SHOWN_BACKENDS).map(SocketAddr::to_string).collect();
    match backends.len() {
        0 => "none".into(),
        1..=SHOWN_BACKENDS => shown.join(" "),
        all => format!("{} and {} more", shown.join(" "), all - SHOWN_BACKENDS),
    }
}
