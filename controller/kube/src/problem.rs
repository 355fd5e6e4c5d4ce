//! Standing complaints.

use std::collections::BTreeMap;

use super::Update;
use tidegate_core::text::printable;

const LONGEST_MESSAGE: usize = 1_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub key: String,
    /// Complete without the key.
    pub message: String,
}

impl Problem {
    pub(super) fn new(key: &str, message: &str) -> Self {
        let message = match message.char_indices().nth(LONGEST_MESSAGE) {
            Some((end, _)) => printable(&message[..end]) + "...",
            None => printable(message),
        };
        Self { key: printable(key), message }
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// The problems already reported, so that each is sent and logged once.
#[derive(Default)]
pub(super) struct Standing(BTreeMap<String, String>);

impl Standing {
    pub fn raise(&mut self, problem: Problem) -> Option<Update> {
        let Problem { key, message } = problem;
        if self.0.get(&key) == Some(&message) {
            return None;
        }
        tracing::warn!("{message}");
        self.0.insert(key.clone(), message.clone());
        Some(Update::Problem { key, message: Some(message) })
    }

    pub fn clear(&mut self, key: &str) -> Option<Update> {
        let (key, _) = self.0.remove_entry(&printable(key))?;
        tracing::info!("{key}: the problem is gone");
        Some(Update::Problem { key, message: None })
    }

    /// Raises these and clears all others.
    pub fn replace(&mut self, problems: Vec<Problem>) -> Vec<Update> {
        let mut gone = self.0.clone();
        for problem in &problems {
            gone.remove(&problem.key);
        }
        let mut updates: Vec<_> = gone.keys().filter_map(|key| self.clear(key)).collect();
        updates.extend(problems.into_iter().filter_map(|problem| self.raise(problem)));
        updates
    }
}
