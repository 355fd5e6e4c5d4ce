//! `cargo xtask bench`: builds the agent and `tests/bench` in release, and runs that as root.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};

use crate::setup::{self, Need, Programs};
use crate::{cargo, shell};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    programs: Programs,
    /// Such as --only PART, --services N, --json FILE and --publish DIR; `-- --help` lists them all
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::ensure(&[Need::Toolchain, Need::NetworkTools, Need::Kubernetes(&options.programs)])?;
    eprintln!("==> Building tidegate and the benchmark");
    let built = cargo::build(&["--release", "--package", "tidegate", "--package", "tidegate-bench"])?;
    shell::require_root("the benchmark, which makes network namespaces and loads BPF programs,")?;
    let mut bench = shell::env_as_root();
    bench
        .arg(format!("PATH={}", shell::search_path().display()))
        .arg(format!("TIDEGATE_BIN={}", built.binary("tidegate")?.display()))
        .arg(format!("TIDEGATE_PROGRAMS={}", options.programs.folder()?.display()))
        .arg(built.binary("tidegate-bench")?);
    Err(bench.args(&options.arguments).exec()).context("cannot run the benchmark")
}
