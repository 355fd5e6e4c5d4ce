//! Port ranges as prefixes.

use std::iter;

use crate::model::{Protocol, RulePort};

/// A protocol, a first port and a last.
type Span = (Protocol, u32, u32);

/// The fewest prefixes that hold the listed ranges and the single ports, as [`aligned_blocks`] gives them.
pub(super) fn prefixes(
    listed: &[RulePort],
    singles: &[(Protocol, u16)],
) -> impl Iterator<Item = (Protocol, u16, u32)> {
    let ranges = listed.iter().filter_map(|port| match port {
        RulePort::Range(protocol, range) => Some((*protocol, (*range.start()).into(), (*range.end()).into())),
        RulePort::Named(..) => None,
    });
    let singles = singles.iter().map(|&(protocol, port)| (protocol, port.into(), port.into()));
    merged(ranges.chain(singles).collect()).into_iter().flat_map(aligned_blocks)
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
