//! `tidegate prepare-node`: the two steps for which an agent in a container would have to be privileged.

use std::path::PathBuf;

use anyhow::Result;
use tidegate_datapath::{bpf, bpffs, host};

use super::output::print;
use crate::config::DEFAULT_PIN_DIR;

#[derive(clap::Args)]
pub struct Args {
    /// The agent's folder of pins. A bpffs is mounted on its parent, unless that is on one
    #[arg(long, value_name = "DIR", default_value = DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,
}

pub fn run(Args { pin_dir }: &Args) -> Result<()> {
    let pin_dir = std::path::absolute(pin_dir)?;
    if let Some(parent) = bpffs::mount_for(&pin_dir)? {
        print(format_args!("mounted a bpffs on {}\n", parent.display()))?;
    }
    bpf::prepare_pin_dir(&pin_dir)?;
    host::accept_local_sources(&pin_dir)
}
