//! Archives whose bytes depend on the files' names and contents, and not on who packs them or when.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::shell::{self, Run};

/// Whatever the umask was.
pub const MODE: &str = "u=rwX,go=rX,a-s";
/// 1 January 2000, for sources with no history.
const FALLBACK_TIME: u64 = 946_684_800;

/// gzip's levels.
#[derive(Clone, Copy)]
pub enum Effort {
    Quick = 1,
    Best = 9,
}

pub struct Archiver {
    /// Of every file, in seconds since 1970.
    pub time: u64,
    pub level: u8,
}

impl Archiver {
    /// The time is `SOURCE_DATE_EPOCH`, or else the last commit's.
    pub fn new(effort: Effort) -> Result<Self> {
        let of_commit = || {
            let mut git = shell::command("git");
            git.current_dir(shell::checkout())
                .args(["log", "-1", "--format=%ct"])
                .probe()?
                .trim()
                .parse()
                .ok()
        };
        let time = match env::var("SOURCE_DATE_EPOCH") {
            Ok(text) => text.parse().with_context(|| format!("SOURCE_DATE_EPOCH is no number: {text:?}"))?,
            Err(_) => of_commit().unwrap_or(FALLBACK_TIME),
        };
        Ok(Self { time, level: effort as u8 })
    }

    /// Packs what is in `folder`.
    pub fn tar(&self, folder: &Path, file: &Path) -> Result<()> {
        let mut names =
            fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        names.sort();
        shell::command("tar")
            .args(["--create", "--format=gnu", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"])
            .args([format!("--mode={MODE}"), format!("--mtime=@{}", self.time)])
            .args(["--force-local".as_ref(), "--file".as_ref(), file, "--directory".as_ref(), folder])
            .args(names)
            .run()
    }

    /// Replaces `file` by `file.gz`.
    pub fn gzip(&self, file: &Path) -> Result<()> {
        shell::command("gzip").args(["--no-name", "--force", &format!("-{}", self.level)]).arg(file).run()
    }

    /// `file` ends in `.gz`.
    pub fn tar_gz(&self, folder: &Path, file: &Path) -> Result<()> {
        let plain = file.with_extension("");
        self.tar(folder, &plain)?;
        self.gzip(&plain)
    }
}

/// Creates the folders that lead to `file`, and returns it.
pub fn place(file: &Path) -> Result<&Path> {
    fs::create_dir_all(file.parent().expect("it is in a folder"))?;
    Ok(file)
}
