//! Runs the packet tests on another kernel, in a QEMU guest with no disk and no network device.

mod initramfs;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::setup::{self, Kernel, Need};
use crate::{cargo, shell};

/// The folder of the package whose tests run in the guest.
pub const PACKET_TESTS: &str = "tests/packets";

const TIMEOUT_SECONDS: u32 = 900;
/// The exit code with which `timeout` reports that the time ran out.
const TIMED_OUT: i32 = 124;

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
    let mut qemu = shell::command("timeout")
        .args(["--foreground", "--kill-after=10", &TIMEOUT_SECONDS.to_string(), "qemu-system-x86_64"])
        .args(["-accel", "tcg", "-smp", "2", "-m", "3G", "-nodefaults", "-nic", "none", "-no-reboot"])
        .args(["-display", "none", "-serial", "stdio", "-append", "console=ttyS0 quiet panic=-1 oops=panic"])
        .arg("-kernel")
        .arg(&kernel.image)
        .arg("-initrd")
        .arg(initramfs)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;

    let mut transcript = Transcript::default();
    for line in BufReader::new(qemu.stdout.take().expect("it is piped")).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        println!("{series:<4} | {}", line.trim_end());
        transcript.note(line.trim_end());
    }
    let status = qemu.wait()?;
    ensure!(status.code() != Some(TIMED_OUT), "the guest did not finish within {TIMEOUT_SECONDS} s");
    ensure!(status.success(), "QEMU failed ({status})");
    eprintln!("Tests passed on Linux {}: {}", kernel.release, transcript.passed()?);
    Ok(())
}

/// What the guest's console has said so far.
#[derive(Default)]
struct Transcript {
    passed: u32,
    /// The last line of `init.sh`.
    succeeded: Option<bool>,
}

impl Transcript {
    fn note(&mut self, line: &str) {
        if let Some((_, counts)) = line.split_once("test result: ok. ") {
            self.passed += counts.split(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0);
        } else if let Some((_, status)) = line.split_once("guest: exit status ") {
            self.succeeded = Some(status == "0");
        }
    }

    fn passed(&self) -> Result<u32> {
        match self.succeeded {
            None => bail!("the guest stopped before its tests had finished"),
            Some(false) => bail!("tests failed in the guest"),
            Some(true) if self.passed == 0 => bail!("no test ran in the guest"),
            Some(true) => Ok(self.passed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finished_run_with_passing_tests_succeeds() {
        let passed = |lines: &[&str]| {
            let mut transcript = Transcript::default();
            lines.iter().for_each(|line| transcript.note(line));
            transcript.passed().ok()
        };
        let (none, three) = ("test result: ok. 0 passed; 0 failed", "test result: ok. 3 passed; 0 failed");
        assert_eq!(passed(&[three, none, three, "guest: exit status 0"]), Some(6));
        assert_eq!(passed(&[three, "guest: exit status 1"]), None);
        assert_eq!(passed(&[three, "Kernel panic"]), None);
        assert_eq!(passed(&[none, "guest: exit status 0"]), None);
    }
}
