//! Which Services get room in the maps, and which get Maglev tables.
//!
//! When a map is short of room, the namespace that takes the most loses its newest Service first.

use std::collections::{BTreeMap, BinaryHeap};
use std::mem;

use super::demand::{Demand, MAPS};
use crate::MapId;
use crate::model::{Name, Text, Timestamp};
use crate::quota::{Cause, Quotas};

/// The steps that a Service may take for each entry of its quota. A step is one comparison of port names.
const STEPS_PER_ENTRY: usize = 100;

pub(super) type Refusals = BTreeMap<Name, Cause>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Account {
    pub created: Timestamp,
    pub demand: Demand,
}

#[derive(Clone, Debug, Default)]
struct Tenant {
    /// Only the Services that are within their own quota.
    accounts: BTreeMap<Text, Account>,
    total: Demand,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    quotas: Quotas,
    tenants: BTreeMap<Text, Tenant>,
    /// The total demand that has not been refused.
    granted: Demand,
    /// Services that are over their own quota, and those whose Maglev tables would take them over it.
    too_large: Refusals,
    too_many_tables: Refusals,
    /// Services that lost their room to others, and those that lost only their Maglev tables.
    displaced: Refusals,
    unhashed: Refusals,
    is_due: bool,
}

impl Ledger {
    /// Each Service must then be [set](Self::set) again.
    pub(super) fn set_quotas(&mut self, quotas: Quotas) {
        (self.quotas, self.is_due) = (quotas, true);
    }

    pub(super) fn serves(&self, name: &Name) -> bool {
        !self.too_large.contains_key(name) && !self.displaced.contains_key(name)
    }

    pub(super) fn hashes(&self, name: &Name) -> bool {
        !self.too_many_tables.contains_key(name) && !self.unhashed.contains_key(name)
    }

    pub(crate) fn refused_services(&self) -> impl Iterator<Item = (&Name, &Cause)> {
        self.too_large.iter().chain(&self.displaced)
    }

    pub(crate) fn refused_tables(&self) -> impl Iterator<Item = (&Name, &Cause)> {
        self.too_many_tables.iter().chain(&self.unhashed)
    }

    /// Records a Service's demand, and the steps to plan it. If it may not fit, the Service is not served before the
    /// next [`Self::rebalance`].
    pub(super) fn set(&mut self, name: &Name, request: Option<(Account, usize)>) {
        let new = self.within_own_quota(name, request);
        let tenant = self.tenants.entry(name.namespace.clone()).or_default();
        let old = match new {
            Some(account) => tenant.accounts.insert(name.name.clone(), account),
            None => tenant.accounts.remove(&name.name),
        };
        let [old_demand, new_demand] = [old, new].map(|it| it.map(|it| it.demand).unwrap_or_default());
        tenant.total += new_demand;
        tenant.total -= old_demand;
        let is_over_quota = tenant.total.entries() > self.quotas.namespace_service_entries;
        if tenant.accounts.is_empty() {
            self.tenants.remove(&name.namespace);
        }
        if old == new {
            return;
        }

        self.granted -= self.grant(name, old_demand);
        let has_any = |refusals: &Refusals| {
            let first = Name { namespace: name.namespace.clone(), name: Text::default() };
            refusals.range(first..).next().is_some_and(|(other, _)| other.namespace == name.namespace)
        };
        self.is_due |= has_any(&self.displaced)
            || (old_demand.maglev_rows != new_demand.maglev_rows && has_any(&self.unhashed));
        let mut granted = self.granted;
        granted += self.grant(name, new_demand);
        let crowded = MAPS.into_iter().find(|&map| granted.in_map(map) > self.quotas.room(map));
        if new.is_none() {
            self.displaced.remove(name);
            self.unhashed.remove(name);
        } else if is_over_quota || crowded.is_some() {
            let over_quota = Cause::NamespaceServices { quota: self.quotas.namespace_service_entries };
            self.displaced.insert(name.clone(), crowded.map_or(over_quota, Cause::NoRoom));
            self.is_due = true;
        } else {
            self.granted = granted;
            self.is_due |= granted.in_map(MapId::MaglevRows) > self.quotas.room(MapId::MaglevRows);
        }
    }

    fn within_own_quota(&mut self, name: &Name, request: Option<(Account, usize)>) -> Option<Account> {
        self.too_large.remove(name);
        self.too_many_tables.remove(name);
        let (mut account, steps) = request?;
        let (needed, quota) = (account.demand.entries(), self.quotas.service_entries);
        let (with_tables, work) =
            (needed + account.demand.in_map(MapId::MaglevRows), quota.saturating_mul(STEPS_PER_ENTRY));
        if needed > quota {
            self.too_large.insert(name.clone(), Cause::ServiceEntries { needed, quota });
            return None;
        } else if steps > work {
            self.too_large.insert(name.clone(), Cause::ServiceWork { needed: steps, quota: work });
            return None;
        } else if with_tables > quota {
            self.too_many_tables.insert(name.clone(), Cause::ServiceEntries { needed: with_tables, quota });
            account.demand.maglev_rows = 0;
        }
        Some(account)
    }

