//! `cargo xtask upgrade`: from the released binary to this one and back, under traffic and through kills.

use std::path::Path;

use anyhow::Result;

use crate::setup::{self, Need};
use crate::suite::Suite;
use crate::{cargo, released, shell};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names start with this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    test(None, options.filter.as_deref().unwrap_or_default())
}

/// Upgrades to `binary`, or else to the checkout's debug build.
pub fn test(binary: Option<&Path>, filter: &str) -> Result<()> {
    setup::ensure(&[Need::Toolchain, Need::NetworkTools, Need::Tools(&[("git", "git")])])?;
    shell::require_root("loading BPF programs in the tests")?;
    let released = released::debug_build()?.binary;
    let built = cargo::build(&["--workspace", "--bins", "--test", "lab"])?;
    let binary = binary.map_or_else(|| built.binary("tidegate"), Ok)?;
    let paths = [("TIDEGATE_BIN", binary), ("TIDEGATE_RELEASED_BIN", &released)];
    let arguments = ["--ignored", "--test-threads=2", &format!("upgrade::released::{filter}")];
    Suite { paths: &paths, jobs: 1 }.run(built.all_tests(), &arguments)
}
