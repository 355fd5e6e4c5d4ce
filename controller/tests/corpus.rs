//! Checks `tidegate explain --probes` against a corpus of cases with known verdicts:
//!
//!     cargo test -p tidegate --test corpus -- --corpus FOLDER
//!
//! Each `np-*`, `anp-*` and `cnp-*` folder in it holds `cluster.yaml`, and `expected.tsv` with the columns that `explain` prints.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use clap::Parser;

#[derive(Parser)]
struct Args {
    /// A folder of cases; repeatable. None is part of the repository
    #[arg(long, value_name = "FOLDER", required = true)]
    corpus: Vec<PathBuf>,
}

fn main() -> anyhow::Result<()> {
    Args::parse().corpus.iter().try_for_each(|corpus| check_all(corpus))
}

fn check_all(corpus: &Path) -> anyhow::Result<()> {
    let mut cases = Vec::new();
    for entry in
        corpus.read_dir().with_context(|| format!("cannot read the corpus at {}", corpus.display()))?
    {
        let entry = entry?;
        if ["np-", "anp-", "cnp-"]
            .iter()
            .any(|prefix| entry.file_name().to_string_lossy().starts_with(prefix))
        {
            cases.push(entry.path());
        }
    }
    ensure!(!cases.is_empty(), "{} has no np-*, anp-* or cnp-* case", corpus.display());
    cases.sort();

    let (mut rows, mut failures) = (0, 0);
    for case in &cases {
        match check(case) {
            Ok(count) => rows += count,
            Err(error) => {
                failures += 1;
                eprintln!("{}: {error:#}", case.display());
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} cases failed", cases.len());
    println!("corpus: all {rows} rows of {} cases agree", cases.len());
    Ok(())
}

/// Gives the number of rows compared.
fn check(case: &Path) -> anyhow::Result<usize> {
    let probes = case.join("expected.tsv");
    let expected = std::fs::read_to_string(&probes).context("cannot read expected.tsv")?;
    let output = Command::new(env!("CARGO_BIN_EXE_tidegate"))
        .args(["explain", "--manifests"])
        .args([&case.join("cluster.yaml"), Path::new("--probes"), &probes])
        .output()?;
    ensure!(output.status.success(), "explain failed: {}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout)?;

    let lines = expected.lines().count();
    ensure!(lines > 1, "expected.tsv has no rows");
    ensure!(printed.lines().count() == lines, "printed {} lines for {lines}", printed.lines().count());
    let wrong: Vec<_> = (expected.lines().zip(printed.lines()))
        .filter(|(wanted, got)| !wanted.split('\t').take(5).eq(got.split('\t')))
        .map(|(wanted, got)| format!("  expected {wanted}\n  but got  {got}"))
        .collect();
    ensure!(
        wrong.is_empty(),
        "{} rows differ, starting with\n{}",
        wrong.len(),
        wrong[..wrong.len().min(5)].join("\n")
    );
    Ok(lines - 1)
}
