//! What stable Rust lacks to build the kernel programs.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Missing, apt};
use crate::cargo::cargo;
use crate::shell::{self, Run};

const LINKER_VERSION: [u32; 3] = [0, 13, 0];
/// The LLVM versions that this bpf-linker has a feature for.
const LINKER_LLVM: RangeInclusive<u32> = 21..=23;

pub fn check_lints(missing: &mut Missing) {
    missing.program("shellcheck", "shellcheck");
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cargo().args([subcommand, "--version"]).probe().is_none() {
            add_component(missing, component);
        }
    }
}

pub fn check_compiler(missing: &mut Missing) -> Result<()> {
    let sysroot = shell::command("rustc").args(["--print", "sysroot"]).read()?;
    if !Path::new(sysroot.trim()).join("lib/rustlib/src/rust/library/core").exists() {
        add_component(missing, "rust-src");
    }

    let about = shell::command("rustc").arg("-vV").read()?;
    let llvm = major_after(&about, "LLVM version: ").context("`rustc -vV` names no LLVM version")?;
    if has_linker(llvm) {
        return Ok(());
    }
    let version = LINKER_VERSION.map(|part| part.to_string()).join(".");
    ensure!(
        LINKER_LLVM.contains(&llvm),
        "this rustc uses LLVM {llvm}, and bpf-linker {version} cannot. Install a newer bpf-linker, or run \
         `rustup override set {}`",
        env!("CARGO_PKG_RUST_VERSION")
    );
    let packages =
        [&format!("llvm-{llvm}-dev"), &format!("libpolly-{llvm}-dev"), "libzstd-dev", "zlib1g-dev"];
    let has_llvm = shell::command("llvm-config").env("PATH", path_with_llvm(llvm)).arg("--version").probe();
    if apt::exists() || has_llvm.and_then(|version| major_after(&version, "")) != Some(llvm) {
        packages.into_iter().filter(|name| !apt::is_installed(name)).for_each(|name| missing.package(name));
    }
    missing.step(format!("bpf-linker {version} for LLVM {llvm}, with `cargo install`"), move || {
        cargo()
            .env("PATH", path_with_llvm(llvm))
            // LLVM does its work, so optimising it would only slow the install.
            .args(["install", "bpf-linker", "--version", &version, "--locked", "--force", "--debug"])
            .arg("--config=profile.dev.debug=false")
            .args(["--no-default-features", "--features", &format!("llvm-{llvm}")])
            .run()
    });
    Ok(())
}

pub(super) fn check_musl(missing: &mut Missing) -> Result<()> {
    let target = format!("{}-unknown-linux-musl", std::env::consts::ARCH);
    let libraries = shell::command("rustc").args(["--print", "target-libdir", "--target", &target]).read()?;
    if !Path::new(libraries.trim()).exists() {
        missing.step(format!("the target {target}, with rustup"), move || {
            shell::command("rustup").args(["target", "add", &target]).run()
        });
    }
    Ok(())
}

fn add_component(missing: &mut Missing, component: &'static str) {
    missing.step(format!("{component}, with rustup"), move || {
        ensure!(shell::find("rustup").is_some(), "there is no rustup: install it from where your Rust came");
        shell::command("rustup").args(["component", "add", component]).run()
    });
}

/// A linker on an older LLVM cannot read rustc's bitcode.
fn has_linker(llvm: u32) -> bool {
    let Some(linker) = shell::find("bpf-linker") else { return false };
    let about = shell::command(&linker).arg("--version").probe().unwrap_or_default();
    let version: Vec<u32> = about.split([' ', '.', '\n']).filter_map(|part| part.parse().ok()).collect();
    let libraries = shell::command("ldd").arg(linker).probe().unwrap_or_default();
    version[..] >= LINKER_VERSION[..]
        && major_after(&libraries, "libLLVM.so.").is_none_or(|used| used >= llvm)
}

fn path_with_llvm(llvm: u32) -> OsString {
    let mut path = OsString::from(format!("/usr/lib/llvm-{llvm}/bin:"));
    path.push(shell::search_path());
    path
}

fn major_after(text: &str, label: &str) -> Option<u32> {
    text.split_once(label)?.1.split('.').next()?.parse().ok()
}
