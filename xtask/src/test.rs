//! Formatting, lints and every test.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Built, Executable, cargo};
use crate::queue::{self, Job};
use crate::report::Report;
use crate::setup::{self, KERNELS, Kernel, Programs, linters};
use crate::shell::{self, Run};
use crate::suite::{self, Suite};
use crate::{count, guest, nics};

#[derive(clap::Args)]
pub struct Options {
    /// A folder of policies with expected verdicts, to check `tidegate explain` and the kernel programs against; repeatable
    #[arg(long, value_name = "DIR")]
    corpus: Vec<PathBuf>,
    /// Also run the node layouts and the guests: other kernels, drivers and the instruction counts
    #[arg(long)]
    all: bool,
    /// The same, with every packet test on the other kernels, and not only a smoke test
    #[arg(long)]
    kernels: bool,
    /// Run the lints, the tests that start no agent, and a few that do
    #[arg(long, conflicts_with_all = ["all", "kernels", "filter"])]
    quick: bool,
    /// How many test executables or guests run at once [default: one for each core, up to 4]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    #[command(flatten)]
    programs: Programs,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

impl Options {
    /// A filter looks through all tests.
    fn is_whole(&self) -> bool {
        self.all || self.kernels || self.filter.is_some()
    }
}

pub fn run(options: &Options) -> Result<()> {
    Report::of(|report| run_steps(options, report))
}

/// Every cargo command on the host names the whole workspace: another choice of packages would unify
/// features differently, and build the dependencies again.
fn run_steps(options: &Options, report: &mut Report) -> Result<()> {
    let filter = options.filter.as_deref();
    let corpus = report.step("set-up", || {
        let corpus = options.corpus.iter().map(|folder| {
            folder.canonicalize().with_context(|| format!("cannot find the corpus {}", folder.display()))
        });
        let corpus = corpus.collect::<Result<Vec<_>>>()?;
        setup::ensure(&setup::everything(&options.programs))?;
        shell::require_root("loading BPF programs in the tests")?;
        Ok(corpus)
    })?;
    report.step("rustfmt", check_formatting)?;
    report.step("shellcheck", || {
        shell::command("shellcheck").current_dir(shell::checkout()).arg("--shell=sh").args(SCRIPTS).run()
    })?;
    report.step("actionlint", || linters::command("actionlint")?.arg(".github/workflows/ci.yaml").run())?;
    report.step("cargo-deny", || {
        linters::command("cargo-deny")?.args(["--locked", "check", "licenses", "sources"]).run()
    })?;
    report.step("chart and manifests", || crate::manifests::check(&options.programs))?;
    report.step("clippy", || {
        cargo().args(["clippy", "--workspace", "--all-targets", "--all-features"]).args(DENY).run()
    })?;
    report.step("clippy, kernel programs", lint_kernel_programs)?;
    let built = report.step("build", || cargo::build(&["--workspace", "--bins", "--tests"]))?;

    let (tidegate, programs) = (built.binary("tidegate")?, options.programs.folder()?);
    let monitoring = setup::monitoring::folder()?;
    let paths =
        [("TIDEGATE_BIN", tidegate), ("TIDEGATE_PROGRAMS", &programs), ("TIDEGATE_MONITORING", &monitoring)];
    let suite = Suite { paths: &paths, jobs: options.jobs.map_or_else(suite::default_jobs, usize::from) };
    report.step("tests", || match options.quick {
        true => suite.run_each(quick_part(&built)?),
        false => {
            let mut tests = built.all_tests();
            tests.retain(|test| options.is_whole() || test.target != "layouts");
            suite.run(tests, filter.as_slice())
        }
    })?;
    report.step("doc tests", || cargo().args(["test", "--workspace", "--doc", "--"]).args(filter).run())?;
    if corpus.is_empty() {
        report.not_run("corpus", "no --corpus DIR was given");
    } else {
        report.step("corpus", || {
            let built = cargo::build(&["--workspace", "--test", "corpus"])?;
            let flags = Vec::from_iter(corpus.iter().map(|folder| format!("--corpus={}", folder.display())));
            suite.run(built.all_tests(), &Vec::from_iter(flags.iter().map(String::as_str)))
        })?;
    }

    if options.quick {
        report.not_run("most tests with an agent", "--quick was given");
    }
    if options.is_whole() {
        run_guests(options, &built, suite.jobs, report)?;
    } else {
        report.not_run("node layouts, guests", "`cargo xtask test --all` runs them");
    }
    report.not_run("all drivers and tunnels", "`cargo xtask nics` tries them");
    report.not_run(
        "release packages",
        "`cargo xtask dist --check` tries them, `cargo install`, publishing and arm64",
    );
    report.not_run("the released binary", "`cargo xtask upgrade` upgrades from it, and goes back");
    report.not_run("a real cluster", "`cargo xtask e2e` runs one");
    Ok(())
}

/// The other kernels, the short part of `nics` and the instruction counts, the longest first.
fn run_guests(options: &Options, built: &Built, at_once: usize, report: &mut Report) -> Result<()> {
    let (filter, programs) = (options.filter.as_deref(), options.programs.folder()?);
    let (tidegate, tests) = (built.binary("tidegate")?, &built.tests(guest::PACKET_TESTS));
    let in_guests = filter.or((!options.kernels).then_some(guest::SMOKE_TESTS));
    let mut jobs = Vec::from_iter(KERNELS.iter().map(|kernel| -> Job {
        (
            format!("Linux {}", kernel.series),
            Box::new(move || guest::boot(kernel, tidegate, tests, in_guests)),
        )
    }));
    if let Some(filter) = filter {
        report.not_run("drivers, instructions", "a filter was given");
        if !any_matches(tests, filter)? {
            report.not_run("other kernels", "no packet test matches");
            return Ok(());
        }
    } else {
        let drivers = || nics::test(Kernel::OLDEST_WITH_DRIVERS, built, &programs, &nics::SHORT);
        let counts = || count::check(&count::measure(built.binary(count::COUNTER)?, count::CONNECTIONS)?);
        jobs.push(("the drivers' guest".into(), Box::new(drivers)));
        jobs.push(("the instruction counts".into(), Box::new(counts)));
    }
    report.step("guests", || queue::run_all(jobs, at_once))?;
    if options.kernels && filter.is_none() {
        report
            .step("a kernel that is too old", || guest::test(Kernel::TOO_OLD, None, Some("doctor_names")))?;
    }
    Ok(())
}

/// The executables that start agents, each with the filters that `--quick` runs it with. The others run whole.
const QUICK: [(&str, &[&str]); 4] = [
    ("lab", &["agent::lifecycle::", "networks::plugins::routed::"]),
    ("cases", &["memory::"]),
    ("layouts", &[]),
    ("tasks", &[]),
];

fn quick_part(built: &Built) -> Result<Vec<(&Executable, &[&str])>> {
    let mut part = Vec::new();
    for test in built.all_tests() {
        match QUICK.iter().find(|(target, _)| *target == test.target) {
            None => part.push((test, &[][..])),
            Some((_, [])) => {}
            Some(&(_, filters)) => {
                for filter in filters {
                    ensure!(any_matches(&[&test.path], filter)?, "{} has no test {filter}", test.name());
                }
                part.push((test, filters));
            }
        }
    }
    Ok(part)
}

const SCRIPTS: &[&str] = &[
    ".ci/run",
    "deploy/deb/postinst",
    "deploy/deb/postrm",
    "deploy/deb/prerm",
    "tests/scenarios/tests/lab/chart/container.sh",
    "xtask/src/count/init.sh",
    "xtask/src/e2e/ask.sh",
    "xtask/src/guest/init.sh",
    "xtask/src/nics/init.sh",
    "xtask/src/setup/node/root.sh",
    "xtask/tests/tasks/packages/contain.sh",
];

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
/// `controller/datapath/build`, so that the two share their build scripts and macros.
fn lint_kernel_programs() -> Result<()> {
    let arch = format!("--cfg=bpf_target_arch=\"{}\"", env::consts::ARCH);
    cargo()
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", arch)
        .args(["clippy", "--package", "tidegate-ebpf", "--package", "tidegate-yardsticks"])
        .args(["--profile", "ebpf", "--target-dir", "target/ebpf"])
        .args(["--target", "bpfel-unknown-none", "-Z", "build-std=core"])
        .args(DENY)
        .run()
}

fn any_matches(tests: &[&Path], filter: &str) -> Result<bool> {
    let lists = tests.iter().map(|test| shell::command(test).args(["--list", filter]).read());
    Ok(lists.collect::<Result<String>>()?.lines().any(|line| line.ends_with(": test")))
}
