//! Files in the state folder that list the objects behind the policy in force. If a starting agent cannot read such
//! an object, it knows that the object was not deleted, and keeps the old enforcement.

use std::collections::BTreeMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Key, Kind, Problem};

const MANIFESTS: &str = "manifests";

/// The objects of each file, by its path within the manifests.
pub(crate) type ByFile = BTreeMap<String, Vec<Key>>;

pub(crate) struct Note(PathBuf);

impl Note {
    pub(crate) fn of_manifests(state_dir: &Path) -> Self {
        Self::named(state_dir, MANIFESTS)
    }

    /// It exists while the kind has objects, and lists those in force as if they were one file.
    pub(crate) fn of_kind(state_dir: &Path, kind: Kind) -> Self {
        Self::named(state_dir, kind.resource())
    }

    fn named(state_dir: &Path, name: &str) -> Self {
        Self(state_dir.join(format!("in-force-{name}")))
    }

    pub(crate) fn may_exist(&self) -> bool {
        self.0.try_exists().unwrap_or(true)
    }

    pub(crate) fn read(&self) -> io::Result<ByFile> {
        let bytes = match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(ByFile::new()),
            bytes => bytes?,
        };
        let files: BTreeMap<String, Vec<String>> = serde_json::from_slice(&bytes)?;
        // Only as a peer does a Node bear on policy.
        let as_peer =
            |key: Key| if key.kind == Kind::Node { Key { kind: Kind::PeerNode, ..key } } else { key };
        let parse = |keys: Vec<String>| keys.iter().filter_map(|key| Key::parse(key)).map(as_peer).collect();
        Ok(files.into_iter().map(|(file, keys)| (file, parse(keys))).collect())
    }

    /// `None` removes the note.
    pub(crate) fn write(&self, files: Option<&ByFile>) -> Result<(), Problem> {
        let outcome = match files {
            Some(files) => self.replace(files),
            None if self.0.exists() => fs::remove_file(&self.0),
            None => Ok(()),
        };
        outcome.map_err(|error| self.problem("write", &error))
    }

    fn replace(&self, files: &ByFile) -> io::Result<()> {
        let spell = |Key { kind, name }: &Key| match kind.is_namespaced() {
            true => format!("{}/{}/{}", name.namespace, kind.name(), name.name),
            false => format!("{}/{}", kind.name(), name.name),
        };
        let files = files.iter().map(|(file, keys)| (file, Vec::from_iter(keys.iter().map(spell))));
        if let Some(folder) = self.0.parent() {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        fs::write(self.draft(), serde_json::to_vec(&BTreeMap::from_iter(files))?)?;
        fs::rename(self.draft(), &self.0)
    }

    fn draft(&self) -> PathBuf {
        self.0.with_extension("new")
    }

    pub(crate) fn problem(&self, verb: &str, error: &io::Error) -> Problem {
        let file = self.0.to_string_lossy();
        let purpose = "which tells a starting agent an unreadable policy from a deleted one";
        Problem::new(&file, &format!("cannot {verb} {file}, {purpose}: {error}"))
    }

    pub(crate) fn problem_key(&self) -> String {
        self.0.to_string_lossy().into()
    }
}

/// Every file that may be left in the state folder.
pub fn files(state_dir: &Path) -> impl Iterator<Item = PathBuf> {
    let kinds = Kind::FOLLOWED.into_iter().filter(|kind| kind.cluster_policy().is_some());
    let notes = kinds.map(|kind| Note::of_kind(state_dir, kind)).chain([Note::of_manifests(state_dir)]);
    notes.flat_map(|note| [note.draft(), note.0])
}
