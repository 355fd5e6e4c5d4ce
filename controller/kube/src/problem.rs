//! A problem with the input. It lasts until its cause is fixed.

use tidegate_core::Problems;
use tidegate_core::text::printable;

use crate::Update;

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

    /// Returns the update to send, unless the problem was known.
    pub(crate) fn raise(self, problems: &Problems) -> Option<Update> {
        let Self { key, message } = self;
        problems.raise(&key, &message).then_some(Update::Problem { key, message: Some(message) })
    }

    /// Returns the update to send, if there was such a problem.
    pub(crate) fn clear(key: &str, problems: &Problems) -> Option<Update> {
        let key = printable(key);
        problems.clear(&key).then_some(Update::Problem { key, message: None })
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}
