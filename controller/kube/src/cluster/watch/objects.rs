//! The objects that a watch has seen, and what stays in force when one cannot be read.

use std::collections::HashSet;

use tidegate_core::model::Event;

use super::keys::Keys;
use crate::cluster::item::Item;
use crate::object::{self, Fault, Key, Kind, Origin, Rejected, Scope};

#[derive(Default)]
pub(super) struct Objects {
    known: Keys,
    unread: HashSet<Key>,
}

impl Objects {
    /// A list does not say what was deleted, so it is compared with these.
    pub(super) fn known(&self) -> &Keys {
        &self.known
    }

    /// The known objects that have never been readable.
    pub(super) fn unread(&self) -> &HashSet<Key> {
        &self.unread
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.known.remove(key);
        self.unread.remove(key);
    }

    /// Without an event, the last good version stays in force. The readable part of a policy replaces that
    /// version, because the cluster has accepted the new one, which may allow less. In an unknown API version it
    /// does not: there the unreadable part may be the rules.
    pub(super) fn read(
        &mut self,
        key: &Key,
        item: &Item,
        origin: Origin,
        scope: Scope,
    ) -> (Option<Event>, Option<Fault>) {
        let has_last_version = !self.known.insert(key) && !self.unread.remove(key);
        let tree = item.tree().map_err(|error| Fault::new("the object", error).into());
        match tree.and_then(|tree| object::convert(key, tree, origin, scope)) {
            Ok(accepted) => (Some(accepted.event), accepted.warning),
            Err(Rejected { fault, salvage: Some(event) }) if origin == Origin::Server => {
                (Some(*event), Some(fault))
            }
            Err(Rejected { fault, .. }) if has_last_version => {
                (None, Some(fault.with_effect("its last version stays in force")))
            }
            Err(Rejected { fault, salvage }) => {
                self.unread.insert(key.clone());
                if key.kind == Kind::NetworkPolicy {
                    let fault = fault.with_effect("it isolates every pod of its namespace");
                    return (Some(object::isolate_all(key)), Some(fault));
                }
                (salvage.map(|event| *event), Some(fault))
            }
        }
    }
}
