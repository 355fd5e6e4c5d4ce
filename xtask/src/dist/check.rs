//! `cargo xtask dist --check`: the proofs that take a build of their own.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{TEST_NEEDS, VERSION};
use crate::cargo::{self, cargo};
use crate::report::Report;
use crate::setup::{self, Need};
use crate::shell::{self, Run};
use crate::suite::Suite;
use crate::upgrade;

const ARM: &str = "aarch64-unknown-linux-gnu";
const ARM_GCC: &str = "aarch64-linux-gnu-gcc";
const TOOLS: Need = Need::Tools(&[
    ("git", "git"),
    ("buildah", "buildah"),
    ("qemu-aarch64", "qemu-user"),
    (ARM_GCC, "gcc-aarch64-linux-gnu"),
    ("/usr/aarch64-linux-gnu/lib/crt1.o", "libc6-dev-arm64-cross"),
]);

pub fn run(out: &Path) -> Result<()> {
    Report::of(|report| {
        report.step("set-up", || {
            setup::ensure(&[&TEST_NEEDS[..], &[TOOLS, Need::NetworkTools]].concat())?;
            shell::require_root("loading BPF programs in the tests")
        })?;
        let elsewhere = TempDir::with_prefix("tidegate-install-")?;
        report.step("without the linker", || install_without_linker(elsewhere.path()))?;
        report.step("cargo install", || cargo_install(elsewhere.path()).run())?;
        report.step("traffic", || {
            let built = cargo::build(&["--workspace", "--test", "packages"])?;
            let paths = [("TIDEGATE_DIST", out), ("TIDEGATE_BIN", &elsewhere.path().join("bin/tidegate"))];
            Suite { paths: &paths, jobs: 1 }.run(built.all_tests(), &["--include-ignored"])
        })?;
        report.step("upgrade", || upgrade::test(Some(&elsewhere.path().join("bin/tidegate")), ""))?;
        report.step("aarch64", build_for_arm)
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

/// It builds the standard library too, so rustup need not have the target.
fn build_for_arm() -> Result<()> {
    // A folder of its own, since RUSTC_BOOTSTRAP makes the dependencies' build scripts run again.
    let folder = shell::checkout().join("target/aarch64");
    cargo()
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", ARM_GCC)
        .env("TIDEGATE_EBPF_TARGET_DIR", folder.join("kernel"))
        .args(["build", "--locked", "--package=tidegate", "--target", ARM, "-Zbuild-std", "--target-dir"])
        .arg(&folder)
        .run()?;
    let mut emulated = shell::command("qemu-aarch64");
    emulated.args(["-L", "/usr/aarch64-linux-gnu"]).arg(folder.join(ARM).join("debug/tidegate"));
    let said = emulated.arg("--version").read()?;
    ensure!(said.trim() == format!("tidegate {VERSION}"), "the binary for aarch64 says {said:?}");
    Ok(())
}
