//! Policies of every kind in one shape, and which of them select a pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::rule::{PolicySerial, Rank, RuleName, port_entries, selects};
use crate::model::{
    Action, ClusterPolicy, Direction, Labels, Name, NetworkPolicy, OrderedRule, Peer, PolicyKind, Rule,
    Selector, Text, Tier,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Spec {
    pub rank: Rank,
    pub audited: bool,
    namespaces: Selector,
    pods: Selector,
    /// `None` if the policy does not apply to the direction.
    ingress: Option<Vec<OrderedRule>>,
    egress: Option<Vec<OrderedRule>>,
}

impl From<NetworkPolicy> for Spec {
    fn from(NetworkPolicy { pods, ingress, egress, audited }: NetworkPolicy) -> Self {
        let allowing = |rule| OrderedRule { name: Text::default(), action: Action::Allow, rule };
        let [ingress, egress] = [ingress, egress]
            .map(|rules| rules.map(|rules: Vec<Rule>| rules.into_iter().map(allowing).collect()));
        Self { rank: None, audited, namespaces: Selector::default(), pods, ingress, egress }
    }
}

impl From<ClusterPolicy> for Spec {
    fn from(policy: ClusterPolicy) -> Self {
        let ClusterPolicy { tier, priority, namespaces, pods, ingress, egress, audited } = policy;
        let [ingress, egress] = [ingress, egress].map(|rules| (!rules.is_empty()).then_some(rules));
        Self { rank: Some((tier, priority)), audited, namespaces, pods, ingress, egress }
    }
}

impl Spec {
    pub(super) fn rules(&self, direction: Direction) -> Option<&[OrderedRule]> {
        match direction {
            Direction::Ingress => self.ingress.as_deref(),
            Direction::Egress => self.egress.as_deref(),
        }
    }

    /// The peers and ports of each rule.
    pub(super) fn matchers(&self, direction: Direction) -> impl Iterator<Item = &Rule> {
        self.rules(direction).unwrap_or_default().iter().map(|listed| &listed.rule)
    }

    /// Tests the labels only. The caller checks that the pod is in a NetworkPolicy's namespace.
    pub(super) fn selects(&self, namespace: &Labels, pod: &Labels) -> bool {
        selects(&self.namespaces, namespace) && selects(&self.pods, pod)
    }

    pub(super) fn isolates(&self) -> bool {
        self.rank.is_none()
    }

    pub(super) fn tier(&self) -> Option<Tier> {
        self.rank.map(|(tier, _)| tier)
    }
}

/// The totals of a policy's rules for one direction, cached for the quota estimate.
#[derive(Clone, Debug, Default)]
pub(super) struct Bulk {
    /// For each rule, the entries that its ports take.
    pub ports: Vec<u32>,
    /// Ports and blocks.
    pub items: usize,
    pub own_selectors: usize,
    pub foreign_selectors: usize,
}

impl Bulk {
    fn of(spec: &Spec, direction: Direction) -> Self {
        let mut bulk = Self::default();
        for rule in spec.matchers(direction) {
            let (numbered, named) = port_entries(rule);
            bulk.ports.push((numbered + named) as u32);
            bulk.items += rule.ports.as_ref().map_or(0, Vec::len);
            let looks_at_every_pod = rule.peers.is_none() && direction == Direction::Egress && named > 0;
            bulk.foreign_selectors += usize::from(looks_at_every_pod);
            for peer in rule.peers.iter().flatten() {
                match peer {
                    Peer::Block { except, .. } => bulk.items += 1 + except.len(),
                    Peer::Pods { namespaces: None, .. } => bulk.own_selectors += 1,
                    _ => bulk.foreign_selectors += 1,
                }
            }
        }
        bulk
    }
}

#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub kind: PolicyKind,
    pub name: Name,
    pub serial: PolicySerial,
    pub spec: Arc<Spec>,
    bulk: Arc<[Bulk; 2]>,
}

impl Stored {
    pub(super) fn bulk(&self, direction: Direction) -> &Bulk {
        &self.bulk[usize::from(direction == Direction::Egress)]
    }

    pub(super) fn rules(&self, direction: Direction) -> impl Iterator<Item = (RuleName, &OrderedRule)> {
        let name = move |index| RuleName { kind: self.kind, policy: self.name.clone(), direction, index };
        (0..).map(name).zip(self.spec.rules(direction).unwrap_or_default())
    }

    /// Sorts policies in the order in which they are tried.
    pub(super) fn precedence(&self) -> impl Ord + use<> {
        let stage = match self.spec.tier() {
            Some(Tier::Admin) => 0,
            None => 1,
            Some(Tier::Baseline) => 2,
        };
        (stage, self.spec.rank, self.kind, self.name.clone())
    }
}

/// The namespace comes first, and is `None` for a cluster policy.
type Key = (Option<Text>, Text, PolicyKind);

fn key(kind: PolicyKind, name: &Name) -> Key {
    ((kind == PolicyKind::NetworkPolicy).then(|| name.namespace.clone()), name.name.clone(), kind)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Policies {
    stored: BTreeMap<Key, Box<Stored>>,
    last_serial: PolicySerial,
}

impl Policies {
    pub(super) fn get(&self, kind: PolicyKind, name: &Name) -> Option<&Stored> {
        self.stored.get(&key(kind, name)).map(Box::as_ref)
    }

    pub(super) fn set(&mut self, kind: PolicyKind, name: Name, spec: Option<Spec>) {
        let key = key(kind, &name);
        let old = self.stored.remove(&key);
        if let Some(spec) = spec {
            let serial = old.map_or(self.last_serial + 1, |old| old.serial);
            self.last_serial = self.last_serial.max(serial);
            let (bulk, spec) = match self.namesake(kind, &name) {
                Some(twin) if *twin.spec == spec => (twin.bulk.clone(), twin.spec.clone()),
                _ => (Direction::ALL.map(|direction| Bulk::of(&spec, direction)).into(), spec.into()),
            };
            self.stored.insert(key, Box::new(Stored { kind, name, serial, spec, bulk }));
        }
    }

    /// The policy of this name in the namespace before. Clusters often give each namespace the same ones.
    fn namesake(&self, kind: PolicyKind, name: &Name) -> Option<&Stored> {
        let first = (Some(name.namespace.clone()), Text::default(), PolicyKind::ClusterNetworkPolicy);
        let ((namespace, ..), _) = self.stored.range(..first).next_back()?;
        self.stored.get(&(namespace.clone(), name.name.clone(), kind)).map(Box::as_ref)
    }

    pub(crate) fn cluster_count(&self) -> usize {
        self.within(None).count()
    }

    pub(crate) fn namespaced_count(&self) -> usize {
        self.stored.len() - self.cluster_count()
    }

    /// The cluster's policies, then those of the namespace by name.
    pub(super) fn reaching(&self, namespace: &Text) -> impl Iterator<Item = &Stored> + use<'_> {
        self.within(None).chain(self.within(Some(namespace.clone())))
    }

    fn within(&self, scope: Option<Text>) -> impl Iterator<Item = &Stored> {
        let first = (scope.clone(), Text::default(), PolicyKind::ClusterNetworkPolicy);
        self.stored.range(first..).take_while(move |(key, _)| key.0 == scope).map(|(_, policy)| &**policy)
    }
}