    fn grant(&self, name: &Name, mut demand: Demand) -> Demand {
        if self.unhashed.contains_key(name) {
            demand.maglev_rows = 0;
        }
        if self.displaced.contains_key(name) { Demand::default() } else { demand }
    }

    /// Makes a rebalance due if anything is displaced. Room that another namespace frees is handed out only after this
    /// call, so that each of its changes stays cheap.
    pub(crate) fn reconsider(&mut self) {
        self.is_due |= !self.displaced.is_empty() || !self.unhashed.is_empty();
    }

    /// Divides the maps among the Services again, if that is due. Returns the Services whose admission may have
    /// changed, each with whether it was served and whether it could have Maglev tables.
    pub(super) fn rebalance(&mut self) -> BTreeMap<Name, (bool, bool)> {
        if !mem::take(&mut self.is_due) {
            return BTreeMap::new();
        }
        let totals = self.tenants.iter().map(|(namespace, tenant)| (namespace, tenant.total)).collect();
        let mut sharing = Sharing { tenants: &self.tenants, totals, displaced: Refusals::new() };
        sharing.keep_to_quota(self.quotas.namespace_service_entries);
        for map in MAPS {
            let losers = sharing.make_fit(map, self.quotas.room(map), |demand| demand);
            sharing.displaced.extend(losers);
        }
        let unhashed = sharing.make_fit(MapId::MaglevRows, self.quotas.room(MapId::MaglevRows), |demand| {
            let mut tables = Demand::default();
            tables.maglev_rows = demand.maglev_rows;
            tables
        });
        let Sharing { totals, displaced, .. } = sharing;
        self.granted = Demand::default();
        totals.into_values().for_each(|total| self.granted += total);

        let changed = (differences(&self.displaced, &displaced)
            .chain(differences(&self.unhashed, &unhashed)))
        .map(|name| (name.clone(), (self.serves(name), self.hashes(name))))
        .collect();
        (self.displaced, self.unhashed) = (displaced, unhashed);
        changed
    }
}

fn differences<'a>(one: &'a Refusals, other: &'a Refusals) -> impl Iterator<Item = &'a Name> {
    let only = |here: &'a Refusals, there: &'a Refusals| here.keys().filter(|name| !there.contains_key(name));
    only(one, other).chain(only(other, one))
}

/// One rebalance. It starts with every Service admitted, and displaces some until the rest fit.
struct Sharing<'a> {
    tenants: &'a BTreeMap<Text, Tenant>,
    totals: BTreeMap<&'a Text, Demand>,
    displaced: Refusals,
}

impl Sharing<'_> {
    /// The namespace's admitted Services whose `amount` is not zero, with the newest on top.
    fn queue(&self, namespace: &Text, amount: impl Fn(&Demand) -> usize) -> BinaryHeap<(Timestamp, Name)> {
        (self.tenants[namespace].accounts.iter())
            .filter(|(_, account)| amount(&account.demand) > 0)
            .map(|(name, it)| (it.created, Name { namespace: namespace.clone(), name: name.clone() }))
            .filter(|(_, name)| !self.displaced.contains_key(name))
            .collect()
    }

    fn demand(&self, name: &Name) -> Demand {
        self.tenants[&name.namespace].accounts[&name.name].demand
    }

    fn keep_to_quota(&mut self, quota: usize) {
        for (namespace, tenant) in self.tenants.iter().filter(|(_, it)| it.total.entries() > quota) {
            let (mut queue, mut total) = (self.queue(namespace, Demand::entries), tenant.total);
            while total.entries() > quota
                && let Some((_, name)) = queue.pop()
            {
                total -= self.demand(&name);
                self.displaced.insert(name, Cause::NamespaceServices { quota });
            }
            self.totals.insert(namespace, total);
        }
    }

    /// Picks Services until `map` fits in `room`, and returns them. `loss` gives the part of its demand that each gives
    /// up.
    fn make_fit(&mut self, map: MapId, room: usize, loss: impl Fn(Demand) -> Demand) -> Refusals {
        let mut takers: BinaryHeap<_> =
            self.totals.iter().map(|(&namespace, total)| (total.in_map(map), namespace)).collect();
        let mut taken: usize = takers.iter().map(|(entries, _)| entries).sum();
        let (mut queues, mut losers) = (BTreeMap::new(), Refusals::new());
        while taken > room
            && let Some((entries, namespace)) = takers.pop()
        {
            let queue = queues.entry(namespace).or_insert_with(|| self.queue(namespace, |it| it.in_map(map)));
            let Some((_, name)) = queue.pop() else { continue };
            let lost = loss(self.demand(&name));
            self.totals.entry(namespace).and_modify(|total| *total -= lost);
            taken -= lost.in_map(map);
            takers.push((entries - lost.in_map(map), namespace));
            losers.insert(name, Cause::NoRoom(map));
        }
        losers
    }
}
