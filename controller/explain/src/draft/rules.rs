//! Groups a workload's needs into rules that allow nothing else.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use tidegate_api::history::Party;

use super::needs::{Need, Port};
use super::selectors::{Controller, Selector, Selectors};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Peer<'a> {
    Pods { namespace: &'a str, selector: &'a Selector<'a> },
    Block(IpNet),
}

/// Every peer needs every port. Neither is empty, which would mean all.
pub(super) struct Rule<'a> {
    pub(super) peers: Vec<Peer<'a>>,
    pub(super) ports: BTreeSet<Port>,
}

pub(super) fn group<'a>(needs: impl Iterator<Item = Need<'a>>, selectors: &'a Selectors) -> Vec<Rule<'a>> {
    let mut by_peer = BTreeMap::<Peer, BTreeSet<Port>>::new();
    let mut blocks = BTreeMap::<Port, Vec<IpNet>>::new();
    for Need { peer, port } in needs {
        if let Party::Block(block) = peer {
            blocks.entry(port).or_default().push(*block);
        } else if let Some(controller) = peer.workload().map(Controller::of)
            && let Some(selector) = selectors.of(controller)
        {
            by_peer.entry(Peer::Pods { namespace: controller.namespace, selector }).or_default().insert(port);
        }
    }
    for (port, blocks) in blocks {
        for block in IpNet::aggregate(&blocks) {
            by_peer.entry(Peer::Block(block)).or_default().insert(port);
        }
    }
    let mut by_ports = BTreeMap::<_, Vec<_>>::new();
    for (peer, ports) in by_peer {
        by_ports.entry(ports).or_default().push(peer);
    }
    by_ports.into_iter().map(|(ports, peers)| Rule { peers, ports }).collect()
}

/// The blocks that an agent made of many addresses.
pub(super) fn widened<'a>(needs: impl Iterator<Item = Need<'a>>) -> BTreeSet<IpNet> {
    let blocks =
        needs.filter_map(|need| if let Party::Block(block) = need.peer { Some(*block) } else { None });
    blocks.filter(|block| block.prefix_len() < block.max_prefix_len()).collect()
}
