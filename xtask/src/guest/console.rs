//! Starts QEMU, and reads the outcome from the guest's console.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::setup::KernelFiles;

/// The exit code with which `timeout` reports that the time ran out.
const TIMED_OUT: i32 = 124;

/// The command line of a guest that has no devices yet.
pub fn qemu(kernel: &KernelFiles, initramfs: &Path, timeout_seconds: u32) -> Vec<OsString> {
    command_line(kernel, initramfs, timeout_seconds, "-smp 2 -m 3G", "")
}

/// The same with one CPU, whose clock moves a nanosecond for each instruction and skips idle time.
pub fn counting_qemu(kernel: &KernelFiles, initramfs: &Path, timeout_seconds: u32) -> Vec<OsString> {
    command_line(
        kernel,
        initramfs,
        timeout_seconds,
        "-smp 1 -m 1G -icount shift=0,sleep=off",
        " tsc=reliable",
    )
}

fn command_line(
    kernel: &KernelFiles,
    initramfs: &Path,
    timeout_seconds: u32,
    machine: &str,
    parameters: &str,
) -> Vec<OsString> {
    let (qemu, console) = match kernel.arch {
        Arch::Amd64 => ("qemu-system-x86_64", "ttyS0"),
        Arch::Arm64 => ("qemu-system-aarch64 -machine virt -cpu neoverse-n1", "ttyAMA0"),
    };
    let words = format!(
        "timeout --foreground --kill-after=10 {timeout_seconds} {qemu} -accel tcg {machine} \
         -nodefaults -nic none -no-reboot -display none -serial stdio"
    );
    let mut line: Vec<OsString> = words.split(' ').map(OsString::from).collect();
    let parameters = format!("console={console} quiet panic=-1 oops=panic mitigations=off{parameters}");
    line.extend(["-append".into(), parameters.into()]);
    line.extend(["-kernel".into(), kernel.image.clone().into(), "-initrd".into(), initramfs.into()]);
    line
}

/// Runs the guest to its end, and prints its console with `label` before each line.
pub fn follow(mut qemu: Command, label: &str) -> Result<Transcript> {
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
    let mut transcript = Transcript::default();
    for line in BufReader::new(qemu.stdout.take().expect("it is piped")).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        println!("{label:<4} | {}", line.trim_end());
        transcript.note(line.trim_end());
    }
    let status = qemu.wait()?;
    ensure!(status.code() != Some(TIMED_OUT), "the guest did not finish in time");
    ensure!(status.success(), "QEMU failed ({status})");
    Ok(transcript)
}

/// What the guest's console has said so far.
#[derive(Default)]
pub struct Transcript {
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

    pub fn succeeded(&self) -> Result<()> {
        let succeeded = self.succeeded.context("the guest stopped before it had finished")?;
        ensure!(succeeded, "a test or command failed in the guest");
        Ok(())
    }

    pub fn passed(&self) -> Result<u32> {
        self.succeeded()?;
        ensure!(self.passed > 0, "no test ran in the guest");
        Ok(self.passed)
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
