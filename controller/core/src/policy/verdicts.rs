//! The `policy_rules` entries of one subject class and one peer class.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::{ClassId, MARK_EGRESS, MARK_INGRESS, RuleId, RuleKey, RuleMatch, SubjectId, Verdict};

use super::ports::prefixes;
use super::rule::NamedRule;
use crate::model::{Action, Direction, Protocol};
use crate::trie::{Prefix, longest_match};

pub(super) type Verdicts = BTreeMap<RuleKey, Verdict>;

/// A subject class and a peer class, or any peer.
pub(super) type Pair = (SubjectId, ClassId);

/// A rule that matches both sides of a pair, with the numbers of its port names at the destination.
pub(super) struct Grant<'a> {
    pub id: RuleId,
    pub rule: &'a NamedRule,
    pub named_ports: &'a [(Protocol, u16)],
    /// See [`Verdict::level`].
    pub level: u16,
}

/// Covers every entry of the pair.
pub(super) fn all_protocols((subject, peer): Pair) -> RuleKey {
    RuleKey { prefix_len: RuleMatch::PEER_BITS, data: RuleMatch::new(subject, peer, 0, 0) }
}

/// Resolves the tiers. Where no rule decides there is no entry, or a zero one inside a wider prefix.
pub(super) fn entries<'a>(pair: Pair, grants: impl Iterator<Item = Grant<'a>>) -> Verdicts {
    let (mut ordered, unordered): (Vec<_>, Vec<_>) = grants.partition(|grant| grant.rule.rank.is_some());
    let allowed = union(pair, &unordered);
    if ordered.is_empty() {
        return allowed;
    }
    ordered.sort_by_key(|grant| (grant.rule.rank, &grant.rule.name));
    let (admin, baseline) = ordered.split_at(ordered.partition_point(|grant| grant.rule.is_admin()));
    let tiers = [first_match(pair, admin), allowed, first_match(pair, baseline)];

    let mut entries = Verdicts::new();
    for &key in tiers.iter().flat_map(Verdicts::keys).collect::<BTreeSet<_>>() {
        let verdict = deciding(&tiers, key).at_level(lookup(&tiers[0], key).level());
        if verdict != lookup(&entries, key) {
            entries.insert(key, verdict);
        }
    }
    entries
}

/// The verdict of the first layer that decides for a prefix, or zero.
fn deciding(layers: &[Verdicts], key: RuleKey) -> Verdict {
    layers.iter().map(|layer| lookup(layer, key)).find(Verdict::decides).unwrap_or_default()
}

/// The verdict of the longest prefix that covers the key, or zero.
pub(super) fn lookup(entries: &Verdicts, key: RuleKey) -> Verdict {
    longest_match(entries, key).copied().unwrap_or_default()
}

/// Whether the second class is allowed wherever the first is. The arguments are one subject's entries for any peer, for
/// a domain name that the address has, and for each class.
pub(super) fn allows_no_less([any, name]: [&Verdicts; 2], first: &Verdicts, second: &Verdicts) -> bool {
    let without_ids = |entries: &Verdicts| -> Verdicts {
        let blank = |data| RuleMatch { subject: SubjectId::NONE, peer: ClassId::NONE, ..data };
        entries.iter().map(|(key, &verdict)| (RuleKey { data: blank(key.data), ..*key }, verdict)).collect()
    };
    let ([first, second], name) =
        ([first, second].map(|class| [class, any].map(without_ids)), without_ids(name));
    let allows = |layers: &[Verdicts], key| {
        deciding(layers, key).allows() || lookup(&name, key).overrides(&lookup(&layers[0], key))
    };
    let mut keys = first.iter().chain(&second).chain([&name]).flat_map(Verdicts::keys);
    keys.all(|&key| !allows(&first, key) || allows(&second, key))
}

/// Skips prefixes inside an earlier rule's, so that the longest match is the first rule. `Pass` leaves a zero verdict.
fn first_match(pair: Pair, grants: &[Grant]) -> Verdicts {
    let mut entries = Verdicts::new();
    for grant in grants {
        for key in grant.keys(pair) {
            if longest_match(&entries, key).is_none() {
                entries.insert(key, grant.verdict().at_level(grant.level));
            }
        }
    }
    entries
}

/// Keeps only the widest prefixes. If several rules have the same one, the verdict names the first.
fn union(pair: Pair, grants: &[Grant]) -> Verdicts {
    let mut entries = Verdicts::new();
    for grant in grants {
        for key in grant.keys(pair) {
            entries.entry(key).or_insert(grant.verdict());
        }
    }
    let mut outermost: Option<RuleKey> = None;
    entries.retain(|key, _| {
        outermost.take_if(|outer| !outer.covers(key));
        *outermost.get_or_insert(*key) == *key
    });
    entries
}

impl Grant<'_> {
    fn verdict(&self) -> Verdict {
        let mark = match self.rule.name.direction {
            Direction::Ingress => MARK_INGRESS,
            Direction::Egress => MARK_EGRESS,
        };
        match self.rule.action {
            Action::Allow => Verdict { mark, flags: 0, rule: self.id },
            Action::Deny => Verdict { mark: 0, flags: Verdict::DENY, rule: self.id },
            Action::Pass => Verdict::default(),
        }
    }

    fn keys(&self, pair @ (subject, peer): Pair) -> Vec<RuleKey> {
        let Some(ports) = &self.rule.rule.ports else { return vec![all_protocols(pair)] };
        // The numbered ports of a rule without peers are in the any-peer entries.
        let only_named = peer != ClassId::NONE && self.rule.is_for_any_peer();
        prefixes(if only_named { &[] } else { ports }, self.named_ports)
            .map(|(protocol, port, free_bits)| RuleKey {
                prefix_len: RuleMatch::PORT_BITS - free_bits,
                data: RuleMatch::new(subject, peer, protocol as u8, port),
            })
            .collect()
    }
}
