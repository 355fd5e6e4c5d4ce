//! `cargo xtask count`: the instructions that a packet costs, beside those on record.

mod counts;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

pub use self::counts::Counts;
use crate::guest::console;
use crate::guest::initramfs::Root;
use crate::setup::{self, Kernel, Need};
use crate::{cargo, shell};

/// The binary of `tests/packets` that runs in the guest.
pub const COUNTER: &str = "count";
/// Enough for a mean that repeats within 1%.
pub const CONNECTIONS: u16 = 101;

const SERIES: &str = "6.12";
const RECORD: &str = "tests/packets/instructions.txt";
const TIMEOUT_SECONDS: u32 = 600;

#[derive(clap::Args)]
pub struct Options {
    /// Write the counts to tests/packets/instructions.txt, in place of failing if one has grown
    #[arg(long)]
    record: bool,
    /// Take each count over this many connections
    #[arg(long, value_name = "N", default_value_t = CONNECTIONS)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=2000))]
    connections: u16,
}

pub fn run(options: &Options) -> Result<()> {
    let counts = build_and_measure(options.connections)?;
    if !options.record {
        return check(&counts);
    }
    print!("{}", counts.beside(&recorded().unwrap_or_default()));
    fs::write(shell::checkout().join(RECORD), counts.to_string())
        .with_context(|| format!("cannot write {RECORD}"))
}

/// The kernel programs are the same in every profile, so the debug build will do.
pub fn build_and_measure(connections: u16) -> Result<Counts> {
    setup::ensure(&[Need::Toolchain, Need::NetworkTools, Need::Guest(Kernel::named(SERIES)?)])?;
    // `--examples` turns on the features that tests need, so the dependencies are those of `cargo xtask test`.
    let built = cargo::build(&["--workspace", "--examples", "--bin", COUNTER])?;
    measure(built.binary(COUNTER)?, connections)
}

pub fn measure(counter: &Path, connections: u16) -> Result<Counts> {
    let kernel = Kernel::named(SERIES)?.files()?;
    let scratch = TempDir::with_prefix("tidegate-count-")?;
    let root = Root::new(scratch.path(), &kernel, &["veth"], include_str!("init.sh"))?;
    root.add_program(counter, "usr/bin")?;
    root.add_tools(&["ip", "setpriv", "nsenter"])?;
    root.write("connections", &connections.to_string())?;
    let initramfs = root.pack(&kernel)?;

    eprintln!("Counting instructions on Linux {}", kernel.release);
    let mut qemu = shell::command("env");
    let output = qemu.args(console::counting_qemu(&kernel, &initramfs, TIMEOUT_SECONDS)).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    ensure!(
        output.status.success() && text.contains("guest: exit status 0"),
        "the guest did not finish its count ({}):\n{text}{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Counts::new(kernel.release, text.lines().filter_map(|line| line.strip_prefix("count: ")))
}

/// Prints the counts, and fails if one has grown.
pub fn check(counts: &Counts) -> Result<()> {
    let recorded = recorded()?;
    print!("{}", counts.beside(&recorded));
    counts.check(&recorded)
}

fn recorded() -> Result<Counts> {
    let text = fs::read_to_string(shell::checkout().join(RECORD));
    text.map_err(Into::into).and_then(|text| text.parse()).with_context(|| format!("cannot read {RECORD}"))
}
