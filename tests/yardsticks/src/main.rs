//! Kernel programs that Tidegate's are timed with, and against. They know only IPv4 frames of 64 bytes.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]

#[cfg(target_arch = "bpf")]
#[allow(unsafe_code)]
mod kernel;
#[cfg(target_arch = "bpf")]
mod programs;

#[cfg(not(target_arch = "bpf"))]
fn main() -> std::process::ExitCode {
    eprintln!("These programs run in the kernel. Building `tidegate-packets` compiles and embeds them.");
    std::process::ExitCode::FAILURE
}
