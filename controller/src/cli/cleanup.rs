//! `tidegate cleanup`. It removes only what has one of our names, since the folders may be shared.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};

use super::output::print;
use crate::agent::{Folders, WriterLock, control, gate};
use crate::bpf::{self, Hooks};
use crate::host;

pub fn run(Folders { pin_dir, state_dir }: &Folders) -> Result<()> {
    bpf::check_privileges()?;
    if !pin_dir.exists() {
        return print(format_args!("nothing to remove: {} does not exist\n", pin_dir.display()));
    }
    bpf::prepare_pin_dir(pin_dir)?;
    let _lock = WriterLock::try_take(pin_dir)?
        .with_context(|| format!("an agent is running on {}: stop it first", pin_dir.display()))?;

    let hooks = Hooks::new(pin_dir);
    let attached = hooks.list()?;
    for &(index, hook) in &attached {
        hooks.detach(index, hook).with_context(|| format!("cannot unhook interface {}", index.id))?;
    }
    host::restore_settings(pin_dir)?;
    gate::remove_notes(pin_dir).context("cannot remove the notes about sandboxes")?;
    let mut maps = 0;
    for name in bpf::map_names() {
        maps += usize::from(remove(&pin_dir.join(name))?);
    }
    remove(&state_dir.join(control::SOCKET))?;
    for folder in [hooks.folder(), pin_dir, state_dir] {
        // One that holds other files, or is a mount point, stays.
        let _ = fs::remove_dir(folder);
    }
    print(format_args!("removed {} hooks and {maps} maps\n", attached.len()))
}

/// Returns whether the file was there.
fn remove(file: &Path) -> Result<bool> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true).with_context(|| format!("cannot remove {}", file.display())),
    }
}
