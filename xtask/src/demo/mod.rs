//! `cargo xtask demo`: real agents and real requests, in network namespaces.

mod kept;
mod show;

use std::env;
use std::path::PathBuf;
use std::sync::mpsc;

use anyhow::Result;

use crate::setup::{self, Need};
use crate::{cargo, shell};

const PURPOSE: &str = "the demo, which makes network namespaces and loads BPF programs,";

#[derive(clap::Args)]
pub struct Options {
    /// Leave the demo running, and print commands to explore it with
    #[arg(long)]
    keep: bool,
    /// Remove the demo that --keep left
    #[arg(long, conflicts_with = "keep")]
    clean: bool,
    /// Be the process that stays behind, with its files in this folder
    #[arg(long, hide = true)]
    hold: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    if options.clean {
        shell::become_root(PURPOSE, &[])?;
        return kept::clean();
    }
    let binary = prepare()?;
    shell::become_root(PURPOSE, &[("TIDEGATE_BIN", &binary)])?;
    if options.keep {
        return kept::start(&binary);
    }

    let (stop, stopped) = mpsc::channel();
    let on_signal = stop.clone();
    ctrlc::set_handler(move || _ = on_signal.send(()))?;
    let demo = show::run(&binary, &stopped)?;
    if let Some(folder) = &options.hold {
        return kept::hold(folder, &demo, stop, &stopped);
    }
    drop(demo);
    println!("\nAll of it is gone again. `cargo xtask demo --keep` leaves it running, to explore.");
    Ok(())
}

/// Builds the agent, unless `TIDEGATE_BIN` names one.
fn prepare() -> Result<PathBuf> {
    if env::var_os("TIDEGATE_BIN").is_some() {
        setup::ensure(&[Need::NetworkTools])?;
        return tidegate_lab::tidegate_binary();
    }
    setup::ensure(&[Need::Toolchain, Need::NetworkTools])?;
    eprintln!("==> Building tidegate");
    // Unoptimised, and with the features of `cargo xtask test`. The kernel programs are the same in every build.
    Ok(cargo::build(&["--workspace", "--bin=tidegate"])?.binary("tidegate")?.into())
}
