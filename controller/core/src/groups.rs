//! A map from each key to a few values.

use std::collections::BTreeMap;

/// The values of a key are sorted and distinct. A key with none takes no room.
#[derive(Clone, Debug)]
pub(crate) struct Groups<K, V>(BTreeMap<K, Vec<V>>);

impl<K, V> Default for Groups<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> Groups<K, V> {
    pub(crate) fn get(&self, key: &K) -> &[V] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn as_map(&self) -> &BTreeMap<K, Vec<V>> {
        &self.0
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        // Most keys never get a second value.
        let values = self.0.entry(key).or_insert_with(|| Vec::with_capacity(1));
        if let Err(position) = values.binary_search(&value) {
            values.insert(position, value);
        }
    }

    pub(crate) fn remove(&mut self, key: &K, value: &V) {
        let Some(values) = self.0.get_mut(key) else { return };
        if let Ok(position) = values.binary_search(value) {
            values.remove(position);
        }
        if values.is_empty() {
            self.0.remove(key);
        }
    }
}
