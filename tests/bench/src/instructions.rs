//! The instruction counts that `cargo xtask bench` has taken in a guest, beside their targets.

use std::env;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::report::{table, verdict};

/// By the names that the counter gives.
const TARGETS: [(&str, u64); 8] = [
    ("XDP, TCP, first packet", 3700),
    ("XDP, TCP, busy connection", 400),
    ("XDP, TCP, after a second's pause", 950),
    ("XDP, TCP, whole short connection", 12_900),
    ("XDP, TCP, not for a Service", 280),
    ("XDP, DSR, TCP, first packet", 1500),
    ("XDP, DSR, TCP, the dearest other packet", 950),
    ("XDP, DSR, UDP, next datagram", 950),
];

#[derive(Serialize)]
pub struct Count {
    packet: String,
    median: u64,
    at_most: Option<u64>,
}

/// The variable holds what `tests/packets/instructions.txt` would.
pub fn read() -> Result<Vec<Count>> {
    parse(&env::var("TIDEGATE_INSTRUCTIONS").context("only `cargo xtask bench` takes them")?)
}

fn parse(text: &str) -> Result<Vec<Count>> {
    let count = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let [median, _mean, name @ ..] = &words[..] else { return None };
        let packet = name.join(" ");
        let at_most = TARGETS.iter().find(|target| target.0 == packet).map(|target| target.1);
        Some(Count { packet, median: median.parse().ok()?, at_most })
    };
    let counts: Vec<_> =
        text.lines().skip(1).map(count).collect::<Option<_>>().context("a line has no count")?;
    ensure!(
        counts.iter().filter(|it| it.at_most.is_some()).count() == TARGETS.len(),
        "a target has no count"
    );
    Ok(counts)
}

pub fn show(counts: &[Count]) -> String {
    let row = |Count { packet, median, at_most }: &Count| {
        let target = at_most.map(|limit| verdict(format!("at most {limit}"), *median <= limit));
        [packet.clone(), median.to_string(), target.unwrap_or_default()]
    };
    table(["Packet", "Instructions", "Target"], counts.iter().map(row))
}

#[test]
fn every_target_has_a_count_on_record() -> Result<()> {
    parse(include_str!("../../packets/instructions.txt")).map(drop)
}
