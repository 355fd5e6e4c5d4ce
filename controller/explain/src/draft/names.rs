//! Names the drafted policies, so that a later draft replaces an earlier one.

use std::collections::BTreeSet;

use super::selectors::Controller;

pub(super) const DEFAULT_DENY: &str = "tidegate-default-deny";
/// That of a DNS label, which every tool accepts.
const MAX_LENGTH: usize = 63;
const HASH_LENGTH: usize = "-12345678".len();

#[derive(Default)]
pub(super) struct Names<'a> {
    taken: BTreeSet<(&'a str, String)>,
}

impl<'a> Names<'a> {
    /// `tidegate-KIND-NAME`. If that is invalid or taken, what is valid of it and a hash.
    pub(super) fn take(&mut self, controller: Controller<'a>) -> String {
        let plain = format!("tidegate-{}-{}", controller.kind.to_lowercase(), controller.name);
        let valid = plain.replace(|it: char| !it.is_ascii_lowercase() && !it.is_ascii_digit(), "-");
        let stem = valid[..valid.len().min(MAX_LENGTH - HASH_LENGTH)].trim_end_matches('-');
        let hashed = |attempt: u32| format!("{stem}-{:08x}", hash(&format!("{plain}/{attempt}")));

        let is_valid = plain == valid && plain.len() <= MAX_LENGTH && !plain.ends_with('-');
        let first = (is_valid && plain != DEFAULT_DENY).then(|| plain.clone());
        let mut candidates = first.into_iter().chain((0..).map(hashed));
        candidates.find(|name| self.taken.insert((controller.namespace, name.clone()))).expect("endless")
    }
}

/// FNV-1a, which unlike the standard library's hash is the same in every release.
fn hash(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
