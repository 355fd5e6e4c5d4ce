//! A BPF file system that the machine's mount table never shows.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::process::{on_own_thread, shared_path};

/// An empty bpffs. Only a file descriptor holds it, so its pins cannot outlive the process.
#[derive(Debug)]
pub struct Bpffs(File);

impl Bpffs {
    pub fn new() -> Result<Self> {
        const NONE: Option<&str> = None;
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNS)
                .context("cannot make a mount namespace: the lab needs root, so run this with sudo")?;
            mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
            // Any folder will do: only this thread sees the mount.
            let folder = std::env::temp_dir();
            mount(Some("bpf"), &folder, Some("bpf"), MsFlags::empty(), NONE).context("cannot mount bpffs")?;
            Ok(Self(File::open(folder)?))
        })
    }

    /// The root of the file system, for this process and others. It must not be canonicalized.
    pub fn path(&self) -> PathBuf {
        shared_path(self.0.as_fd())
    }
}
