//! Compiles the kernel programs, which the binary embeds.

mod kernel_programs;
mod strip;

use std::error::Error;
use std::process::ExitCode;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let outcome = kernel_programs::compile("../..", "dataplane-ebpf", "dataplane");
    if outcome == ExitCode::SUCCESS {
        strip::write_copies(std::env::var("OUT_DIR")?.as_ref())?;
    }
    Ok(outcome)
}
