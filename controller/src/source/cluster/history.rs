//! Tells whether the server still has the history that a watch was following.
//!
//! After etcd is restored from a backup, a server accepts a watch from a version that it has not reached, and
//! says nothing. Or it has counted up to that version again, with other changes.

use super::api::Api;
use super::failure::Failure;
use super::page::identify;
use crate::source::Key;

/// The newest change that a watch knows of. A restore that undoes any of its changes undoes this one.
#[derive(Clone)]
pub struct Witness {
    key: Key,
    version: u128,
    is_deleted: bool,
}

impl Witness {
    pub fn update(newest: &mut Option<Self>, key: &Key, version: &str, is_deleted: bool) {
        if let Ok(version) = version.parse()
            && newest.as_ref().is_none_or(|newest| newest.version <= version)
        {
            *newest = Some(Self { key: key.clone(), version, is_deleted });
        }
    }

    /// `found` is the object's version now, and `reached` is where the watch would resume.
    fn stands(&self, found: Option<u128>, reached: u128) -> bool {
        match found {
            Some(found) => found > reached || (found == self.version && !self.is_deleted),
            // It may also have been deleted since. That costs a list that was not needed.
            None => self.is_deleted,
        }
    }
}

/// Whether a watch can resume from `version`. It costs the server one object.
pub async fn is_intact(api: &mut Api, version: &str, witness: Option<&Witness>) -> Result<bool, Failure> {
    // Versions that are no numbers cannot be compared.
    let Ok(reached) = version.parse::<u128>() else { return Ok(true) };
    let (mut page, mut found) = (api.sample(witness.map(|witness| &witness.key)).await?, None);
    while let Some(text) = page.next().await? {
        found = identify(&text).and_then(|(_, metadata)| metadata.resource_version.parse().ok());
    }
    let is_behind = page.finish()?.resource_version.parse().is_ok_and(|current: u128| current < reached);
    Ok(!is_behind && witness.is_none_or(|witness| witness.stands(found, reached)))
}
