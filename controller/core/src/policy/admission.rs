//! Keeps each namespace's NetworkPolicies within its quotas, so that none holds up another's.
//!
//! A policy that is refused still isolates its pods, and allows nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidegate_common::InterfaceIndex;

use super::desired::DesiredClasses;
use super::estimate::{Sizes, Use, measure, measure_work, total};
use super::index::Index;
use super::tenants::{Oversized, Shape, Tenant};
use crate::MapId;
use crate::model::{Direction, Name, PolicyKind, Text};
use crate::quota::Cause;

/// The entries charged to a namespace, with those that it causes in others' rules, may be this many times its quota.
const PRODUCT_FACTOR: usize = 4;

impl Index {
    /// Checks the changed namespaces against their quotas, before any class is made for them, and returns them.
    pub(super) fn admit(&mut self) -> BTreeSet<Text> {
        for interface in self.dirty_veths.clone() {
            self.tenants.set_pod(interface, self.shape(interface));
        }
        let due = mem::take(&mut self.tenants.due);
        for namespace in &due {
            self.admit_namespace(namespace);
        }
        let room = self.tenants.quotas.room(MapId::PolicyPeers);
        while !due.is_empty()
            && self.tenants.tenants.values().map(|tenant| tenant.peer_entries).sum::<usize>() > room
            && let Some((namespace, _)) = self.tenants.tenants.iter().max_by_key(|(_, it)| it.peer_entries)
        {
            let namespace = namespace.clone();
            let sizes = self.estimate(&namespace, measure);
            self.refuse_for_now(&namespace, sizes, &Cause::NoRoom(MapId::PolicyPeers));
        }
        due
    }

    fn shape(&self, interface: InterfaceIndex) -> Option<(Text, Shape)> {
        let shape = Direction::ALL.map(|direction| {
            let policies = self.policies_on(interface, direction).into_iter();
            Vec::from_iter(policies.filter(|it| it.spec.isolates()).map(|it| it.name.name.clone()))
        });
        let (name, _) = self.pod_on(interface).filter(|_| shape.iter().any(|names| !names.is_empty()))?;
        Some((name.namespace.clone(), shape))
    }

    fn admit_namespace(&mut self, namespace: &Text) {
        let Some(tenant) = self.tenants.tenants.get_mut(namespace) else { return };
        if tenant.shapes.is_empty() {
            self.tenants.tenants.remove(namespace);
            return;
        }
        (tenant.wait, tenant.peer_entries) = (None, 0);
        let were_refused = Vec::from_iter(mem::take(&mut tenant.refused).into_keys());
        loop {
            let mut sizes = self.estimate(namespace, measure_work);
            if self.excess(&sizes).is_none() {
                sizes = self.estimate(namespace, measure);
            }
            let Some(cause) = self.excess(&sizes) else {
                self.tenant(namespace).peer_entries = total(&sizes).peer_entries;
                break;
            };
            self.refuse(namespace, sizes, &cause);
            // The work depends on the namespace's pods too.
            if matches!(cause, Cause::PolicyWork { .. }) {
                self.tenant(namespace).back_off();
            }
        }
        if !self.tenant(namespace).refused.keys().eq(&were_refused) {
            self.invalidate_pods_of(namespace);
        }
    }

    /// The sizes of the namespace's policies that have not been refused.
    fn estimate(&self, namespace: &Text, how: fn(&[Use], usize) -> Sizes) -> Sizes {
        let tenant = &self.tenants.tenants[namespace];
        let mut uses = Vec::new();
        for (place, direction) in Direction::ALL.into_iter().enumerate() {
            let mut subjects: BTreeMap<Vec<_>, usize> = BTreeMap::new();
            for (shape, pods) in &tenant.shapes {
                let names = shape[place].iter().filter(|name| !tenant.refused.contains_key(*name));
                *subjects.entry(names.collect()).or_default() += pods;
            }
            let mut counts: BTreeMap<&Text, (usize, usize)> = BTreeMap::new();
            for (names, pods) in subjects {
                for name in names {
                    let count = counts.entry(name).or_default();
                    *count = (count.0 + pods, count.1 + 1);
                }
            }
            uses.extend(counts.into_iter().filter_map(|(name, (pods, subjects))| {
                let name = Name { namespace: namespace.clone(), name: name.clone() };
                let policy = self.policies.get(PolicyKind::NetworkPolicy, &name)?;
                Some(Use { policy, direction, pods, subjects })
            }));
        }
        how(&uses, self.pods.count_in(namespace))
    }

