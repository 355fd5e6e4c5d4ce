//! The last release, built from its commit once for all checkouts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{self, cargo};
use crate::manifests::CHART;
use crate::shell::{self, Run};
use crate::{dist, setup};

/// The last with map layout 1.
const COMMIT: &str = "1a1a48196b5a13dca253d58639ddb7dff82ed793";
/// What the binary is made of.
const PACKAGES: [&str; 3] = ["tidegate", "tidegate-core", "tidegate-common"];

pub struct Release {
    pub binary: PathBuf,
    pub chart: PathBuf,
}

pub fn debug_build() -> Result<Release> {
    cached("", |source| {
        let arguments = ["--locked", "--workspace", "--bin=tidegate"];
        Ok(cargo::compile(cargo_in(source, "build", "dev"), &arguments)?.binary("tidegate")?.into())
    })
}

/// As its image has it.
pub fn static_build() -> Result<Release> {
    cached("-static", |source| dist::build_static(cargo_in(source, "rustc", "release")))
}

fn cached(kind: &str, build: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<Release> {
    let folder = setup::cache()?.join(format!("released-{}{kind}", &COMMIT[..7]));
    if !folder.exists() {
        eprintln!("==> Building the released binary");
        setup::fill_cache(&folder, |source| {
            extract(source)?;
            let (binary, kept) = (build(source)?, source.join("kept"));
            fs::create_dir(&kept)?;
            fs::copy(binary, kept.join("tidegate"))?;
            fs::rename(source.join(CHART), kept.join("chart"))?;
            Ok(kept)
        })?;
    }
    Ok(Release { binary: folder.join("tidegate"), chart: folder.join("chart") })
}

fn extract(source: &Path) -> Result<()> {
    let archive = source.join("source.tar");
    let mut git = shell::command("git");
    git.current_dir(shell::checkout()).args(["archive", "--output"]).arg(&archive).arg(COMMIT);
    git.run().context("the checkout lacks the released commit: run `git fetch --unshallow`")?;
    // With the commit's dates, cargo would take what an interrupted build has left for fresh.
    shell::command("tar").current_dir(source).args(["--extract", "--touch", "--file"]).arg(&archive).run()
}

fn cargo_in(source: &Path, subcommand: &str, profile: &str) -> Command {
    let mut cargo = cargo();
    cargo
        .current_dir(source)
        .env_remove("TIDEGATE_EBPF_TARGET_DIR")
        .args([subcommand, "--target-dir=target"]);
    cargo.arg(format!("--config=build.build-dir={:?}", shell::checkout().join("target")));
    // The dependencies are shared. Another profile keeps these apart from the checkout's own, which cargo would
    // otherwise store under the same names.
    cargo.args(PACKAGES.map(|name| format!("--config=profile.{profile}.package.{name}.codegen-units=17")));
    cargo
}
