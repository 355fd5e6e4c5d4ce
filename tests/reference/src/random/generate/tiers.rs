//! Cluster policies, the nodes that they select, and audit mode.

use tidegate_core::model::*;

use super::{Generator, OTHER_ADDRESSES, POD_ADDRESSES};

const KINDS: [PolicyKind; 3] = [
    PolicyKind::ClusterNetworkPolicy,
    PolicyKind::AdminNetworkPolicy,
    PolicyKind::BaselineAdminNetworkPolicy,
];

const PATTERNS: [&str; 5] = ["a.test", "*.a.test", "x.a.test", "*.x.a.test", "b.test"];

impl Generator {
    pub(super) fn tier_event(&mut self) -> Event {
        let mut event = match self.rng.u8(..100) {
            0..20 => {
                let key = (self.pick(&KINDS), self.text(&["one", "two"]));
                let policy = self.maybe(85, |it| it.cluster_policy(&key));
                Event::ClusterPolicy(key.0, key.1, policy)
            }
            20..28 => Event::PeerNode(self.text(&["here", "there"]), self.maybe(85, Self::peer_node)),
            _ => self.policy_event(),
        };
        if let Event::NetworkPolicy(_, Some(NetworkPolicy { audited, .. }))
        | Event::ClusterPolicy(_, _, Some(ClusterPolicy { audited, .. })) = &mut event
        {
            *audited = self.chance(20);
        }
        event
    }

    /// Now and then a node has a pod's address.
    fn peer_node(&mut self) -> PeerNode {
        let address = |it: &mut Self| {
            let pool = it.pick(&[OTHER_ADDRESSES, OTHER_ADDRESSES, POD_ADDRESSES]);
            it.any_address(&pool)
        };
        PeerNode { labels: self.labels().into_iter().collect(), addresses: self.list(&[1, 2, 4], address) }
    }

    fn cluster_policy(&mut self, key: &(PolicyKind, Text)) -> ClusterPolicy {
        let new = ClusterPolicy {
            tier: self.pick(&[Tier::Admin, Tier::Baseline]),
            priority: self.rng.i32(0..3),
            namespaces: self.maybe(40, Self::selector).unwrap_or_default(),
            pods: self.maybe(60, Self::selector).unwrap_or_default(),
            ingress: self.list(&[0, 1, 2, 3], Self::ordered_rule),
            egress: self.list(&[0, 1, 2, 4], Self::ordered_rule),
            audited: false,
        };
        let Some(mut old) = self.cluster.cluster_policies.get(key).cloned() else { return new };
        match self.rng.u8(..8) {
            0 => old.priority = new.priority,
            1 => old.tier = new.tier,
            2 => old.egress.reverse(),
            3 => old.ingress.iter_mut().chain(&mut old.egress).for_each(|rule| rule.action = self.action()),
            4 => (old.namespaces, old.pods) = (new.namespaces, new.pods),
            5 => (old.ingress, old.egress) = (old.egress, old.ingress),
            _ => return new,
        }
        old
    }

    fn action(&mut self) -> Action {
        self.pick(&[Action::Allow, Action::Deny, Action::Pass])
    }

    fn ordered_rule(&mut self) -> OrderedRule {
        let mut rule = self.rule();
        for peer in rule.peers.iter_mut().flatten() {
            if self.chance(20) {
                *peer = Peer::Nodes(self.selector());
            } else if let Peer::Pods { namespaces, .. } = peer {
                namespaces.get_or_insert_default();
            }
        }
        let mut action = self.action();
        if self.chance(25) {
            let pattern = |it: &mut Self| it.pick(&PATTERNS).parse().expect("the patterns are valid");
            let (names, peers) =
                (Peer::of_domain_names(self.list(&[1, 1, 2], pattern)), rule.peers.get_or_insert_default());
            peers.truncate(self.rng.usize(..2));
            peers.push(names);
            // The API forbids port names beside domain names.
            rule.ports.iter_mut().for_each(|ports| ports.retain(|port| matches!(port, RulePort::Range(..))));
            action = Action::Allow;
        }
        OrderedRule { name: Text::default(), action, rule }
    }
}
