//! The `--probes` file, and its answers.
//!
//! It is tab-separated. Release 0.1.0 also read what spreadsheets export: other separators, a title, or no header.

use std::fmt::Write;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::Serialize;
use tidegate_api::question::{Port, Question};
use tidegate_core::connection::Verdict;
use tidegate_core::text::printable;
use tidegate_kube::manifests::{LARGEST_FILE, decode_text};

use crate::cli::output::{self, Format};

const COLUMNS: [&str; 4] = ["from", "to", "protocol", "port"];

pub struct Probe {
    pub line: usize,
    pub question: Question,
    /// As they were written, so that the output can be joined with the input.
    cells: [String; 4],
}

pub fn place(path: &Path, line: usize) -> String {
    format!("{}, line {line}", printable(&path.to_string_lossy()))
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Probe>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the probes at {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= LARGEST_FILE,
        "{} is larger than {} MiB",
        path.display(),
        LARGEST_FILE >> 20
    );

    let text = decode_text(&bytes).replace("\r\n", "\n");
    let rows = (1..).zip(text.split(['\n', '\r']).map(cells));
    let rows: Vec<_> =
        rows.filter(|(_, row)| row.iter().any(|cell| !cell.is_empty()) && !row[0].starts_with('#')).collect();
    let (_, first) = rows.first().with_context(|| format!("{} is empty", path.display()))?;
    // A title may stand above the header, but a file without a header must not lose its first probe.
    let mut leading =
        rows.iter().take_while(|(_, row)| !row.iter().take(2).any(|cell| is_end(cell))).enumerate();
    let (skipped, positions) = match leading.find_map(|(index, (_, row))| Some((index + 1, header(row)?))) {
        Some(found) => found,
        None => (usize::from(first.len() >= COLUMNS.len() && !is_end(first[0])), [0, 1, 2, 3]),
    };
    let read =
        |(line, row): &(usize, Vec<_>)| probe(*line, row, positions).with_context(|| place(path, *line));
    rows[skipped..].iter().map(read).collect()
}

/// Whether the cell could be a pod or an address.
fn is_end(cell: &str) -> bool {
    cell.contains(['/', '.', ':']) && !cell.contains(' ')
}

/// Where each of the columns is, if the row names them all.
fn header(row: &[&str]) -> Option<[usize; 4]> {
    let [from, to, protocol, port] =
        COLUMNS.map(|name| row.iter().position(|cell| cell.eq_ignore_ascii_case(name)));
    Some([from?, to?, protocol?, port?])
}

/// No cell holds a space, comma or semicolon, so in a line without tabs those can only be separators.
fn cells(line: &str) -> Vec<&str> {
    let cells: Vec<_> = match ['\t', ',', ';'].into_iter().find(|separator| line.contains(*separator)) {
        Some(separator) => line.split(separator).collect(),
        None => line.split_whitespace().collect(),
    };
    cells.into_iter().map(|cell| cell.trim().trim_matches('"').trim()).collect()
}

fn probe(line: usize, row: &[&str], positions: [usize; 4]) -> anyhow::Result<Probe> {
    let cells = positions.map(|position| row.get(position).copied().unwrap_or_default());
    for (cell, name) in cells.iter().zip(COLUMNS) {
        ensure!(!cell.is_empty(), "has no `{name}`; expected from, to, protocol and port, separated by tabs");
    }
    let [from, to, protocol, port] = cells;
    // A spreadsheet may write 80 as 80.0.
    let port = port.strip_suffix(".0").unwrap_or(port);
    let question = Question { from: from.parse()?, to: to.parse()?, port: Port::new(port, protocol)? };
    Ok(Probe { line, question, cells: [from, to, protocol, port].map(printable) })
}

#[derive(Serialize)]
struct Row<'a> {
    from: &'a str,
    to: &'a str,
    protocol: &'a str,
    port: u16,
    verdict: Verdict,
}

pub fn print<'a>(answers: impl Iterator<Item = (&'a Probe, Verdict)>, format: Format) -> anyhow::Result<()> {
    if format == Format::Json {
        let rows =
            answers.map(|(Probe { cells: [from, to, ..], question: Question { port, .. }, .. }, verdict)| {
                Row { from, to, protocol: port.protocol.as_str(), port: port.number, verdict }
            });
        return output::print_json(&rows.collect::<Vec<_>>());
    }
    let mut text = COLUMNS.join("\t") + "\tverdict\n";
    for (probe, verdict) in answers {
        writeln!(text, "{}\t{}", probe.cells.join("\t"), verdict.name())?;
    }
    output::print(text)
}
