//! Runs the tests that need real drivers, or kinds of device that this machine's kernel may lack, in a guest.

mod machine;

use std::path::Path;
use std::slice;

use anyhow::{Result, ensure};

use self::machine::quoted;
use crate::cargo::{self, Built};
use crate::report::Report;
use crate::setup::{self, KERNELS_WITH_DRIVERS, Kernel, Need, Programs};
use crate::shell::{self, Run};

/// The test targets, each with the start of the names of its tests that need the guest.
const TARGETS: [(&str, &str); 2] = [("lab", "drivers::"), ("layouts", "guest::")];

/// The part that `cargo xtask test --all` runs.
pub const SHORT: [&str; 2] = ["drivers::conntrack::", "drivers::life::virtio_keeps_its_offloads"];

#[derive(clap::Args)]
pub struct Options {
    /// The kernel to boot: 6.1 or 6.12 [default: one after the other]
    #[arg(long, value_parser = Kernel::with_drivers)]
    kernel: Option<&'static Kernel>,
    /// Build nothing, and run this shell command in the guest in place of the tests
    #[arg(long, value_name = "COMMAND", conflicts_with = "filters")]
    run: Option<String>,
    #[command(flatten)]
    programs: Programs,
    /// Run only the tests whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let kernels = options.kernel.map_or(KERNELS_WITH_DRIVERS, slice::from_ref);
    let here = [Need::Toolchain, Need::NetworkTools, Need::Kubernetes(&options.programs)];
    setup::ensure(&here.into_iter().chain(kernels.iter().map(Need::Guest)).collect::<Vec<_>>())?;
    shell::require_root("making the guest's tap devices")?;
    let programs = options.programs.folder()?;
    if let Some(command) = &options.run {
        let paths = [("TIDEGATE_PROGRAMS", programs.as_path())];
        return kernels.iter().try_for_each(|kernel| machine::run(kernel, &paths, command)?.succeeded());
    }

    let mut arguments = vec!["--workspace", "--bins"];
    for (target, _) in TARGETS {
        arguments.extend(["--test", target]);
    }
    let built = cargo::build(&arguments)?;
    let filters: Vec<_> = options.filters.iter().map(String::as_str).collect();
    Report::of(|report| {
        let on = |kernel: &Kernel| {
            report.step(&format!("Linux {}", kernel.series), || test(kernel, &built, &programs, &filters))
        };
        // A failure on one kernel does not keep the next from running.
        kernels.iter().map(on).collect::<Vec<_>>().into_iter().collect()
    })
}

/// Without filters, every test that needs the guest.
pub fn test(kernel: &Kernel, built: &Built, programs: &Path, filters: &[&str]) -> Result<()> {
    let (mut commands, mut unmatched) = (Vec::new(), filters.to_vec());
    for test in built.all_tests() {
        let Some((_, prefix)) = TARGETS.iter().find(|(target, _)| *target == test.target) else { continue };
        let listed = shell::command(&test.path).arg("--list").read()?;
        let names = listed.lines().filter_map(|line| line.strip_suffix(": test"));
        let is_chosen = |name: &str| filters.is_empty() || filters.iter().any(|it| name.contains(it));
        let names: Vec<_> = names.filter(|it| it.starts_with(prefix) && is_chosen(it)).map(quoted).collect();
        unmatched.retain(|filter| !names.iter().any(|name| name.contains(filter)));
        // The layouts' harness takes one name at a time.
        for name in names {
            commands.push(format!(
                "cd {} && {} --include-ignored --nocapture --test-threads=1 --color=never --exact {name} || status=1",
                quoted(&test.folder().to_string_lossy()),
                quoted(&test.path.to_string_lossy()),
            ));
        }
    }
    ensure!(unmatched.is_empty(), "no test for the guest matches {}", unmatched.join(" or "));
    let script = format!("status=0\n{}\nexit $status", commands.join("\n"));
    let paths = [("TIDEGATE_BIN", built.binary("tidegate")?), ("TIDEGATE_PROGRAMS", programs)];
    let passed = machine::run(kernel, &paths, &script)?.passed()?;
    eprintln!("Tests passed on Linux {}: {passed}", kernel.series);
    Ok(())
}
