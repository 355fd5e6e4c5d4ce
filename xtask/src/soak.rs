//! `cargo xtask soak`: builds the agent and the soak of `tests/scenarios`, and runs that as root.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};

use crate::setup::{self, Need, Programs};
use crate::{cargo, shell};

#[derive(clap::Args)]
pub struct Options {
    /// Use release builds, which reach higher rates. The kernel programs are the same
    #[arg(long)]
    release: bool,
    #[command(flatten)]
    programs: Programs,
    /// Such as --case NAME and --seconds N; `-- --help` lists them all
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::ensure(&[Need::Toolchain, Need::NetworkTools, Need::Kubernetes(&options.programs)])?;
    eprintln!("==> Building tidegate and the soak");
    let mut arguments = vec!["--workspace", "--bin", "tidegate", "--bin", "tidegate-soak"];
    arguments.extend(options.release.then_some("--release"));
    let built = cargo::build(&arguments)?;
    shell::require_root("the soak, which makes network namespaces and loads BPF programs,")?;
    let mut soak = shell::env_as_root();
    soak.arg(format!("PATH={}", shell::search_path().display()))
        .arg(format!("TIDEGATE_BIN={}", built.binary("tidegate")?.display()))
        .arg(format!("TIDEGATE_PROGRAMS={}", options.programs.folder()?.display()))
        .arg(built.binary("tidegate-soak")?);
    Err(soak.args(&options.arguments).exec()).context("cannot run the soak")
}
