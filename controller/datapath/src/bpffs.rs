//! Mounts a bpffs for the pins, on a node that has none.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use crate::bpf::check_pin_dir;

/// Whether [`mount_for`] would find an empty folder to mount a bpffs on.
pub fn can_mount(pin_dir: &Path) -> bool {
    pin_dir.parent().is_some_and(|parent| {
        statfs(parent).is_ok_and(|found| found.filesystem_type() != BPF_FS_MAGIC)
            && parent.read_dir().is_ok_and(|mut files| files.next().is_none())
    })
}

/// Mounts one on the parent of `pin_dir`, unless either is on a bpffs. Returns the folder if it did.
pub fn mount_for(pin_dir: &Path) -> Result<Option<&Path>> {
    let parent = pin_dir.parent().context("--pin-dir must have a parent folder")?;
    let cannot_mount = || format!("cannot mount a bpffs on {}", parent.display());
    if check_pin_dir(pin_dir).is_ok()
        || statfs(parent).with_context(cannot_mount)?.filesystem_type() == BPF_FS_MAGIC
    {
        return Ok(None);
    }
    ensure!(can_mount(pin_dir), "{}: it would hide the files there", cannot_mount());
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), parent, Some("bpf"), flags, Some("mode=700"))
        .with_context(|| format!("{}; that takes root, or a privileged container", cannot_mount()))?;
    Ok(Some(parent))
}
