//! What is wrong right now. `status` lists it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Default)]
pub struct Problems(Arc<Mutex<BTreeMap<String, Vec<String>>>>);

impl Problems {
    fn by_key(&self) -> MutexGuard<'_, BTreeMap<String, Vec<String>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces what stands under `key`, and logs what is new.
    pub fn set(&self, key: &str, messages: impl IntoIterator<Item = String>) {
        let mut messages: Vec<String> = messages.into_iter().collect();
        messages.sort();
        messages.dedup();
        let old = self.replace(key, messages.clone());
        for message in messages.iter().filter(|message| old.binary_search(message).is_err()) {
            tracing::warn!("{message}");
        }
    }

    /// Makes `message` the one problem under `key`. If it is new, logs it and returns true.
    pub fn raise(&self, key: &str, message: &str) -> bool {
        let is_new = self.replace(key, vec![message.into()]) != [message];
        if is_new {
            tracing::warn!("{message}");
        }
        is_new
    }

    /// If there is a problem under `key`, removes it, logs that and returns true.
    pub fn clear(&self, key: &str) -> bool {
        let was_set = !self.replace(key, Vec::new()).is_empty();
        if was_set {
            tracing::info!("{key}: the problem is gone");
        }
        was_set
    }

    /// Returns the previous messages.
    fn replace(&self, key: &str, messages: Vec<String>) -> Vec<String> {
        let mut by_key = self.by_key();
        if messages.is_empty() { by_key.remove(key) } else { by_key.insert(key.into(), messages) }
            .unwrap_or_default()
    }

    pub fn count(&self) -> usize {
        self.by_key().values().map(Vec::len).sum()
    }

    pub fn list(&self) -> Vec<String> {
        self.by_key().values().flatten().cloned().collect()
    }
}
