//! The ids of backend sets.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::SetId;

use super::frontend::SetKey;
use super::index::Index;
use crate::groups::Groups;
use crate::model::Name;
use crate::{Owner, Tables};

#[derive(Clone, Debug, Default)]
pub(super) struct SetIds {
    assigned: Groups<Name, (SetKey, SetId)>,
    /// Sets that no Service needs, and that are not deleted from the tables yet.
    pub retired: BTreeMap<SetId, Owner>,
    /// Ids only count up, because flows and affinity entries remember them.
    last: u32,
}

impl SetIds {
    /// Gives each installed set to the Service port that its frontends now belong to, and retires the rest.
    pub(super) fn recover(index: &Index, tables: &Tables) -> Self {
        let mut installed: BTreeSet<SetId> = tables.backend_sets.keys().copied().collect();
        installed.extend(tables.backend_slots.keys().map(|key| key.set));
        installed.extend(tables.backend_members.keys().map(|key| key.set));
        installed.extend(tables.maglev_rows.keys().map(|key| key.set));
        let mut heirs = Groups::default();
        for (key, frontend) in tables.frontends.iter() {
            let ids = [frontend.internal_set, frontend.external_set];
            installed.extend(ids);
            if let Some((claim, service)) = index.holder(key) {
                ids.into_iter()
                    .zip(claim.sets(service))
                    .for_each(|(id, set)| heirs.insert(id, (&claim.service, set)));
            }
        }

        let mut ids = Self { last: installed.last().map_or(0, |set| set.id), ..Self::default() };
        for id in installed {
            let heirs = heirs.get(&id);
            // If the set's frontends now belong to different Service ports, reusing it would send some to the wrong
            // backends.
            let heir = heirs.first().filter(|(service, set)| {
                heirs.iter().all(|(other, its)| other == service && its.port_name == set.port_name)
                    && ids.get(service, set).is_none()
            });
            match heir {
                Some((service, set)) => ids.assigned.insert((*service).clone(), (set.clone(), id)),
                None => _ = ids.retired.insert(id, Owner::FormerService),
            }
        }
        ids
    }

    pub(super) fn of(&self, service: &Name) -> &[(SetKey, SetId)] {
        self.assigned.get(service)
    }

    pub(super) fn get(&self, service: &Name, set: &SetKey) -> Option<SetId> {
        let sets = self.of(service);
        sets.binary_search_by(|(other, _)| other.cmp(set)).ok().map(|found| sets[found].1)
    }

    /// Leaves the Service with an id for each of `needed`, and no others.
    pub(super) fn assign(&mut self, service: &Name, mut needed: BTreeSet<SetKey>, tables: &Tables) {
        for entry in self.of(service).to_vec() {
            if !needed.remove(&entry.0) {
                self.assigned.remove(service, &entry);
                self.retired.insert(entry.1, Owner::Service(service.clone()));
            }
        }
        for set in needed {
            let id = self.next(tables);
            self.assigned.insert(service.clone(), (set, id));
        }
    }

    fn next(&mut self, tables: &Tables) -> SetId {
        loop {
            self.last = self.last.wrapping_add(1);
            let id = SetId { id: self.last };
            if id != SetId::NONE && !tables.backend_sets.contains_key(&id) && !self.retired.contains_key(&id)
            {
                return id;
            }
        }
    }
}
