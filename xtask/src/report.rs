//! The summary of a task that has steps.

use std::time::Instant;

use anyhow::Result;

/// One line for each step so far.
#[derive(Default)]
pub struct Report(Vec<String>);

impl Report {
    /// Prints the lines at the end, whether or not the steps succeed.
    pub fn of(steps: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut report = Self::default();
        let outcome = steps(&mut report);
        eprintln!("\n{}", report.0.join("\n"));
        outcome
    }

    pub fn step<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        eprintln!("\n==> {name}");
        let start = Instant::now();
        let outcome = work();
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        self.0.push(format!("{name:<24} {verdict:<6} {:>6.1} s", start.elapsed().as_secs_f64()));
        outcome
    }

    pub fn not_run(&mut self, name: &str, reason: &str) {
        self.0.push(format!("{name:<24} NOT RUN: {reason}"));
    }
}
