//! The files in the pin folder: their names, and how one is opened, replaced and removed.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use tidegate_common::maps::{self, Map};

use crate::sys::RawMap;

/// A pin that is being made. Nothing uses it.
pub(super) const DRAFT: &str = "draft";

pub(super) fn pinned_maps() -> impl Iterator<Item = &'static Map> {
    maps::ALL.iter().filter(|map| map.is_pinned())
}

/// The pin names of all maps.
pub fn map_names() -> impl Iterator<Item = &'static str> {
    pinned_maps().map(|map| map.name)
}

pub(super) fn open(pin_dir: &Path, map: &Map) -> Result<RawMap> {
    RawMap::open(&pin_dir.join(map.name))
}

/// `None` if there is no such pin, also if it has only just gone.
pub(super) fn open_if_pinned(pin: &Path) -> Result<Option<RawMap>> {
    RawMap::open(pin).map(Some).or_else(|error| if pin.exists() { Err(error) } else { Ok(None) })
}

pub(super) fn outgoing_name(name: &str) -> String {
    format!("outgoing_{name}")
}

/// The pin of the map that old programs use. After several interrupted handovers it is the first: the programs of
/// each have written to it.
pub(super) fn shared_with_old_programs(pin_dir: &Path, name: &str) -> PathBuf {
    Some(pin_dir.join(outgoing_name(name))).filter(|pin| pin.exists()).unwrap_or_else(|| pin_dir.join(name))
}

/// Has `make` create a pin under another name, and then moves it into place in one step.
pub(super) fn replace_pin(pin_dir: &Path, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let (draft, pin) = (pin_dir.join(DRAFT), pin_dir.join(name));
    let replace = || {
        remove_if_present(&draft)?;
        make(&draft)?;
        anyhow::Ok(fs::rename(&draft, &pin)?)
    };
    replace().with_context(|| format!("cannot pin {}", pin.display()))
}

pub fn remove_if_present(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
