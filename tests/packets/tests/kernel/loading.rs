//! The verifier accepts every program.

use anyhow::Result;
use tidegate::bpf::{Program, Programs};
use tidegate_common::Settings;
use tidegate_lab::Bpffs;

#[test]
fn every_program_loads_with_and_without_debug_events() -> Result<()> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    for debug_events in [false, true] {
        let bpffs = Bpffs::new()?;
        let mut programs = Programs::load(&bpffs.path().join("tidegate"), &Settings::DEFAULT, debug_events)?;
        println!("instructions verified on Linux {}, debug events {debug_events}:", release.trim());
        for program in Program::ALL {
            let verified = programs.info(program)?.verified_instruction_count().unwrap_or(0);
            println!("  {:16}{verified:>8}", program.name());
            // Half of the kernel's limit, so that a change shows here before it fails on a user's kernel.
            assert!((1..500_000).contains(&verified), "{program:?}");
        }
    }
    Ok(())
}
