//! `cargo xtask demo`: real agents and real requests, in network namespaces.

mod kept;
mod show;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result};

use crate::setup::{self, Need};
use crate::{cargo, shell};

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
        become_root(None)?;
        return kept::clean();
    }
    let binary = prepare()?;
    become_root(Some(&binary))?;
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
    Ok(cargo::build(&["--release"])?.binary("tidegate")?.into())
}

/// Runs this command again through sudo, if need be. What was built stays the user's.
fn become_root(binary: Option<&Path>) -> Result<()> {
    if shell::is_root() {
        return Ok(());
    }
    shell::require_root("the demo, which makes network namespaces and loads BPF programs,")?;
    let mut again = shell::env_as_root();
    again.arg(format!("PATH={}", shell::search_path().display()));
    again.args(binary.map(|binary| format!("TIDEGATE_BIN={}", binary.display())));
    Err(again.arg(env::current_exe()?).args(env::args_os().skip(1)).exec()).context("cannot run sudo")
}
