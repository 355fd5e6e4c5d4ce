//! The verifier accepts every program.

use anyhow::Result;
use tidegate::bpf::{Program, Programs};
use tidegate_common::Settings;
use tidegate_lab::Bpffs;

/// Well below the kernel's million, so that a change shows here before it fails on a user's kernel. The programs for
/// arm64 have barriers, which cost the verifier up to a fifth more.
const MOST_VERIFIED: u32 = if cfg!(target_arch = "aarch64") { 600_000 } else { 500_000 };

#[test]
fn every_program_loads_with_every_option_and_with_none() -> Result<()> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let flags = Settings::KEEP_CONNECTIONS
        | Settings::REJECT_DENIED
        | Settings::HOST_ROUTING
        | Settings::OUTGOING_FRAGMENTS
        | Settings::OUTGOING_AFFINITY;
    let with = |more| Settings { flags: flags | more, egress_mark: 1, ingress_mark: 2, ..Settings::DEFAULT };
    for (name, settings, debug_events) in [
        ("no option", Settings::DEFAULT, false),
        ("every option and layout 1", with(Settings::OUTGOING_FLOWS_PENDING), true),
        ("every option and two tables", with(Settings::OUTGOING_FLOW_TABLE), true),
    ] {
        let bpffs = Bpffs::new()?;
        let mut programs = Programs::load(&bpffs.path().join("tidegate"), &settings, debug_events)?;
        println!("instructions verified on Linux {}, with {name}:", release.trim());
        for program in Program::ALL {
            let verified = programs.info(program)?.verified_instruction_count().unwrap_or(0);
            println!("  {:16}{verified:>8}", program.name());
            assert!((1..MOST_VERIFIED).contains(&verified), "{program:?}");
        }
    }
    Ok(())
}
