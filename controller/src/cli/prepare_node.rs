//! `tidegate prepare-node`: the two steps for which an agent in a container would have to be privileged.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::output::print;
use crate::agent::DEFAULT_PIN_DIR;
use tidegate_datapath::{bpf, host};

#[derive(clap::Args)]
pub struct Args {
    /// The agent's folder of pins. A bpffs is mounted on its parent, unless that is on one
    #[arg(long, value_name = "DIR", default_value = DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,
}

/// Whether [`run`] would find an empty folder to mount a bpffs on.
pub fn can_mount(pin_dir: &Path) -> bool {
    pin_dir.parent().is_some_and(|parent| {
        statfs(parent).is_ok_and(|found| found.filesystem_type() != BPF_FS_MAGIC)
            && parent.read_dir().is_ok_and(|mut files| files.next().is_none())
    })
}

pub fn run(Args { pin_dir }: &Args) -> Result<()> {
    let pin_dir = std::path::absolute(pin_dir)?;
    let parent = pin_dir.parent().context("--pin-dir must have a parent folder")?;
    let cannot_mount = || format!("cannot mount a bpffs on {}", parent.display());
    if bpf::check_pin_dir(&pin_dir).is_err()
        && statfs(parent).with_context(cannot_mount)?.filesystem_type() != BPF_FS_MAGIC
    {
        anyhow::ensure!(can_mount(&pin_dir), "{}: it would hide the files there", cannot_mount());
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("bpf"), parent, Some("bpf"), flags, Some("mode=700"))
            .with_context(|| format!("{}; that takes root, or a privileged container", cannot_mount()))?;
        print(format_args!("mounted a bpffs on {}\n", parent.display()))?;
    }
    bpf::prepare_pin_dir(&pin_dir)?;
    host::accept_local_sources(&pin_dir)
}
