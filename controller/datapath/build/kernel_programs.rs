//! For build scripts: compiles a package of kernel programs into `OUT_DIR`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

const TARGET: &str = "bpfel-unknown-none";
const FLAGS: &[&str] = &[
    "-Ctarget-cpu=v3",
    "-Clink-arg=--btf",
    // That mode turns every `memset` and `memmove` into a call to a loop over bytes.
    "-Clink-arg=--disable-expand-memcpy-in-order",
    // BPF has no vectors: they end up as spills on a stack of 512 bytes.
    "-Cno-vectorize-slp",
    "-Cno-vectorize-loops",
];
/// Whoever runs `cargo install --git` has no checkout.
const REMEDY: &str = "In a checkout, run `cargo xtask setup`. Without one, run `rustup component add rust-src`, \
    and `cargo install bpf-linker --locked --no-default-features --features llvm-N` with the development \
    files of LLVM N installed, where N is the major version of LLVM in `rustc -vV`";

/// The package in `folder` of the workspace at `root` becomes `BINARY.o`.
pub fn compile(root: &str, folder: &str, binary: &str) -> ExitCode {
    match build(root, folder, binary) {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            println!("cargo::error={message}");
            ExitCode::FAILURE
        }
    }
}

fn build(root: &str, folder: &str, binary: &str) -> Result<(), String> {
    let variable = |name| env::var(name).map_err(|error| format!("{name}: {error}"));
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join(root);
    for source in ["common", folder, "Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    if Command::new("bpf-linker").arg("--version").stdout(Stdio::null()).status().is_err() {
        return Err(format!("bpf-linker, which links the kernel programs, is not on PATH. {REMEDY}"));
    }

    let out = PathBuf::from(variable("OUT_DIR")?);
    // The outer build holds the lock on its own folder.
    let target_dir =
        env::var_os("TIDEGATE_EBPF_TARGET_DIR").map_or_else(|| out.join("target"), PathBuf::from);
    let arch = format!("--cfg=bpf_target_arch=\"{}\"", variable("CARGO_CFG_TARGET_ARCH")?);
    let status = Command::new(variable("CARGO")?)
        .current_dir(workspace.join(folder))
        .args(["build", "--profile", "ebpf", "--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        // No `core` is shipped for this target, and building it is still an unstable option.
        .args(["-Z", "build-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", [&[arch.as_str()], FLAGS].concat().join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .stdout(std::io::stderr())
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err(format!(
            "the kernel programs did not build. They need rust-src and bpf-linker. {REMEDY}"
        ));
    }
    fs::copy(target_dir.join(TARGET).join("ebpf").join(binary), out.join(format!("{binary}.o")))
        .map_err(|error| format!("cannot copy the kernel programs: {error}"))?;
    Ok(())
}
