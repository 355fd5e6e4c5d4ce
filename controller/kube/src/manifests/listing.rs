//! Finds the manifest files under a path, and what state each is in.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A larger file is refused unread.
pub const LARGEST_FILE: u64 = 128 << 20;

pub(super) type Listing = BTreeMap<PathBuf, State>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum State {
    Ready(Stamp),
    BeingWritten,
    /// A folder can be in this state too.
    Unreadable(String),
}

/// Differs after any save or touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    inode: (u64, u64),
    pub size: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self { inode: (file.dev(), file.ino()), size: file.len(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

/// Called for each path before it is read, so that a watch can start first and miss no change.
pub(super) trait Observer {
    fn folder(&mut self, _: &Path) {}
    /// A file or link that may lie, or lead, outside the folders.
    fn link(&mut self, _: &Path) {}
}

pub(super) struct Unwatched;

impl Observer for Unwatched {}

pub(super) fn list(root: &Path, observer: &mut impl Observer) -> Listing {
    let mut listing = Listing::new();
    let mut visited = HashSet::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let is_link = path.is_symlink();
        if is_link || (path == root && !path.is_dir()) {
            observer.link(&path);
        }
        let wanted = path == root || has_manifest_extension(&path);
        let state = match fs::metadata(&path) {
            // Links can lead in a circle.
            Ok(folder) if folder.is_dir() && !visited.insert((folder.dev(), folder.ino())) => continue,
            Ok(folder) if folder.is_dir() => {
                observer.folder(&path);
                match children(&path) {
                    Ok(children) => {
                        pending.extend(children);
                        continue;
                    }
                    Err(error) => State::Unreadable(error.to_string()),
                }
            }
            Ok(file) if wanted && (file.is_file() || path == root) => State::Ready(Stamp::of(&file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !is_link && path != root => continue,
            Err(error) if wanted || !is_link => State::Unreadable(error.to_string()),
            _ => continue,
        };
        listing.insert(path, state);
    }
    listing
}

/// Whether a file that is not listed is gone. It is not if a folder above it cannot be read, or is a link that
/// leads nowhere. Such a folder is added to the listing.
pub(super) fn is_gone(listing: &mut Listing, root: &Path, file: &Path) -> bool {
    if listing.contains_key(file) {
        return false;
    }
    for folder in file.ancestors().skip(1).take_while(|folder| folder.starts_with(root)) {
        if let Err(error) = fs::metadata(folder)
            && folder.symlink_metadata().is_ok()
        {
            listing.insert(folder.into(), State::Unreadable(error.to_string()));
        }
        if matches!(listing.get(folder), Some(State::Unreadable(_))) {
            return false;
        }
    }
    true
}

/// Hidden names cover a ConfigMap's `..data`, `.git`, and most editors' lock and swap files.
fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut children = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if !matches!(name.as_encoded_bytes(), [b'.' | b'#' | b'~', ..] | [.., b'~']) && name != "lost+found" {
            children.push(entry.path());
        }
    }
    children.sort();
    Ok(children)
}

fn has_manifest_extension(path: &Path) -> bool {
    path.extension()
        .is_some_and(|found| ["yaml", "yml", "json"].iter().any(|known| found.eq_ignore_ascii_case(known)))
}

/// A pipe has no size to check, so one byte past the limit is read for the parser to refuse.
pub(super) fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    if size > LARGEST_FILE {
        return Err(io::Error::other(too_large()));
    }
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn too_large() -> String {
    format!("is larger than {} MiB; split it into several files in a folder", LARGEST_FILE >> 20)
}
