//! Pods, their veths, namespaces and policies.

use tidegate_common::InterfaceIndex;
use tidegate_core::model::*;

use super::{BLOCKS, Generator, KEYS, NAMESPACES, POD_ADDRESSES, PORT_NAMES, PORT_RANGES, VALUES, of_family};

impl Generator {
    pub(super) fn policy_event(&mut self) -> Event {
        match self.rng.u8(..100) {
            0..35 => {
                let name = self.name(&NAMESPACES, &["p", "q", "r"]);
                Event::Pod(name.clone(), self.maybe(88, |it| it.pod(&name)))
            }
            35..62 => self.pod_address(),
            62..70 => {
                let name = self.text(&["a", "b"]);
                let labels = self.labels().into_iter().chain([(Namespace::NAME_LABEL.into(), name.clone())]);
                Event::Namespace(name, self.maybe(70, |_| Namespace { labels: labels.collect() }))
            }
            _ => {
                let name = self.name(&NAMESPACES, &["one", "two", "three"]);
                Event::NetworkPolicy(name.clone(), self.maybe(85, |it| it.policy(&name)))
            }
        }
    }

    /// A pair of addresses mostly keeps to one veth. Now and then it gets a new one, or another pair's.
    fn pod_address(&mut self) -> Event {
        let pair = self.rng.usize(..POD_ADDRESSES.len());
        let id = match self.rng.u8(..100) {
            0..85 => 10 + pair,
            85..93 => 20 + pair,
            _ => 10 + self.rng.usize(..POD_ADDRESSES.len()),
        };
        let address = of_family(POD_ADDRESSES[pair], self.pick(&Family::ALL));
        Event::PodAddress(address, self.maybe(82, |_| InterfaceIndex { id: id as u32 }))
    }

    fn pod(&mut self, name: &Name) -> Pod {
        let pair = self.pick(&POD_ADDRESSES);
        let address = |it: &mut Self, family| match it.chance(93) {
            true => of_family(pair, family),
            false => it.address(&POD_ADDRESSES, family),
        };
        let new = Pod {
            uid: None,
            created: self.rng.i64(0..3),
            terminating: self.chance(15),
            labels: self.labels().into_iter().collect(),
            addresses: self.families().into_iter().map(|family| address(self, family)).collect(),
            ports: self.named_ports(),
        };
        match (self.cluster.pods.get(name).cloned(), self.rng.u8(..5)) {
            (Some(old), 0 | 1) => Pod { labels: new.labels, ..old },
            (Some(old), 2) => Pod { terminating: true, ..old },
            (Some(old), 3) => Pod { ports: new.ports, ..old },
            _ => new,
        }
    }

    pub(super) fn labels(&mut self) -> Vec<(Text, Text)> {
        KEYS.iter().filter_map(|key| self.maybe(70, |it| (Text::from(*key), it.text(&VALUES)))).collect()
    }

    pub(super) fn selector(&mut self) -> Selector {
        Selector(self.list(&[0, 0, 1, 1, 1, 2], |it| it.requirement(&KEYS, &VALUES)))
    }

    fn requirement(&mut self, keys: &[&str], values: &[&str]) -> Requirement {
        let values = self.list(&[1, 1, 2], |it| it.text(values));
        let operators =
            [Operator::In(values.clone()), Operator::NotIn(values), Operator::Exists, Operator::DoesNotExist];
        Requirement { key: self.text(keys), operator: self.pick(&operators) }
    }

    fn policy(&mut self, name: &Name) -> NetworkPolicy {
        let rules = |it: &mut Self| it.maybe(70, |it| it.list(&[0, 1, 1, 2, 2, 3], Self::rule));
        let new = NetworkPolicy {
            pods: self.selector(),
            ingress: rules(self),
            egress: rules(self),
            audited: false,
        };
        match (self.cluster.policies.get(name).cloned(), self.rng.u8(..6)) {
            (Some(old), 0) => NetworkPolicy { pods: new.pods, ..old },
            (Some(old), 1) => NetworkPolicy { egress: new.egress, ..old },
            // This tends to move a denial from one pod's egress to another's ingress.
            (Some(old), 2) => NetworkPolicy { ingress: old.egress, egress: old.ingress, ..old },
            _ => new,
        }
    }

    pub(super) fn rule(&mut self) -> Rule {
        const LENGTHS: [usize; 9] = [0, 1, 1, 1, 1, 2, 2, 2, 3];
        Rule {
            peers: self.maybe(80, |it| it.list(&LENGTHS, Self::peer)),
            ports: self.maybe(65, |it| it.list(&LENGTHS, Self::rule_port)),
        }
    }

    fn peer(&mut self) -> Peer {
        if self.chance(45) {
            let network = self.block();
            let blocks = BLOCKS.iter().map(|pair| of_family(*pair, Family::of(network.addr())));
            let inside = blocks.filter(|block: &ipnet::IpNet| *block != network && network.contains(block));
            return Peer::Block { network, except: inside.filter(|_| self.chance(25)).collect() };
        }
        let namespaces = self.maybe(55, |it| match it.chance(35) {
            true => Selector(vec![it.requirement(&[Namespace::NAME_LABEL], &NAMESPACES)]),
            false => it.selector(),
        });
        Peer::Pods { namespaces, pods: self.selector() }
    }

    fn rule_port(&mut self) -> RulePort {
        if self.chance(35) {
            return RulePort::Named(self.protocol(), self.text(&PORT_NAMES));
        }
        let (low, high) = self.pick(&PORT_RANGES);
        RulePort::Range(self.protocol(), low..=high)
    }
}
