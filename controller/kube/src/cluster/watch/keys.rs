//! The names of one kind's objects. Each namespace is stored once, since there may be 150,000 Pods.

use std::collections::{HashMap, HashSet};

use tidegate_core::model::{Name, Text};

use crate::{Key, Kind};

#[derive(Clone, Default)]
pub(super) struct Keys(HashMap<(Kind, Text), HashSet<Text>>);

impl Keys {
    /// Returns whether it is new.
    pub(super) fn insert(&mut self, key: &Key) -> bool {
        self.0.entry(place(key)).or_default().insert(key.name.name.clone())
    }

    pub(super) fn remove(&mut self, key: &Key) {
        let Some(names) = self.0.get_mut(&place(key)) else { return };
        if names.remove(&key.name.name) && names.is_empty() {
            self.0.remove(&place(key));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.values().map(HashSet::len).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Key> {
        self.0.iter().flat_map(|((kind, namespace), names)| {
            names.iter().map(|name| Key {
                kind: *kind,
                name: Name { namespace: namespace.clone(), name: name.clone() },
            })
        })
    }
}

fn place(key: &Key) -> (Kind, Text) {
    (key.kind, key.name.namespace.clone())
}
