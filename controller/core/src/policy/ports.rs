//! The `policy_rules` entries of one subject class and one peer class.

use std::collections::BTreeMap;
use std::iter;

use tidegate_common::{ClassId, MARK_EGRESS, MARK_INGRESS, RuleKey, RuleMatch, SubjectId, Verdict};

use super::rule::RuleRef;
use crate::model::{Direction, Protocol, Rule, RulePort};
use crate::trie::Prefix;

/// A subject class and a peer class, or any peer.
pub type Pair = (SubjectId, ClassId);

/// A rule that joins a pair, with the numbers of its port names at the destination.
pub struct Grant<'a> {
    pub key: RuleRef,
    pub rule: &'a Rule,
    pub named_ports: &'a [(Protocol, u16)],
    /// Whether the numbered ports are left out, because they are in the any-peer entries.
    pub only_named: bool,
}

/// Covers every entry of the pair.
pub fn all_protocols((subject, peer): Pair) -> RuleKey {
    RuleKey { prefix_len: RuleMatch::PEER_BITS, data: RuleMatch::new(subject, peer, 0, 0) }
}

/// No entry covers another. The widest prefix names its rule, and of equal ones the first.
pub fn entries<'a>(pair: Pair, grants: impl Iterator<Item = Grant<'a>>) -> BTreeMap<RuleKey, Verdict> {
    let mut entries = BTreeMap::new();
    for grant in grants {
        let mark = match grant.key.direction {
            Direction::Ingress => MARK_INGRESS,
            Direction::Egress => MARK_EGRESS,
        };
        for key in grant.keys(pair) {
            entries.entry(key).or_insert(Verdict { mark, flags: 0, rule: grant.key.id });
        }
    }
    let mut outermost: Option<RuleKey> = None;
    entries.retain(|key, _| {
        outermost.take_if(|outer| !outer.covers(key));
        *outermost.get_or_insert(*key) == *key
    });
    entries
}

/// A protocol, a first port and a last.
type Span = (Protocol, u32, u32);

impl Grant<'_> {
    fn keys(&self, pair @ (subject, peer): Pair) -> Vec<RuleKey> {
        let Some(ports) = &self.rule.ports else { return vec![all_protocols(pair)] };
        let numbered = ports.iter().filter_map(|port| match port {
            RulePort::Range(protocol, range) if !self.only_named => {
                Some((*protocol, u32::from(*range.start()), u32::from(*range.end())))
            }
            _ => None,
        });
        let named = self.named_ports.iter().map(|&(protocol, port)| (protocol, port.into(), port.into()));
        (merged(numbered.chain(named).collect()).into_iter().flat_map(aligned_blocks))
            .map(|(protocol, port, free_bits)| RuleKey {
                prefix_len: RuleMatch::PORT_BITS - free_bits,
                data: RuleMatch::new(subject, peer, protocol as u8, port),
            })
            .collect()
    }
}

fn merged(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable();
    spans.dedup_by(|(protocol, first, last), (kept_protocol, _, kept_last)| {
        let touches = protocol == kept_protocol && *first <= *kept_last + 1;
        if touches {
            *kept_last = (*kept_last).max(*last);
        }
        touches
    });
    spans
}

/// The fewest prefixes that make up a span, each as its first port and the number of free bits.
fn aligned_blocks((protocol, mut first, last): Span) -> impl Iterator<Item = (Protocol, u16, u32)> {
    iter::from_fn(move || {
        let remaining = last.checked_sub(first)? + 1;
        let free_bits = first.trailing_zeros().min(remaining.ilog2());
        let block = (protocol, first as u16, free_bits);
        first += 1 << free_bits;
        Some(block)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_tile_their_span() {
        for (first, last, blocks) in
            [(0, 65535, 1), (1, 65535, 16), (1, 65534, 30), (80, 80, 1), (65535, 65535, 1)]
        {
            let mut next = first;
            for (_, port, free_bits) in aligned_blocks((Protocol::Tcp, first, last)) {
                assert_eq!((u32::from(port), next % (1 << free_bits)), (next, 0));
                next += 1 << free_bits;
            }
            assert_eq!((next, aligned_blocks((Protocol::Tcp, first, last)).count()), (last + 1, blocks));
        }
    }

    #[test]
    fn spans_merge_within_a_protocol() {
        use Protocol::{Tcp, Udp};
        let spans = vec![(Udp, 91, 91), (Tcp, 81, 90), (Tcp, 80, 80), (Tcp, 82, 83), (Tcp, 92, 92)];
        assert_eq!(merged(spans), [(Tcp, 80, 90), (Tcp, 92, 92), (Udp, 91, 91)]);
    }
}
