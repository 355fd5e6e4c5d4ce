//! The version of the maps' layout, stored with the pins.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use tidegate_common::LAYOUT_VERSION;

use super::pins::{remove_if_present, replace_pin};

/// A bpffs holds no ordinary files, so the version is the target of a symbolic link.
const RECORD: &str = "layout";

/// Fails unless this binary can use the pins.
///
/// A folder without a version has layout 0, or no maps yet. Layout 0 lacks `flow_usage`, and its flows have no
/// quota owner: making the missing map turns it into layout 1. That differs from layout 2 in where its flows are.
pub fn check_layout(pin_dir: &Path) -> Result<()> {
    let record = pin_dir.join(RECORD);
    match fs::read_link(&record) {
        Ok(version) if (1..=LAYOUT_VERSION).any(|known| version == Path::new(&known.to_string())) => Ok(()),
        Ok(version) => bail!(
            "the maps in {} have layout {version:?}, and this Tidegate knows layouts up to {LAYOUT_VERSION}: run \
             the version that made them, or `tidegate cleanup`, which ends open connections",
            pin_dir.display()
        ),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", record.display())),
    }
}

pub(super) fn store(pin_dir: &Path, version: u32) -> Result<()> {
    replace_pin(pin_dir, RECORD, |draft| Ok(symlink(version.to_string(), draft)?))
}

pub(super) fn remove(pin_dir: &Path) -> io::Result<()> {
    remove_if_present(&pin_dir.join(RECORD))
}
