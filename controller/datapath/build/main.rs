//! Compiles the kernel programs, which the binary embeds.

mod kernel_programs;

fn main() -> std::process::ExitCode {
    kernel_programs::compile("../..", "dataplane-ebpf", "dataplane")
}
