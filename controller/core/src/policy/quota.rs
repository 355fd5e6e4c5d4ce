//! Keeps one NetworkPolicy from filling `policy_rules`, which would hold up every other.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::capacity;

use super::wanted::Wanted;
use crate::model::{Name, PolicyKind};

/// An edit needs room for both versions, and an audited policy beside it doubles that.
const QUOTA: usize = capacity::POLICY_RULES / 4;

/// A NetworkPolicy whose rules are left out. It still isolates its pods.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "NetworkPolicy {policy} allows nothing on this node: its rules need up to {entries} entries of \
     policy_rules, and one policy may take {QUOTA}; list fewer ports or peers, or select fewer pods"
)]
pub struct Oversized {
    pub policy: Name,
    pub entries: usize,
}

impl Wanted {
    /// The largest policy, if it is over the quota. Counts each rule as if no other covered its ports, so that
    /// no entry has to be made to find out.
    pub fn oversized(&self) -> Option<Oversized> {
        let members = self.subjects.members().iter();
        let enforced: BTreeSet<_> = members.filter(|(it, _)| it.is_enforced()).map(|(_, id)| id).collect();
        let mut sizes: BTreeMap<&Name, usize> = BTreeMap::new();
        for (key, rule) in self.rules.all().filter(|(_, rule)| rule.name.kind == PolicyKind::NetworkPolicy) {
            // The copies that an audited policy causes are not held against an enforced one.
            let holders = self.subjects.holders(key);
            let subjects = match holders.iter().filter(|id| enforced.contains(id)).count() {
                0 => holders.len(),
                count => count,
            };
            let (classes, (numbered, named)) = (self.peers.holders(key).len(), rule.port_prefixes());
            let each = if rule.is_for_any_peer() {
                numbered + (classes + 1) * named
            } else {
                classes * (numbered + named)
            };
            *sizes.entry(&rule.name.policy).or_default() += subjects * each;
        }
        let (policy, entries) = sizes.into_iter().max_by_key(|&(_, entries)| entries)?;
        (entries > QUOTA).then(|| Oversized { policy: policy.clone(), entries })
    }
}
