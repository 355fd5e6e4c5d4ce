//! Which rules apply to a local pod.

use std::collections::BTreeMap;

use tidegate_common::{InterfaceIndex, LocalPod, SubjectId};

use super::classes::{Match, Signature};
use super::index::Index;
use super::rule::{Rank, RuleName, RuleRef, resolve_port_names};
use crate::model::{Direction, OrderedRule, Tier};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Subject {
    interface: InterfaceIndex,
    direction: Direction,
    /// Whether audited policies count as enforced.
    with_audited: bool,
}

pub(super) type ListedRules<'a> = BTreeMap<RuleRef, (RuleName, Rank, &'a OrderedRule)>;

impl Subject {
    pub(super) fn all_at(interface: InterfaceIndex) -> impl Iterator<Item = Self> {
        let both =
            move |with_audited| Direction::ALL.map(|direction| Self { interface, direction, with_audited });
        [false, true].into_iter().flat_map(both)
    }

    pub(super) fn interface(self) -> InterfaceIndex {
        self.interface
    }

    pub(super) fn field(self, pod: &mut LocalPod) -> &mut SubjectId {
        match (self.direction, self.with_audited) {
            (Direction::Ingress, false) => &mut pod.ingress,
            (Direction::Egress, false) => &mut pod.egress,
            (Direction::Ingress, true) => &mut pod.audited_ingress,
            (Direction::Egress, true) => &mut pod.audited_egress,
        }
    }

    /// `None` if no policy needs this subject. Adds the subject's rules to `rules`.
    pub(super) fn classify<'a>(self, index: &'a Index, rules: &mut ListedRules<'a>) -> Option<Signature> {
        let Self { interface, direction, with_audited } = self;
        let (_, pod) = index.pod_on(interface)?;
        let mut policies = index.policies_on(interface, direction);
        policies.iter().find(|policy| policy.spec.audited == with_audited)?;
        policies.retain(|policy| with_audited || !policy.spec.audited);
        let is_open = !policies.iter().any(|policy| policy.spec.isolates());
        policies.retain(|policy| is_open || policy.spec.tier() != Some(Tier::Baseline));

        policies.retain(|policy| !index.is_oversized(policy));

        let mut matches = Vec::new();
        for policy in policies {
            for (name, listed) in policy.rules(direction) {
                let key = RuleRef::new(&name, policy.serial);
                rules.insert(key, (name, policy.spec.rank, listed));
                matches.push(match direction {
                    Direction::Ingress => {
                        Match { rule: key, named_ports: resolve_port_names(&listed.rule, pod) }
                    }
                    Direction::Egress => Match::plain(key),
                });
            }
        }
        matches.sort_unstable();
        Some(Signature { matches: matches.into(), is_open, is_for_names: false })
    }
}
