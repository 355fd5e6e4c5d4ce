//! The snapshot: what a node needs to serve Services after a reboot, before it can reach the API server.
//!
//! The file is text: a line with the version, a [`Header`], a [`Record`] on each further line, and a checksum.

mod convert;
mod format;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub use format::{Header, LocalPod, PodDetection, Record, Settings, Xdp};
use tidegate_core::model::Event;

const FILE: &str = "snapshot";
const DRAFT: &str = "snapshot.new";
const SET_ASIDE: &str = "snapshot.rejected";

const MAGIC: &str = "tidegate-snapshot ";
const VERSION: u32 = 1;
/// A larger file is refused unread.
const LARGEST_FILE: u64 = 256 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub header: Header,
    /// The Node, Services and EndpointSlices. Never a Pod or a policy: their addresses would be out of date.
    pub events: Vec<Event>,
}

/// Why a snapshot cannot be used. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("is no snapshot of Tidegate's")]
    NoSnapshot,
    #[error("has version {0}, and this release reads only version {VERSION}")]
    UnknownVersion(u32),
    #[error("is torn: its checksum is missing or wrong")]
    Torn,
    #[error("is malformed in line {line}: {cause}")]
    Malformed { line: usize, cause: serde_json::Error },
    #[error("is that of the node {theirs:?}, and this is {ours:?}")]
    Foreign { theirs: String, ours: String },
    #[error("is stale: it is {age} s old, and --snapshot-max-age is {limit} s")]
    Stale { age: u64, limit: u64 },
}

impl Snapshot {
    /// `None` if there is none.
    pub fn read(state_dir: &Path) -> Result<Option<Self>, Flaw> {
        match fs::metadata(path(state_dir)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
            // Reading a pipe might never end.
            Ok(found) if !found.is_file() || found.len() > LARGEST_FILE => Err(Flaw::NoSnapshot),
            Ok(_) => Self::parse(&fs::read(path(state_dir))?).map(Some),
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self, Flaw> {
        let is_end = |byte: &u8| *byte == b'\n';
        let Some(first) = bytes.iter().position(is_end).map(|end| &bytes[..end]) else {
            return Err(Flaw::Torn);
        };
        let version = str::from_utf8(first).ok().and_then(|line| line.strip_prefix(MAGIC)?.parse().ok());
        match version.ok_or(Flaw::NoSnapshot)? {
            VERSION => {}
            other => return Err(Flaw::UnknownVersion(other)),
        }
        let (body, last) = bytes.split_at(bytes.len().saturating_sub(checksum_line(0).len()));
        if last != checksum_line(crc32fast::hash(body)).as_bytes() {
            return Err(Flaw::Torn);
        }

        let mut lines = (1..).zip(body.split_inclusive(is_end)).skip(1);
        let header: Header = decode(lines.next().unwrap_or((2, b"")))?;
        let events = lines.map(|line| Ok(decode::<Record>(line)?.into_event(&header.node)));
        Ok(Self { events: events.collect::<Result<_, Flaw>>()?, header })
    }

    /// Whether it may be used on the node `name` at `now`. Times are in seconds.
    pub fn check(&self, name: &str, now: u64, limit: u64) -> Result<(), Flaw> {
        let Header { node, host_name, written_at, .. } = &self.header;
        // At boot the Node's name may be unknown, and the host name is used instead.
        if name != node && name != host_name {
            return Err(Flaw::Foreign { theirs: node.clone(), ours: name.into() });
        }
        // A clock that has not been set yet is behind, and must not make the snapshot stale.
        let age = now.saturating_sub(*written_at);
        if age > limit { Err(Flaw::Stale { age, limit }) } else { Ok(()) }
    }
}

fn decode<T: serde::de::DeserializeOwned>((line, bytes): (usize, &[u8])) -> Result<T, Flaw> {
    serde_json::from_slice(bytes).map_err(|cause| Flaw::Malformed { line, cause })
}

fn checksum_line(checksum: u32) -> String {
    format!("crc32 {checksum:08x}\n")
}

pub fn path(state_dir: &Path) -> PathBuf {
    state_dir.join(FILE)
}

/// Every file that may be left in the state folder.
pub fn files(state_dir: &Path) -> [PathBuf; 3] {
    [FILE, DRAFT, SET_ASIDE].map(|name| state_dir.join(name))
}

/// Renames a rejected snapshot, and returns its new path.
pub fn set_aside(state_dir: &Path) -> io::Result<PathBuf> {
    let aside = state_dir.join(SET_ASIDE);
    fs::rename(path(state_dir), &aside).map(|()| aside)
}

/// After a crash or a power cut, the file is the old one or the new one. `records` are [`Record::line`]s.
/// Returns the file's size.
pub fn write<'a>(
    state_dir: &Path,
    header: &Header,
    records: impl IntoIterator<Item = &'a str>,
) -> io::Result<u64> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
    let draft = state_dir.join(DRAFT);
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let fill = || {
        let (mut output, mut checksum) = (BufWriter::with_capacity(1 << 16, &file), crc32fast::Hasher::new());
        let mut put = |line: &str| {
            checksum.update(line.as_bytes());
            checksum.update(b"\n");
            writeln!(output, "{line}")
        };
        put(&format!("{MAGIC}{VERSION}"))?;
        put(&serde_json::to_string(header)?)?;
        records.into_iter().try_for_each(put)?;
        output.write_all(checksum_line(checksum.finalize()).as_bytes())?;
        output.flush()?;
        file.sync_all()?;
        fs::rename(&draft, path(state_dir))
    };
    // On a full disk, a partial draft would use up the remaining space.
    fill().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    File::open(state_dir)?.sync_all()?;
    Ok(file.metadata()?.len())
}
