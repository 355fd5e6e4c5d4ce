use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match tidegate::cli::Cli::parse().run() {
        Ok(code) => code,
        Err(error) => {
            eprintln!("tidegate: {error:#}");
            ExitCode::FAILURE
        }
    }
}
