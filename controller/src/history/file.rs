//! The history's file in the state folder: a line of JSON for the [`Header`], and one for each path.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidegate_api::history::{Entry, Gap};

use super::store::{LIMIT_BYTES, Store};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    version: u32,
    began: Timestamp,
    gaps: Vec<Gap>,
    /// How many lines follow.
    paths: usize,
    #[serde(flatten)]
    checkpoint: Checkpoint,
}

/// How the agent stood when it saved.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    pub saved: Timestamp,
    /// It was stopping, and took nothing from the kernel afterwards.
    pub is_last: bool,
    /// The programs' count of the connections that found no room.
    pub lost: u64,
}

/// The file, its draft, and where one that cannot be read is put.
pub fn files(state_dir: &Path) -> [PathBuf; 3] {
    ["history", "history.new", "history.rejected"].map(|name| state_dir.join(name))
}

/// `None` if there is no file. One that cannot be read is set aside.
pub fn read(state_dir: &Path, node: &str) -> Result<Option<(Store, Checkpoint)>> {
    let [path, _, aside] = files(state_dir);
    if !path.exists() {
        return Ok(None);
    }
    let read = parse(&path, node).inspect_err(|_| drop(fs::rename(&path, &aside)));
    read.map(Some)
        .with_context(|| format!("cannot read {}, which is set aside as {}", path.display(), aside.display()))
}

fn parse(path: &Path, node: &str) -> Result<(Store, Checkpoint)> {
    // Opening a pipe might never end.
    ensure!(path.is_file(), "it is no file");
    let mut lines = BufReader::new(File::open(path)?.take(2 * LIMIT_BYTES as u64)).lines();
    let header: serde_json::Value = serde_json::from_str(&lines.next().context("it is empty")??)?;
    ensure!(
        header["version"] == VERSION,
        "it has version {}, and this release reads {VERSION}",
        header["version"]
    );
    let Header { began, gaps, paths, checkpoint, .. } = serde_json::from_value(header)?;
    let (mut store, mut count) = (Store::new(node, began), 0);
    store.gaps = gaps;
    for line in lines {
        count += 1;
        store.add_as_it_is(serde_json::from_str(&line?).with_context(|| format!("line {}", count + 1))?);
    }
    ensure!(count == paths, "it has {count} of its {paths} paths");
    Ok((store, checkpoint))
}

/// After a crash or a power cut, the file is the old one or the new one.
pub fn write(state_dir: &Path, store: &Store, checkpoint: Checkpoint) -> Result<()> {
    let [path, draft, _] = files(state_dir);
    let write = || {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let mut output = BufWriter::new(&file);
        let (began, gaps, paths) = (store.began, store.gaps.clone(), store.entries().count());
        write_line(&mut output, &Header { version: VERSION, began, gaps, paths, checkpoint })?;
        store.entries().try_for_each(|entry: Entry| write_line(&mut output, &entry))?;
        output.flush()?;
        file.sync_all()?;
        fs::rename(&draft, &path)
    };
    // On a full disk, a partial draft would use up the remaining space.
    let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
    written.with_context(|| {
        format!("cannot write {}, which keeps the history over a restart; retrying", path.display())
    })
}

fn write_line(output: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *output, value)?;
    writeln!(output)
}
