//! `cargo xtask`. It builds before the BPF linker is installed, so it must not depend on `tidegate`.

mod bench;
mod cargo;
mod demo;
mod dist;
mod e2e;
mod guest;
mod manifests;
mod report;
mod setup;
mod shell;
mod suite;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Tidegate's development tasks. Each one first installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show real requests through real agents, in network namespaces
    Demo(demo::Options),
    /// Install what the other tasks need, and nothing that is already there
    Setup(setup::Options),
    /// Check formatting and lints, and run every test
    Test(test::Options),
    /// Render the plain manifests in deploy/ from the Helm chart
    Manifests(manifests::Options),
    /// Run the packet tests on another kernel, under QEMU
    Guest(guest::Options),
    /// Measure map operations, time a packet, first sync and memory, with many Services
    Bench(bench::Options),
    /// Build a tarball, a .deb and an OCI image, with no Docker engine
    Dist(dist::Options),
    /// Install the chart on a real kubelet in a QEMU guest, upgrade it, reboot, and uninstall it
    E2e(e2e::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo(options) => demo::run(&options),
        Task::Setup(options) => setup::run(&options),
        Task::Test(options) => test::run(&options),
        Task::Manifests(options) => manifests::run(&options),
        Task::Guest(options) => guest::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Dist(options) => dist::run(&options),
        Task::E2e(options) => e2e::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
