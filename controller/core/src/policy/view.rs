//! The policies that select a local pod, for people to read.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::RuleId;

use super::rule::RuleName;
use super::{Policy, wording};
use crate::model::{Action, Direction, DomainName, DomainPattern, Name, Peer, PolicyKind, Rule, Text, Tier};

#[derive(Clone, Debug, PartialEq)]
pub struct PolicyView {
    pub kind: PolicyKind,
    /// The namespace is empty for the kinds that have none.
    pub name: Name,
    /// `None` for a NetworkPolicy.
    pub tier: Option<Tier>,
    /// `None` for the kinds that have none.
    pub priority: Option<i32>,
    /// By its annotation, or because the node is.
    pub audited: bool,
    /// The directions in which it isolates its pods. Only a NetworkPolicy does.
    pub isolates: Vec<Direction>,
    /// The local pods that it selects, in order of name.
    pub pods: Vec<Name>,
    /// Ingress first.
    pub rules: Vec<RuleView>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RuleView {
    pub id: RuleId,
    pub name: RuleName,
    /// The `name` field of a cluster policy's rule, or empty. It is the user's text, unescaped.
    pub title: Text,
    pub action: Action,
    pub peers: String,
    pub ports: String,
}

impl RuleView {
    fn new(name: RuleName, title: &Text, action: Action, rule: &Rule) -> Self {
        let (peers, ports) = (wording::peers(rule), wording::ports(rule));
        Self { id: name.id(), name, title: title.clone(), action, peers, ports }
    }
}

impl Policy {
    pub(crate) fn rule_view(&self, id: RuleId) -> Option<RuleView> {
        let found = self.desired.rules.with_id(id)?;
        Some(RuleView::new(found.name.clone(), &found.title, found.action, &found.rule))
    }

    pub(crate) fn lists_name(&self, id: RuleId, name: &DomainName) -> bool {
        let peers = self.desired.rules.with_id(id).into_iter().flat_map(|it| it.rule.peers.iter().flatten());
        let mut patterns = peers.filter_map(Peer::domain_names).flatten();
        patterns.any(|text| text.parse::<DomainPattern>().is_ok_and(|pattern| pattern.matches(name)))
    }

    pub(crate) fn views(&self) -> Vec<PolicyView> {
        let mut selecting = BTreeMap::new();
        for (veth, pod, _) in self.index.local_pods() {
            for policy in
                Direction::ALL.into_iter().flat_map(|direction| self.index.policies_on(veth, direction))
            {
                selecting.entry(policy.precedence()).or_insert((policy, BTreeSet::new())).1.insert(pod);
            }
        }
        let views = selecting.into_values().map(|(policy, pods)| PolicyView {
            kind: policy.kind,
            name: policy.name.clone(),
            tier: policy.spec.tier(),
            priority: (policy.spec.rank.map(|(_, priority)| priority))
                .filter(|_| policy.kind != PolicyKind::BaselineAdminNetworkPolicy),
            audited: policy.spec.audited,
            isolates: (Direction::ALL.into_iter())
                .filter(|&direction| policy.spec.isolates() && policy.spec.rules(direction).is_some())
                .collect(),
            pods: pods.into_iter().cloned().collect(),
            rules: (Direction::ALL.into_iter().flat_map(|direction| policy.rules(direction)))
                .map(|(name, listed)| RuleView::new(name, &listed.name, listed.action, &listed.rule))
                .collect(),
        });
        views.collect()
    }
}
