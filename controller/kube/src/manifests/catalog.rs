//! Decides which version of each object is in force, across files and saves.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use tidegate_core::model::{Event, Name};

use super::file::{Contents, Version};
use crate::Problem;
use crate::in_force::ByFile;
use crate::object::{Details, Key, Kind, Placement, Wiring};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loaded {
    pub events: Vec<Event>,
    pub problems: Vec<Problem>,
    /// Every readable pod, also those that give no event.
    pub placements: BTreeMap<Name, Placement>,
    /// Only where drafts are read.
    pub wirings: BTreeMap<Name, Wiring>,
    /// A removal for each good object that gives no event, such as a headless Service.
    pub skipped: Vec<Event>,
}

#[derive(Default)]
pub(super) struct Catalog {
    files: BTreeMap<Arc<Path>, File>,
    objects: HashMap<Key, Object>,
    touched: BTreeSet<Key>,
    duplicates: BTreeMap<Key, Problem>,
    /// Objects that the last agent had in force, and that are not yet known to be readable or deleted.
    awaited: BTreeSet<Key>,
}

#[derive(Default)]
struct File {
    keys: Vec<Key>,
    problems: Vec<Problem>,
}

#[derive(Default)]
struct Object {
    versions: Vec<(Arc<Path>, Version)>,
    in_force: Option<Arc<Event>>,
    /// What is in force came from a good version, not from the salvage of a bad one.
    was_good: bool,
}

impl Catalog {
    /// Records that the file held these objects when the last agent read it.
    pub(super) fn recall(&mut self, path: &Path, keys: Vec<Key>) {
        self.awaited.extend(keys.iter().cloned());
        let objects = keys.into_iter().map(|key| (key, Version::Unseen)).collect();
        self.replace(path, Contents { objects, ..Contents::default() });
    }

    /// Names an object that a sync would take out of force, though it is not deleted.
    pub(super) fn awaited(&self) -> Option<Problem> {
        let key = self.awaited.first()?;
        let message = format!(
            "{key} was in force and cannot be read now: nothing is written until it is fixed or removed"
        );
        Some(Problem::new("manifests in force", &message))
    }

    /// The good objects that policy enforcement depends on. `None` if there is no policy.
    pub(super) fn in_force(&self, root: &Path) -> Option<ByFile> {
        let is_good = |key: &&Key| self.objects.get(key).is_some_and(|object| object.was_good);
        self.files.values().flat_map(|file| &file.keys).filter(|key| key.kind.is_policy()).find(is_good)?;
        let bears_on_policy = |key: &&Key| {
            key.kind.is_policy() || matches!(key.kind, Kind::Pod | Kind::Namespace | Kind::PeerNode)
        };
        let mut files = ByFile::new();
        for (path, File { keys, .. }) in &self.files {
            let keys = Vec::from_iter(keys.iter().filter(bears_on_policy).filter(is_good).cloned());
            if !keys.is_empty() {
                files.insert(path.strip_prefix(root).unwrap_or(path).to_string_lossy().into(), keys);
            }
        }
        Some(files)
    }

    /// Takes effect at the next [`Self::commit`], so an object can move between files unnoticed.
    pub(super) fn replace(&mut self, path: &Path, contents: Contents) {
        let Contents { mut objects, problems, incomplete } = contents;
        for key in self.files.remove(path).unwrap_or_default().keys {
            if let Some(object) = self.objects.get_mut(&key) {
                object.versions.retain(|(file, _)| **file != *path);
            }
            if incomplete {
                objects.entry(key.clone()).or_insert(Version::Unseen);
            }
            self.touched.insert(key);
        }
        if objects.is_empty() && problems.is_empty() {
            return;
        }
        let path = Arc::<Path>::from(path);
        self.files.insert(path.clone(), File { keys: objects.keys().cloned().collect(), problems });
        for (key, version) in objects {
            let versions = &mut self.objects.entry(key.clone()).or_default().versions;
            versions.reserve_exact(1);
            versions.push((path.clone(), version));
            self.touched.insert(key);
        }
    }

    /// The events for the objects whose version in force has changed.
    pub(super) fn commit(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for key in std::mem::take(&mut self.touched) {
            let Some(object) = self.objects.get_mut(&key) else { continue };
            let before = object.in_force.clone();
            object.choose();
            let removal = key.removal();
            let after = object.in_force.as_deref().unwrap_or(&removal);
            if after != before.as_deref().unwrap_or(&removal) {
                events.push(after.clone());
            }
            match object.duplicate(&key) {
                Some(problem) => self.duplicates.insert(key.clone(), problem),
                None => self.duplicates.remove(&key),
            };
            if object.was_good || object.versions.is_empty() {
                self.awaited.remove(&key);
            }
            if object.versions.is_empty() {
                self.objects.remove(&key);
            }
        }
        events
    }

    pub(super) fn problems(&self) -> Vec<Problem> {
        let found = self.files.values().flat_map(|file| &file.problems).chain(self.duplicates.values());
        found.cloned().chain(self.awaited()).collect()
    }

    pub(super) fn into_loaded(mut self) -> Loaded {
        let (events, problems) = (self.commit(), self.problems());
        let mut loaded = Loaded { events, problems, ..Loaded::default() };
        for (key, mut object) in self.objects.into_iter().collect::<BTreeMap<_, _>>() {
            let Some((_, Version::Good(event, details))) = object.versions.pop() else { continue };
            match details.map(|details| *details) {
                Some(Details::Pod(placement)) => {
                    drop(loaded.placements.insert(key.name_in_model(), placement))
                }
                Some(Details::Service(wiring)) => drop(loaded.wirings.insert(key.name.clone(), wiring)),
                None => {}
            }
            if *event == key.removal() {
                loaded.skipped.push(key.removal());
            }
        }
        loaded
    }
}

impl Object {
    /// Sorts the winner last: of the good versions, the one that `kubectl apply` would apply last.
    fn choose(&mut self) {
        self.versions.sort_by_key(|(path, version)| {
            let rank = match version {
                Version::Unseen => 0,
                Version::Bad(None) => 1,
                Version::Bad(Some(_)) => 2,
                Version::Good(..) => 3,
            };
            (rank, path.clone())
        });
        match self.versions.last() {
            None => self.in_force = None,
            Some((_, Version::Good(event, _))) => {
                (self.in_force, self.was_good) = (Some(event.clone()), true)
            }
            Some((_, Version::Bad(Some(salvage)))) if !self.was_good => self.in_force = Some(salvage.clone()),
            Some(_) => {}
        }
    }

    fn duplicate(&self, key: &Key) -> Option<Problem> {
        let [.., (loser, version), (winner, _)] = &self.versions[..] else { return None };
        let (loser, winner) = (loser.display(), winner.display());
        let message =
            format!("{loser}: {key}: is also defined in {winner}, which counts; remove one of them");
        // Every Node is also a `PeerNode`, and is reported as that.
        (key.kind != Kind::Node && !matches!(version, Version::Unseen))
            .then(|| Problem::new(&key.to_string(), &message))
    }
}
