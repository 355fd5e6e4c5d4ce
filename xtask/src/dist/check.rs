//! `cargo xtask dist --check`: the proofs that take a build of their own.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{Packages, TEST_NEEDS};
use crate::arch::Arch;
use crate::report::Report;
use crate::setup::{self, Kernel, Need, Programs};
use crate::shell::{self, Run};
use crate::suite::Suite;
use crate::{cargo, guest, upgrade};

const TOOLS: Need =
    Need::Tools(&[("git", "git"), ("buildah", "buildah"), ("docker-registry", "docker-registry")]);

pub fn run(out: &Path, programs: &Programs) -> Result<()> {
    Report::of(|report| {
        report.step("set-up", || {
            setup::ensure(
                &[&TEST_NEEDS[..], &[TOOLS, Need::NetworkTools, Need::Kubernetes(programs)]].concat(),
            )?;
            shell::require_root("loading BPF programs in the tests")
        })?;
        let elsewhere = TempDir::with_prefix("tidegate-install-")?;
        report.step("without the linker", || install_without_linker(elsewhere.path()))?;
        report.step("cargo install", || cargo_install(elsewhere.path()).run())?;
        report.step("traffic", || {
            let built = cargo::build(&["--workspace", "--test", "tasks"])?;
            let (binary, programs) = (elsewhere.path().join("bin/tidegate"), programs.folder()?);
            let paths = [("TIDEGATE_DIST", out), ("TIDEGATE_BIN", &binary), ("TIDEGATE_PROGRAMS", &programs)];
            // Publishing asks cargo for the bill of materials, and sudo would hide the user's toolchain.
            let homes = ["CARGO_HOME", "RUSTUP_HOME"].map(|name| (name, env::var_os(name)));
            let homes = homes.iter().filter_map(|(name, folder)| Some((*name, Path::new(folder.as_ref()?))));
            let paths = Vec::from_iter(paths.into_iter().chain(homes));
            Suite { paths: &paths, jobs: 1 }.run(built.all_tests(), &["--include-ignored", "packages::"])
        })?;
        report.step("upgrade", || upgrade::test(Some(&elsewhere.path().join("bin/tidegate")), ""))?;
        if !Packages::image_for_both(out).exists() {
            report.not_run("arm64", "the packages are for one processor");
            return Ok(());
        }
        report.step("arm64", || run_on_arm(out, elsewhere.path()))
    })
}

/// Installs the last commit, as someone would who has no checkout. Only compiled dependencies are shared.
fn cargo_install(root: &Path) -> Command {
    // Not rustup's proxy, which would put the linker's folder back on PATH.
    let mut install = shell::command(env!("CARGO"));
    install.current_dir(root).env_remove("TIDEGATE_EBPF_TARGET_DIR");
    cargo::forget_package(&mut install);
    install.args([
        "install",
        "--locked",
        "--git",
        &format!("file://{}", shell::checkout().display()),
        "tidegate",
    ]);
    install.arg("--root").arg(root).arg("--target-dir").arg(shell::checkout().join("target"));
    install
}

fn install_without_linker(root: &Path) -> Result<()> {
    let toolchain = Path::new(env!("CARGO")).parent().map(PathBuf::from);
    let path = shell::search_path();
    let others = env::split_paths(&path).filter(|folder| !folder.join("bpf-linker").exists());
    let output =
        cargo_install(root).env("PATH", env::join_paths(toolchain.into_iter().chain(others))?).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let advice = said
        .lines()
        .find(|line| line.contains("is not on PATH") && line.contains("cargo install bpf-linker"));
    eprintln!("{}", advice.with_context(|| format!("the install did not ask for bpf-linker:\n{said}"))?);
    ensure!(!output.status.success(), "the install succeeded without a linker");
    Ok(())
}

/// The packed binary carries traffic there, and the programs built for it pass the smoke test.
fn run_on_arm(out: &Path, scratch: &Path) -> Result<()> {
    let mut tar = shell::command("tar");
    tar.args(["--extract", "--strip-components=1", "--file"]).arg(Packages::within(out, Arch::Arm64).tarball);
    tar.arg("--one-top-level=arm64").current_dir(scratch).run()?;
    guest::test(Kernel::OLDEST_ON_ARM, Some(&scratch.join("arm64/bin/tidegate")), Some(guest::SMOKE_TESTS))
}
