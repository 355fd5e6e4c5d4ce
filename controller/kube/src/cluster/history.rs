//! Checks whether the server still has the history that a watch was following.
//!
//! After etcd is restored from a backup, a server silently accepts a watch from a version that it has not
//! reached. It may also have reached that version again, with other changes.

use super::api::Api;
use super::failure::Failure;
use super::item::Item;
use crate::Key;

/// The newest change that a watch knows of. A restore that undoes any of its changes undoes this one.
#[derive(Clone)]
pub(super) struct LastChange {
    key: Key,
    version: u128,
    is_deleted: bool,
}

impl LastChange {
    pub(super) fn update(newest: &mut Option<Self>, key: &Key, version: &str, is_deleted: bool) {
        if let Ok(version) = version.parse()
            && newest.as_ref().is_none_or(|newest| newest.version <= version)
        {
            *newest = Some(Self { key: key.clone(), version, is_deleted });
        }
    }

    /// `found` is the object's version at `current`, and `reached` is where the watch would resume.
    fn compare(&self, found: Option<u128>, reached: u128, current: u128) -> History {
        match found {
            Some(found) if found > reached || (found == self.version && !self.is_deleted) => History::Intact,
            Some(_) => History::Lost,
            None if self.is_deleted => History::Intact,
            None => History::IntactIf(Deletion { key: self.key.clone(), latest: current }),
        }
    }
}

pub(super) enum History {
    Intact,
    Lost,
    /// The last changed object is gone, which is common. Only the watch can tell whether it was deleted.
    IntactIf(Deletion),
}

/// A deletion that a resumed watch must report before it reaches the version `latest`.
pub(super) struct Deletion {
    pub key: Key,
    latest: u128,
}

impl Deletion {
    pub(super) fn is_overdue_at(&self, version: &str) -> bool {
        version.parse().is_ok_and(|version: u128| version >= self.latest)
    }
}

/// Whether a watch can resume from `version`. It costs the server one object.
pub(super) async fn check(
    api: &mut Api,
    version: &str,
    last_change: Option<&LastChange>,
) -> Result<History, Failure> {
    // Versions that are not numbers cannot be compared.
    let Ok(reached) = version.parse::<u128>() else { return Ok(History::Intact) };
    let (mut page, mut found) = (api.sample(last_change.map(|last_change| &last_change.key)).await?, None);
    while let Some(object) = page.next().await? {
        found = Item::new(&object, api.kind).and_then(|item| item.metadata.resource_version.parse().ok());
    }
    let current = page.finish()?.resource_version.parse().unwrap_or(reached);
    if current < reached {
        return Ok(History::Lost);
    }
    Ok(last_change.map_or(History::Intact, |last_change| last_change.compare(found, reached, current)))
}
