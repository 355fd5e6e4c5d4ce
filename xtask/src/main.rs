//! `cargo xtask`. It builds before the BPF linker is installed, so it must not depend on `tidegate`.

mod arch;
mod bench;
mod cargo;
mod count;
mod demo;
mod dist;
mod e2e;
mod guest;
mod manifests;
mod nics;
mod publish;
mod queue;
mod released;
mod report;
mod setup;
mod shell;
mod soak;
mod suite;
mod test;
mod upgrade;

use std::process::ExitCode;

use clap::Parser;

/// Tidegate's development tasks. Each one first installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show real requests through real agents, in network namespaces
    #[command(after_help = "Example:\n  cargo xtask demo --keep")]
    Demo(demo::Options),
    /// Install what the other tasks need, and nothing that is already there
    #[command(after_help = "Example:\n  cargo xtask setup")]
    Setup(setup::Options),
    /// Check formatting and lints, and run the tests
    #[command(after_help = "Example:\n  cargo xtask test maglev")]
    Test(test::Options),
    /// Render the plain manifests in deploy/ from the Helm chart
    #[command(after_help = "Example:\n  cargo xtask manifests")]
    Manifests(manifests::Options),
    /// Run the packet tests on another kernel, under QEMU
    #[command(after_help = "Example:\n  cargo xtask guest --kernel 6.1 every_program_loads")]
    Guest(guest::Options),
    /// Run the tests that need real drivers, tunnels or IPsec, under QEMU
    #[command(after_help = "Example:\n  cargo xtask nics --kernel 6.1 virtio")]
    Nics(nics::Options),
    /// Count the instructions that packets cost, under QEMU, and compare them with the record
    #[command(after_help = "Example:\n  cargo xtask count --record")]
    Count(count::Options),
    /// Measure speed and memory beside kube-proxy
    #[command(after_help = "Example:\n  cargo xtask bench --only xdp")]
    Bench(bench::Options),
    /// Run mixed real sockets through Tidegate and kube-proxy for ten minutes, and compare what they lose
    #[command(after_help = "Example:\n  cargo xtask soak --case udp-source-ports --seconds 60")]
    Soak(soak::Options),
    /// Build tarballs, .debs and one OCI image for amd64 and arm64, with no Docker engine
    #[command(after_help = "Example:\n  cargo xtask dist --check")]
    Dist(dist::Options),
    /// Push the image and the chart of a tag, and gather the files of its release
    #[command(after_help = "Example:\n  cargo xtask publish --tag v0.1.0 --registry registry.example/team")]
    Publish(publish::Options),
    /// Install the released chart on two real kubelets in QEMU guests, upgrade it, reboot, and uninstall it
    #[command(after_help = "Example:\n  cargo xtask e2e --packages target/dist")]
    E2e(e2e::Options),
    /// Upgrade from the released binary and go back, under traffic and through kills
    #[command(after_help = "Example:\n  cargo xtask upgrade with_no_kill")]
    Upgrade(upgrade::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo(options) => demo::run(&options),
        Task::Setup(options) => setup::run(&options),
        Task::Test(options) => test::run(&options),
        Task::Manifests(options) => manifests::run(&options),
        Task::Guest(options) => guest::run(&options),
        Task::Nics(options) => nics::run(&options),
        Task::Count(options) => count::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Dist(options) => dist::run(&options),
        Task::Publish(options) => publish::run(&options),
        Task::E2e(options) => e2e::run(&options),
        Task::Upgrade(options) => upgrade::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[test]
fn every_task_has_an_example_that_parses() {
    for task in <Task as clap::CommandFactory>::command().get_subcommands() {
        let help = task.get_after_help().map(ToString::to_string).unwrap_or_default();
        let example = help.strip_prefix("Example:\n  cargo ").unwrap_or_else(|| panic!("{task} has none"));
        assert!(Task::try_parse_from(example.split(' ')).is_ok(), "{example}");
    }
}
