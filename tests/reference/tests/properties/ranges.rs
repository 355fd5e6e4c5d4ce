//! Port ranges with any bounds, stacked in all three tiers.

use anyhow::{Context, Result};
use fastrand::Rng;
use tidegate_common::InterfaceIndex;
use tidegate_core::model::*;
use tidegate_reference::random::history::seeds;
use tidegate_reference::{Connection, End};

use crate::node::Node;
use crate::verdicts;

/// Often at or next to a power of two, where a range splits into prefixes.
fn bound(rng: &mut Rng) -> u16 {
    let near_a_power = (1 << rng.u32(..=16)) + rng.i32(-1..=1);
    if rng.bool() { rng.u16(..) } else { near_a_power.min(u16::MAX.into()) as u16 }
}

#[test]
fn every_range_holds_at_its_bounds() -> Result<()> {
    let veth = InterfaceIndex { id: 10 };
    let from = End { address: "10.0.0.1".parse()?, veth: Some(veth) };
    let to = End { address: "192.0.2.1".parse()?, veth: None };
    let block = Peer::Block { network: "192.0.2.0/24".parse()?, except: Vec::new() };
    for seed in seeds(40) {
        let (mut node, mut rng, mut bounds) = (Node::new(seed), Rng::with_seed(seed), Vec::new());
        let pod = Pod { addresses: vec![from.address], ..Pod::default() };
        node.observe(&[
            Event::Pod(Name::new("a", "p"), Some(pod)),
            Event::PodAddress(from.address, Some(veth)),
        ]);
        for tier in [Some(Tier::Baseline), Some(Tier::Admin), None, Some(Tier::Admin)] {
            let ordered = |_| {
                let ends = [bound(&mut rng), bound(&mut rng)];
                bounds.extend(ends);
                let range = RulePort::Range(Protocol::Tcp, ends[0].min(ends[1])..=ends[0].max(ends[1]));
                let rule = Rule { peers: rng.bool().then(|| vec![block.clone()]), ports: Some(vec![range]) };
                let action = [Action::Allow, Action::Deny, Action::Pass][rng.usize(..3)];
                OrderedRule { name: Text::default(), action, rule }
            };
            let egress: Vec<_> = (0..3).map(ordered).collect();
            node.observe(&[match tier {
                Some(tier) => {
                    let policy = ClusterPolicy { tier, egress, ..ClusterPolicy::default() };
                    Event::ClusterPolicy(
                        PolicyKind::ClusterNetworkPolicy,
                        format!("{tier:?}").into(),
                        Some(policy),
                    )
                }
                None => {
                    let egress = Some(egress.into_iter().map(|listed| listed.rule).collect());
                    Event::NetworkPolicy(
                        Name::new("a", "own"),
                        Some(NetworkPolicy { egress, ..Default::default() }),
                    )
                }
            }]);
            node.sync()?;
            for port in bounds.iter().flat_map(|port| [port.wrapping_sub(1), *port, port.wrapping_add(1)]) {
                let connection = Connection { names: &[], from, to, protocol: Protocol::Tcp as u8, port };
                verdicts::agree(&node, &connection, Direction::Egress)
                    .context(format!("TIDEGATE_SEED={seed}"))?;
            }
        }
    }
    Ok(())
}
