//! Runs the packet tests on another kernel, in a QEMU guest with no disk and no network device.

pub mod console;
pub mod initramfs;

use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::setup::{self, Kernel, Need};
use crate::{cargo, shell};

/// The folder of the package whose tests run in the guest.
pub const PACKET_TESTS: &str = "tests/packets";

const TIMEOUT_SECONDS: u32 = 900;

#[derive(clap::Args)]
pub struct Options {
    /// The kernel to boot: 6.1 or 6.12
    #[arg(long, default_value = Kernel::OLDEST.series, value_parser = Kernel::named)]
    kernel: &'static Kernel,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::ensure(&[Need::Toolchain, Need::NetworkTools, Need::Guest(options.kernel)])?;
    // As `cargo xtask test` builds it, so that neither makes the other compile the dependencies again.
    let built = cargo::build(&["--workspace", "--bins", "--tests"])?;
    boot(options.kernel, built.binary("tidegate")?, &built.tests(PACKET_TESTS), options.filter.as_deref())
}

/// All at once: a guest keeps one core busy.
pub fn boot_each(kernels: &[Kernel], tidegate: &Path, tests: &[&Path], filter: Option<&str>) -> Result<()> {
    thread::scope(|scope| {
        let start = |kernel| (kernel, scope.spawn(move || boot(kernel, tidegate, tests, filter)));
        let guests: Vec<(&Kernel, _)> = kernels.iter().map(start).collect();
        guests.into_iter().try_for_each(|(kernel, guest)| {
            guest
                .join()
                .expect("booting does not panic")
                .with_context(|| format!("on Linux {}", kernel.series))
        })
    })
}

/// `filter` may hold several, separated by spaces.
fn boot(kernel: &Kernel, tidegate: &Path, tests: &[&Path], filter: Option<&str>) -> Result<()> {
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
