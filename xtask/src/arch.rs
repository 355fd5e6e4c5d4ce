//! The processors that there are packages for.

use std::env::consts::ARCH;
use std::process::Command;

use crate::cargo::cargo;
use crate::setup::Need;
use crate::shell;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };
    pub const FOREIGN: Self = if cfg!(target_arch = "aarch64") { Self::Amd64 } else { Self::Arm64 };

    /// As Debian and OCI name it.
    pub fn name(self) -> &'static str {
        ["amd64", "arm64"][self as usize]
    }

    /// As Rust, QEMU and the kernel do.
    pub fn machine(self) -> &'static str {
        ["x86_64", "aarch64"][self as usize]
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// One of gcc's or binutils' programs, for this processor's executables.
    pub fn tool(self, name: &str) -> String {
        if self.machine() == ARCH { name.into() } else { format!("{}-linux-gnu-{name}", self.machine()) }
    }

    pub fn compiler(self) -> Need<'static> {
        Need::Tools(match self {
            _ if self == Self::NATIVE => &[],
            Self::Amd64 => &[
                ("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu"),
                ("/usr/x86_64-linux-gnu/lib/crt1.o", "libc6-dev-amd64-cross"),
            ],
            Self::Arm64 => &[
                ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
                ("/usr/aarch64-linux-gnu/lib/crt1.o", "libc6-dev-arm64-cross"),
            ],
        })
    }

    /// For another processor it builds the standard library too, so rustup need not have the target.
    pub fn cargo(self, subcommand: &str) -> Command {
        let mut cargo = cargo();
        cargo.arg(subcommand);
        if self != Self::NATIVE {
            // A folder of its own, since RUSTC_BOOTSTRAP makes the dependencies' build scripts run again.
            let folder = shell::checkout().join("target").join(self.machine());
            let linker = format!("CARGO_TARGET_{}_LINKER", self.target().replace('-', "_").to_uppercase());
            cargo.env("RUSTC_BOOTSTRAP", "1").env(linker, self.tool("gcc"));
            cargo.env("TIDEGATE_EBPF_TARGET_DIR", folder.join("kernel"));
            cargo
                .args(["--target", &self.target(), "-Zbuild-std=std,panic_abort", "--target-dir"])
                .arg(folder);
        }
        cargo
    }
}
