use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    if tidegate::cni::is_called() {
        return tidegate::cni::run();
    }
    match tidegate::cli::Cli::parse().run() {
        Ok(code) => code,
        Err(error) => {
            eprintln!("tidegate: {error:#}");
            ExitCode::FAILURE
        }
    }
}
