//! Formatting, lints and every test.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs, thread};

use anyhow::{Context, Result};

use crate::cargo::{self, cargo};
use crate::guest;
use crate::setup::{self, KERNELS, Programs};
use crate::shell::{self, Run};

#[derive(clap::Args)]
pub struct Options {
    /// A folder of policies with expected verdicts, to check `tidegate explain` and the kernel programs against
    #[arg(long, value_name = "DIR")]
    corpus: Option<PathBuf>,
    /// Run every packet test on the other kernels, and not only a smoke test
    #[arg(long)]
    kernels: bool,
    #[command(flatten)]
    programs: Programs,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut report = Report::default();
    let outcome = run_steps(options, &mut report);
    eprintln!("\n{}", report.0.join("\n"));
    outcome
}

/// Every cargo command on the host names the whole workspace: another choice of packages would unify
/// features differently, and build the dependencies again.
fn run_steps(options: &Options, report: &mut Report) -> Result<()> {
    let filter = options.filter.as_deref();
    let corpus = report.step("set-up", || {
        let corpus = options.corpus.as_ref().map(|folder| {
            folder.canonicalize().with_context(|| format!("cannot find the corpus {}", folder.display()))
        });
        let corpus = corpus.transpose()?;
        setup::ensure(&setup::everything(&options.programs))?;
        shell::require_root("loading BPF programs in the tests")?;
        Ok(corpus)
    })?;
    report.step("rustfmt", check_formatting)?;
    report.step("shellcheck", || {
        shell::command("shellcheck").current_dir(shell::checkout()).arg("--shell=sh").args(SCRIPTS).run()
    })?;
    report.step("chart and manifests", || crate::manifests::check(&options.programs))?;
    report.step("clippy", || cargo().args(["clippy", "--workspace", "--all-targets"]).args(DENY).run())?;
    report.step("clippy, kernel programs", lint_kernel_programs)?;
    let built = report.step("build", || cargo::build(&["--workspace", "--bins", "--tests"]))?;

    let (tidegate, programs) = (built.binary("tidegate")?, options.programs.folder()?);
    let monitoring = setup::monitoring::folder()?;
    let test = || test_as_root(tidegate, &programs, &monitoring);
    report.step("tests", || test().arg("--no-fail-fast").arg("--").args(filter).run())?;
    match corpus {
        Some(folder) => {
            report.step("corpus", || {
                test().args(["--no-fail-fast", "--test", "corpus", "--", "--corpus"]).arg(folder).run()
            })?;
        }
        None => report.not_run("corpus", "no --corpus DIR was given"),
    }

    let tests = built.tests(guest::PACKET_TESTS);
    let in_guests = filter.or((!options.kernels).then_some(SMOKE_TESTS));
    match filter {
        Some(filter) if !any_matches(&tests, filter)? => {
            report.not_run("other kernels", "no packet test matches")
        }
        _ => report.step("other kernels", || guest::boot_each(KERNELS, tidegate, &tests, in_guests))?,
    }
    Ok(())
}

/// Every program loads, and the real agent serves and filters.
const SMOKE_TESTS: &str = "every_program_loads the_agent_serves";

const SCRIPTS: [&str; 3] = [".ci/run", "tests/scenarios/tests/chart/container.sh", "xtask/src/guest/init.sh"];

const DENY: [&str; 3] = ["--", "-D", "warnings"];

/// rustfmt does not follow the modules that the kernel programs declare inside `cfg_select!`.
fn check_formatting() -> Result<()> {
    cargo().args(["fmt", "--all", "--check"]).run()?;
    let mut modules = Vec::new();
    for entry in fs::read_dir(shell::checkout().join("dataplane-ebpf/src"))? {
        let path = entry?.path();
        modules.push(if path.is_dir() { path.join("mod.rs") } else { path });
    }
    shell::command("rustfmt").args(["--edition=2024", "--check"]).args(modules).run()
}

/// On the host, the kernel programs are compiled out. The flags and the folder are those of
/// `controller/build.rs`, so that the two share their build scripts and macros.
fn lint_kernel_programs() -> Result<()> {
    let arch = format!("--cfg=bpf_target_arch=\"{}\"", env::consts::ARCH);
    cargo()
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", arch)
        .args(["clippy", "--package", "tidegate-ebpf", "--profile", "ebpf", "--target-dir", "target/ebpf"])
        .args(["--target", "bpfel-unknown-none", "-Z", "build-std=core"])
        .args(DENY)
        .run()
}

/// Only the test executables run as root, so what cargo builds stays the user's.
fn test_as_root(tidegate: &Path, programs: &Path, monitoring: &Path) -> Command {
    let mut command = cargo();
    command.args(["test", "--workspace"]).env("TIDEGATE_BIN", tidegate).env("TIDEGATE_PROGRAMS", programs);
    command.env("TIDEGATE_MONITORING", monitoring);
    // A test in the lab waits about as long as it works.
    let threads = 2 * thread::available_parallelism().map_or(1, usize::from);
    command.env("RUST_TEST_THREADS", env::var("RUST_TEST_THREADS").unwrap_or(threads.min(8).to_string()));
    if !shell::is_root() {
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let kept: Vec<_> =
            inherited.filter(|name| name.starts_with("TIDEGATE_") || name.starts_with("RUST_")).collect();
        let keep = format!(
            "--preserve-env=TIDEGATE_BIN,TIDEGATE_PROGRAMS,TIDEGATE_MONITORING,RUST_TEST_THREADS,CARGO_MANIFEST_DIR,{}",
            kept.join(",")
        );
        // sudo replaces PATH even when told to keep it.
        let path = format!("PATH={}", shell::search_path().display());
        let runner = serde_json::json!(["sudo", keep.trim_end_matches(','), "env", path]);
        command.arg("--config").arg(format!("target.'cfg(unix)'.runner={runner}"));
    }
    command
}

fn any_matches(tests: &[&Path], filter: &str) -> Result<bool> {
    let lists = tests.iter().map(|test| shell::command(test).args(["--list", filter]).read());
    Ok(lists.collect::<Result<String>>()?.lines().any(|line| line.ends_with(": test")))
}

/// One line for each step so far.
#[derive(Default)]
struct Report(Vec<String>);

impl Report {
    fn step<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        eprintln!("\n==> {name}");
        let start = Instant::now();
        let outcome = work();
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        self.0.push(format!("{name:<24} {verdict:<6} {:>6.1} s", start.elapsed().as_secs_f64()));
        outcome
    }

    fn not_run(&mut self, name: &str, reason: &str) {
        self.0.push(format!("{name:<24} NOT RUN: {reason}"));
    }
}
