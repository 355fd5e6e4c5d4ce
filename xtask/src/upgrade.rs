//! `cargo xtask upgrade`: from the released binary to this one and back, under traffic and through kills.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cargo::{self, cargo};
use crate::setup::{self, Need};
use crate::shell::{self, Run};
use crate::suite::Suite;

/// The last release with map layout 1.
const RELEASED: &str = "1a1a48196b5a13dca253d58639ddb7dff82ed793";
/// What the binary is made of.
const PACKAGES: [&str; 3] = ["tidegate", "tidegate-core", "tidegate-common"];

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
    let released = released_binary()?;
    let built = cargo::build(&["--workspace", "--bins", "--test", "upgrade"])?;
    let binary = binary.map_or_else(|| built.binary("tidegate"), Ok)?;
    let paths = [("TIDEGATE_BIN", binary), ("TIDEGATE_RELEASED_BIN", &released)];
    let arguments = ["--ignored", "--test-threads=2", &format!("released::{filter}")];
    Suite { paths: &paths, jobs: 1 }.run(built.all_tests(), &arguments)
}

/// A debug build, made once for all checkouts.
fn released_binary() -> Result<PathBuf> {
    let folder = setup::cache()?.join(format!("released-{}", &RELEASED[..7]));
    if !folder.exists() {
        eprintln!("==> Building the released binary");
        setup::fill_cache(&folder, build_in)?;
    }
    Ok(folder.join("tidegate"))
}

fn build_in(scratch: &Path) -> Result<PathBuf> {
    let (archive, kept) = (scratch.join("source.tar"), scratch.join("kept"));
    let mut git = shell::command("git");
    git.current_dir(shell::checkout()).args(["archive", "--output"]).arg(&archive).arg(RELEASED);
    git.run().context("the checkout lacks the released commit: run `git fetch --unshallow`")?;
    // With the commit's dates, cargo would take what an interrupted build has left for fresh.
    shell::command("tar")
        .current_dir(scratch)
        .args(["--extract", "--touch", "--file"])
        .arg(&archive)
        .run()?;

    let mut build = cargo();
    build.current_dir(scratch).env_remove("TIDEGATE_EBPF_TARGET_DIR");
    build.args(["build", "--locked", "--workspace", "--bin=tidegate", "--target-dir=target"]);
    build.arg(format!("--config=build.build-dir={:?}", shell::checkout().join("target")));
    // The dependencies are shared. Another profile keeps these apart from the checkout's own, which cargo would
    // otherwise store under the same names.
    build
        .args(PACKAGES.map(|name| format!("--config=profile.dev.package.{name}.codegen-units=255")))
        .run()?;
    fs::create_dir(&kept)?;
    fs::copy(scratch.join("target/debug/tidegate"), kept.join("tidegate"))?;
    Ok(kept)
}