    fn excess(&self, sizes: &Sizes) -> Option<Cause> {
        let (size, quotas) = (total(sizes), &self.tenants.quotas);
        if size.entries() > quotas.namespace_policy_entries {
            Some(Cause::PolicyEntries { needed: size.entries(), quota: quotas.namespace_policy_entries })
        } else if size.work > quotas.namespace_policy_work {
            Some(Cause::PolicyWork { needed: size.work, quota: quotas.namespace_policy_work })
        } else {
            None
        }
    }

    /// Refuses audited policies first, so that trying one out never blocks traffic. If there are none, it refuses the
    /// largest policy if the rest then fit the quota, and otherwise all of them.
    fn refuse(&mut self, namespace: &Text, mut sizes: Sizes, cause: &Cause) {
        let is_audited = |name: &Name| {
            self.policies.get(PolicyKind::NetworkPolicy, name).is_some_and(|it| it.spec.audited)
        };
        let is_for_work = matches!(cause, Cause::PolicyWork { .. });
        let largest =
            sizes.iter().max_by_key(|(_, size)| if is_for_work { size.work } else { size.entries() });
        if sizes.keys().any(is_audited) {
            sizes.retain(|name, _| is_audited(name));
        } else if let Some((largest, _)) = largest.filter(|_| self.excess(&sizes).is_some()) {
            let mut rest = sizes.clone();
            let largest = rest.remove_entry(largest);
            if self.excess(&rest).is_none() {
                sizes = largest.into_iter().collect();
            }
        }
        self.tenant(namespace).refused.extend(sizes.into_iter().map(|(policy, size)| {
            (policy.name.clone(), (Oversized { policy, entries: size.rule_entries }, cause.clone()))
        }));
    }

    /// Refuses for a cause that can end when other objects change, so the namespace is retried later.
    fn refuse_for_now(&mut self, namespace: &Text, sizes: Sizes, cause: &Cause) {
        self.refuse(namespace, sizes, cause);
        self.invalidate_pods_of(namespace);
        let peer_entries = total(&self.estimate(namespace, measure)).peer_entries;
        let tenant = self.tenant(namespace);
        tenant.peer_entries = peer_entries;
        tenant.back_off();
    }

    /// Checks the quotas against the computed classes, before any entry is made. Returns whether it refused a policy.
    pub(super) fn refuse_by_classes(
        &mut self,
        desired: &DesiredClasses,
        newcomers: impl Fn() -> BTreeSet<Text>,
    ) -> bool {
        let quota = self.tenants.quotas.namespace_policy_entries;
        let room = self.tenants.quotas.room(MapId::PolicyRules);
        let entries = desired.entries_by_namespace();
        if entries.values().all(|&entries| entries <= quota) && entries.values().sum::<usize>() <= room {
            return false;
        }

        let mut charges = desired.charges(&newcomers());
        // Cluster policies are never refused, but the namespaces always keep a quarter of the room.
        let cluster = charges.remove("").map_or(0, |charge| charge.entries);
        let is_crowded = charges.values().map(|charge| charge.entries).sum::<usize>()
            > room.saturating_sub(cluster).max(room / 4);
        let worst = charges.into_iter().max_by_key(|(_, it)| (self.excess(&it.own).is_some(), it.entries));
        let Some((namespace, charge)) = worst else { return false };
        let limit = quota.saturating_mul(PRODUCT_FACTOR);
        let cause = (self.excess(&charge.own))
            .or((charge.entries > limit).then_some(Cause::SplitPeers { entries: charge.entries, limit }))
            .or(is_crowded.then_some(Cause::NoRoom(MapId::PolicyRules)));
        cause.map(|cause| self.refuse_for_now(&namespace, charge.own, &cause)).is_some()
    }

    fn tenant(&mut self, namespace: &Text) -> &mut Tenant {
        self.tenants.tenants.entry(namespace.clone()).or_default()
    }

    fn invalidate_pods_of(&mut self, namespace: &Text) {
        let pods = self.tenants.pods.iter().filter(|(_, (its, _))| its == namespace);
        self.dirty_veths.extend(pods.map(|(&interface, _)| interface));
    }
}
