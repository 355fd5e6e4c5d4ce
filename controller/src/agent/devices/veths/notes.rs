//! A note about each veth, among the pins. So it outlives the agent, and goes with a reboot, as its veth does.
//!
//! bpffs holds text only as the target of a symbolic link, and a pod's labels may not fit one. A note is therefore a
//! folder of numbered links. It is named `INDEX-VERSION`, and comes and goes by a rename.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tidegate_common::InterfaceIndex;

const FOLDER: &str = "veths";
/// A note that is being made or removed.
const DRAFT: &str = "draft";
const PART_BYTES: usize = 4000;

pub(super) struct Notes {
    folder: PathBuf,
    /// In order. There are several if an agent was killed while it replaced the note.
    versions: BTreeMap<InterfaceIndex, Vec<u64>>,
}

impl Notes {
    pub fn open(pin_dir: &Path) -> io::Result<Self> {
        let mut notes = Self { folder: pin_dir.join(FOLDER), versions: BTreeMap::new() };
        let parse = |name: &OsStr| {
            let (id, version) = name.to_str()?.split_once('-')?;
            Some((InterfaceIndex { id: id.parse().ok()? }, version.parse().ok()?))
        };
        for entry in if_present(fs::read_dir(&notes.folder))?.into_iter().flatten() {
            if let Some((veth, version)) = parse(&entry?.file_name()) {
                notes.versions.entry(veth).or_default().push(version);
            }
        }
        notes.versions.values_mut().for_each(|versions| versions.sort_unstable());
        Ok(notes)
    }

    pub fn read_all(&self) -> impl Iterator<Item = (InterfaceIndex, io::Result<Vec<u8>>)> {
        let read = |note: PathBuf| {
            let parts = (0..)
                .map_while(|part: u32| if_present(fs::read_link(note.join(part.to_string()))).transpose());
            Ok(parts
                .map(|part| Ok(part?.into_os_string().into_vec()))
                .collect::<io::Result<Vec<_>>>()?
                .concat())
        };
        (self.versions.iter())
            .filter_map(move |(&veth, all)| Some((veth, read(self.path(veth, *all.last()?)))))
    }

    pub fn write(&mut self, veth: InterfaceIndex, text: &[u8]) -> io::Result<()> {
        let draft = self.clear_draft()?;
        fs::create_dir_all(&draft)?;
        for (number, part) in text.chunks(PART_BYTES).enumerate() {
            symlink(OsStr::from_bytes(part), draft.join(number.to_string()))?;
        }
        let version = self.versions.get(&veth).and_then(|all| all.last()).map_or(0, |last| last + 1);
        fs::rename(draft, self.path(veth, version))?;
        self.versions.entry(veth).or_default().push(version);
        self.trim(veth, 1)
    }

    pub fn remove(&mut self, veth: InterfaceIndex) -> io::Result<()> {
        self.trim(veth, 0)?;
        self.versions.remove(&veth);
        Ok(())
    }

    pub fn remove_all(mut self) -> io::Result<()> {
        while let Some((&veth, _)) = self.versions.first_key_value() {
            self.remove(veth)?;
        }
        self.clear_draft()?;
        // It may never have been made, or hold somebody else's files.
        let _ = fs::remove_dir(&self.folder);
        Ok(())
    }

    /// Leaves the newest versions.
    fn trim(&mut self, veth: InterfaceIndex, kept: usize) -> io::Result<()> {
        while let Some(&oldest) =
            self.versions.get(&veth).filter(|all| all.len() > kept).and_then(|all| all.first())
        {
            if_present(fs::rename(self.path(veth, oldest), self.clear_draft()?))?;
            self.versions.entry(veth).or_default().remove(0);
            self.clear_draft()?;
        }
        Ok(())
    }

    fn clear_draft(&self) -> io::Result<PathBuf> {
        let draft = self.folder.join(DRAFT);
        if_present(fs::remove_dir_all(&draft))?;
        Ok(draft)
    }

    fn path(&self, veth: InterfaceIndex, version: u64) -> PathBuf {
        self.folder.join(format!("{}-{version}", veth.id))
    }
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
