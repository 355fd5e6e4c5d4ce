//! Which address lies behind which veth.
//!
//! A route of the node decides. Without one, the addresses at the veth's far end count, and a pod may be able to add
//! any address there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tidegate_common::{Family, InterfaceIndex};

use super::network::Network;

/// A veth that has this many addresses of a family gains no more from its far end.
const MOST_ADDRESSES: usize = 32;

pub(super) fn assign(
    network: &Network,
    veths: &BTreeSet<InterfaceIndex>,
    before: &BTreeMap<IpAddr, InterfaceIndex>,
) -> BTreeMap<IpAddr, InterfaceIndex> {
    let mut holdings = Holdings::default();
    let kept = before.iter().filter(|(_, veth)| veths.contains(veth));
    kept.for_each(|(&address, &veth)| holdings.give(address, veth));

    let far_end = |veth: InterfaceIndex| &network.links[&veth].peer_addresses;
    let is_wired =
        |veth: InterfaceIndex| network.links[&veth].is_up && network.links[&veth].controller.is_some();
    // The first address of a new veth is the CNI's doing. Only a veth that is still wired, shows it, and has no
    // other, keeps it.
    for (&veth, family) in veths.iter().flat_map(|veth| Family::ALL.map(|family| (veth, family))) {
        let Some(&first) = far_end(veth).iter().find(|&&it| Family::of(it) == family) else { continue };
        let keeps_it = |&holder| {
            is_wired(holder) && holdings.count(holder, first) == 1 && far_end(holder).contains(&first)
        };
        if holdings.count(veth, first) == 0 && !holdings.veths.get(&first).is_some_and(keeps_it) {
            holdings.give(first, veth);
        }
    }
    for &veth in veths {
        for &address in far_end(veth) {
            if !holdings.veths.contains_key(&address) && holdings.count(veth, address) < MOST_ADDRESSES {
                holdings.give(address, veth);
            }
        }
    }
    for &veth in veths {
        network.links[&veth].routed.iter().for_each(|&address| holdings.give(address, veth));
    }
    holdings.veths
}

#[derive(Default)]
struct Holdings {
    veths: BTreeMap<IpAddr, InterfaceIndex>,
    counts: BTreeMap<(InterfaceIndex, Family), usize>,
}

impl Holdings {
    fn give(&mut self, address: IpAddr, veth: InterfaceIndex) {
        let family = Family::of(address);
        if let Some(loser) = self.veths.insert(address, veth) {
            self.counts.entry((loser, family)).and_modify(|count| *count -= 1);
        }
        *self.counts.entry((veth, family)).or_default() += 1;
    }

    /// The veth's addresses in the family of `like`.
    fn count(&self, veth: InterfaceIndex, like: IpAddr) -> usize {
        self.counts.get(&(veth, Family::of(like))).copied().unwrap_or(0)
    }
}
