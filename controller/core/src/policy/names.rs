//! The `domainNames` of the rules in force. Each pattern is a key of `policy_peers`, and gets a class like an address.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::NetworkKey;

use super::classes::{Match, Signature};
use super::rule::{NamedRule, RuleRef};
use crate::groups::Groups;

#[derive(Clone, Debug, Default)]
pub(super) struct Names {
    /// The rules that have any.
    pub rules: BTreeSet<RuleRef>,
    listing: Groups<NetworkKey, RuleRef>,
    /// For each listed pattern, its own key and those of the wildcards that cover it.
    covering: BTreeMap<NetworkKey, Vec<NetworkKey>>,
    /// The reverse.
    covered: Groups<NetworkKey, NetworkKey>,
    /// The patterns whose class may have changed.
    pub dirty: BTreeSet<NetworkKey>,
}

impl Names {
    pub(super) fn add(&mut self, key: RuleRef, rule: &NamedRule) {
        for keys in rule.pattern_keys() {
            self.rules.insert(key);
            self.listing.insert(keys[0], key);
            keys.iter().for_each(|&wider| self.covered.insert(wider, keys[0]));
            self.dirty.extend(self.covered.get(&keys[0]));
            self.covering.insert(keys[0], keys);
        }
    }

    pub(super) fn remove(&mut self, key: RuleRef, rule: &NamedRule) {
        self.rules.remove(&key);
        for keys in rule.pattern_keys() {
            self.dirty.extend(self.covered.get(&keys[0]));
            self.listing.remove(&keys[0], &key);
            if self.listing.get(&keys[0]).is_empty() {
                self.covering.remove(&keys[0]);
                keys.iter().for_each(|wider| self.covered.remove(wider, &keys[0]));
            }
        }
    }

    /// `None` if no rule lists the pattern.
    pub(super) fn classify(&self, pattern: NetworkKey) -> Option<Signature> {
        let rules =
            BTreeSet::from_iter(self.covering.get(&pattern)?.iter().flat_map(|it| self.listing.get(it)));
        let matches = rules.into_iter().map(|&rule| Match::plain(rule)).collect();
        Some(Signature { matches, is_for_names: true, ..Signature::default() })
    }

    pub(super) fn are_in(&self, subject: &Signature) -> bool {
        !self.rules.is_empty() && subject.rules().any(|rule| self.rules.contains(&rule))
    }
}

/// The [level](tidegate_common::Verdict::level) of each of a subject's Admin rules, in the entries of names or in those
/// of addresses. Name rules in a row share a level, so that a new one rewrites no other's entries.
pub(super) fn levels<'a>(
    admin_rules: impl Iterator<Item = (RuleRef, &'a NamedRule)>,
    is_for_names: bool,
) -> BTreeMap<RuleRef, u16> {
    let mut rules = Vec::from_iter(admin_rules);
    rules.sort_by_key(|(_, rule)| (rule.rank, &rule.name));
    let (mut level, mut since_names, mut levels) = (0_u16, Vec::new(), BTreeMap::new());
    for (key, rule) in rules {
        if rule.has_names() {
            level = level.saturating_add((!since_names.is_empty()).into());
            let before = std::mem::take(&mut since_names);
            levels
                .extend((if is_for_names { vec![key] } else { before }).into_iter().map(|key| (key, level)));
        }
        since_names.extend(rule.has_addresses().then_some(key));
    }
    levels
}
