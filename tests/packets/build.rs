//! Compiles the yardsticks.

#[path = "../../controller/datapath/build/kernel_programs.rs"]
mod kernel_programs;

fn main() -> std::process::ExitCode {
    kernel_programs::compile("../..", "tests/yardsticks", "yardsticks")
}
