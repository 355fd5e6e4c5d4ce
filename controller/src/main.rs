use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    // Only here is it known: a static build gives the flag to the binary, and not to the library.
    #[cfg(target_env = "gnu")]
    if cfg!(target_feature = "crt-static") {
        tidegate::bpf::resolve_names_without_modules();
    }
    if tidegate::cni::is_called() {
        return tidegate::cni::run();
    }
    if tidegate::cli::kubectl::is_called() {
        return tidegate::cli::kubectl::run();
    }
    match tidegate::cli::Cli::parse().run() {
        Ok(code) => code,
        Err(error) => {
            eprintln!("tidegate: {error:#}");
            ExitCode::FAILURE
        }
    }
}
