//! `cargo xtask bench`: builds the agent and `tests/bench` in release, and runs that as root.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};

use crate::setup::{self, Need, Programs};
use crate::{cargo, count, shell};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    programs: Programs,
    /// Such as --only PART, --services N, --json FILE and --publish DIR; `-- --help` lists them all
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::ensure(&[Need::Toolchain, Need::NetworkTools, Need::Dns, Need::Kubernetes(&options.programs)])?;
    // Here, since the guest's kernel is in the user's cache and not in root's.
    let counts = wants_counts(&options.arguments).then(|| count::build_and_measure(count::CONNECTIONS));
    let counts = counts.transpose()?.map(|counts| format!("TIDEGATE_INSTRUCTIONS={counts}"));
    eprintln!("==> Building tidegate and the benchmark");
    let built = cargo::build(&["--release", "--package", "tidegate", "--package", "tidegate-bench"])?;
    shell::require_root("the benchmark, which makes network namespaces and loads BPF programs,")?;
    let mut bench = shell::env_as_root();
    bench
        .arg(format!("PATH={}", shell::search_path().display()))
        .arg(format!("TIDEGATE_BIN={}", built.binary("tidegate")?.display()))
        .arg(format!("TIDEGATE_PROGRAMS={}", options.programs.folder()?.display()))
        .args(counts)
        .arg(built.binary("tidegate-bench")?);
    Err(bench.args(&options.arguments).exec()).context("cannot run the benchmark")
}

/// Whether the benchmark will run its part `instructions`.
fn wants_counts(arguments: &[OsString]) -> bool {
    let words = || arguments.iter().filter_map(|it| it.to_str()).flat_map(|it| it.split(['=', ',']));
    let has = |word| words().any(|it| it == word);
    !has("--help") && !has("-h") && (!has("--only") || has("instructions"))
}

#[test]
fn instructions_are_counted_only_for_their_part() {
    let wants = |line: &str| wants_counts(&Vec::from_iter(line.split(' ').map(OsString::from)));
    assert!(["--publish docs", "--only instructions", "--only=xdp,instructions"].into_iter().all(wants));
    assert!(!["--only xdp", "--only=rate,xdp", "--help"].into_iter().any(wants));
}
