//! Runs the packet tests on another kernel, in a QEMU guest with no disk and no network device.

pub mod console;
pub mod initramfs;

use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::arch::Arch;
use crate::setup::{self, Kernel, Need};
use crate::{cargo, shell};

/// The folder of the package whose tests run in the guest.
pub const PACKET_TESTS: &str = "tests/packets";

/// Every program loads, and the real agent serves and filters.
pub const SMOKE_TESTS: &str = "every_program_loads the_agent_serves";

const TIMEOUT_SECONDS: u32 = 900;

#[derive(clap::Args)]
pub struct Options {
    /// The kernel to boot: 6.1 or 6.12, or 5.10, which is too old
    #[arg(long, default_value = Kernel::OLDEST.series)]
    kernel: String,
    /// The guest's processor
    #[arg(long, value_enum, default_value = "amd64")]
    arch: Arch,
    /// The `tidegate` that the tests start [default: the checkout's debug build]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(Options { kernel, arch, binary, filter }: &Options) -> Result<()> {
    test(Kernel::on(kernel, *arch)?, binary.as_deref(), filter.as_deref())
}

pub fn test(kernel: &Kernel, binary: Option<&Path>, filter: Option<&str>) -> Result<()> {
    setup::ensure(&[Need::Toolchain, kernel.arch.compiler(), Need::NetworkTools, Need::Guest(kernel)])?;
    let arguments: &[&str] = match kernel.arch == Arch::NATIVE {
        // As `cargo xtask test` builds it, so that neither makes the other compile the dependencies again.
        true => &["--workspace", "--bins", "--tests"],
        false => &["-p", "tidegate", "-p", "tidegate-packets", "--bin=tidegate", "--test=kernel"],
    };
    let built = cargo::compile(kernel.arch.cargo("build"), arguments)?;
    boot(kernel, binary.map_or_else(|| built.binary("tidegate"), Ok)?, &built.tests(PACKET_TESTS), filter)
}

/// `filter` may hold several, separated by spaces.
pub fn boot(kernel: &Kernel, tidegate: &Path, tests: &[&Path], filter: Option<&str>) -> Result<()> {
    let series = kernel.series;
    let kernel = kernel.files()?;
    let scratch = TempDir::with_prefix("tidegate-guest-")?;
    let initramfs = initramfs::build(scratch.path(), &kernel, tidegate, tests, filter)?;

    eprintln!("Booting Linux {}", kernel.release);
    let mut qemu = shell::command("env");
    qemu.args(console::qemu(&kernel, &initramfs, TIMEOUT_SECONDS));
    let passed = console::follow(qemu, series)?.passed()?;
    eprintln!("Tests passed on Linux {}: {passed}", kernel.release);
    Ok(())
}
