//! Carries the names of the objects in force from one agent to the next. Last good versions do not outlive an
//! agent, so without this a restart on a broken file would lift its policies.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use super::catalog::Catalog;
use crate::Problem;
use crate::in_force::{ByFile, Note};

pub(super) struct Memory {
    root: PathBuf,
    note: Option<Note>,
    /// A hash of what the note holds, if that is known.
    noted: Option<u64>,
    /// The last agent's note could not be read, and no new one has been tried.
    is_lost: bool,
    problem: Option<Problem>,
}

impl Memory {
    pub(super) fn new(root: &Path, state_dir: Option<&Path>) -> Self {
        let note = state_dir.map(Note::of_manifests);
        Self { root: root.into(), note, noted: None, is_lost: false, problem: None }
    }

    /// Tells the catalog what the last agent had in force. Returns the files that held it.
    pub(super) fn recall(&mut self, catalog: &mut Catalog) -> Vec<PathBuf> {
        let Some(note) = &self.note else { return Vec::new() };
        let files = note.read().unwrap_or_else(|error| {
            (self.is_lost, self.problem) = (true, Some(note.problem("read", &error)));
            ByFile::new()
        });
        let recall = |(file, keys): (String, _)| {
            let path = if file.is_empty() { self.root.clone() } else { self.root.join(file) };
            catalog.recall(&path, keys);
            path
        };
        files.into_iter().map(recall).collect()
    }

    /// Whether all that the last agent had in force is readable or deleted. If its note cannot be read, any
    /// problem may hide a policy.
    pub(super) fn is_accounted_for(&self, catalog: &Catalog) -> bool {
        catalog.awaited().is_none() && (!self.is_lost || catalog.problems().is_empty())
    }

    pub(super) fn keep(&mut self, catalog: &Catalog) {
        let Some(note) = &self.note else { return };
        let files = catalog.in_force(&self.root);
        let hash = Some(BuildHasherDefault::<DefaultHasher>::new().hash_one(&files));
        if hash != self.noted {
            (self.is_lost, self.problem) = (false, note.write(files.as_ref()).err());
            self.noted = hash.filter(|_| self.problem.is_none());
        }
    }

    pub(super) fn problem(&self) -> Option<Problem> {
        self.problem.clone()
    }
}
