//! One writer for each folder of pins.

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::{Context, Result};

/// The kernel releases it however the process ends.
pub struct WriterLock {
    _folder: File,
}

impl WriterLock {
    /// `None` if another process holds it.
    pub fn try_take(pin_dir: &Path) -> Result<Option<Self>> {
        let context = || format!("cannot lock {}", pin_dir.display());
        let folder = File::open(pin_dir).with_context(context)?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Self { _folder: folder })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(context),
        }
    }
}
