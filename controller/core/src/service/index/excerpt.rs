//! The Services that a change can touch, with their objects and entries.

use std::collections::BTreeSet;

use super::Index;
use crate::model::{Event, Name, Text};
use crate::service::frontend::claims;
use crate::service::slots;
use crate::trie::{all_source_ranges, within};
use crate::{Op, Tables};

impl Index {
    pub(crate) fn zone(&self) -> Option<&Text> {
        self.zone.as_ref()
    }

    /// The Services that the change touches, with every rival for one of their frontends. A name may belong to slices
    /// whose Service does not exist.
    pub(crate) fn touched_by(&self, change: &[Event], takes_all: bool) -> BTreeSet<Name> {
        let rivals = |name: &Name, service| {
            let bids = claims(name, service).flat_map(|claim| self.claims.get(&claim.frontend.key()));
            BTreeSet::from_iter(bids.map(|claim| &claim.service)).into_iter().cloned()
        };
        let mut pending = Vec::from_iter(self.services.keys().take_while(|_| takes_all).cloned());
        for event in change {
            match event {
                Event::Service(name, new) => {
                    pending.push(name.clone());
                    pending.extend(new.iter().flat_map(|new| rivals(name, new)));
                }
                Event::EndpointSlice(name, new) => {
                    let versions = self.slice(name).into_iter().chain(new);
                    pending.extend(versions.map(|slice| Name::new(&name.namespace, &slice.service)));
                }
                _ => {}
            }
        }
        let mut touched = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if touched.insert(name.clone())
                && let Some(service) = self.service(&name)
            {
                pending.extend(rivals(&name, service));
            }
        }
        touched
    }

    pub(crate) fn events_of<'a>(&'a self, names: &'a BTreeSet<Name>) -> impl Iterator<Item = Event> {
        names.iter().flat_map(|name| {
            let slices = self.slices_of.get(name).iter().map(|slice| {
                let slice = Name::new(&name.namespace, slice);
                Event::EndpointSlice(slice.clone(), self.slice(&slice).cloned())
            });
            slices.chain([Event::Service(name.clone(), self.service(name).cloned())])
        })
    }

    pub(crate) fn entries_of(&self, names: &BTreeSet<Name>, tables: &Tables) -> Tables {
        let (mut copy, mut sets) = (Tables::default(), BTreeSet::new());
        for key in names.iter().flat_map(|name| self.held(name)).map(|(claim, _)| claim.frontend.key()) {
            let Some(&frontend) = tables.frontends.get(&key) else { continue };
            copy.apply(&Op::Frontend(key, Some(frontend)));
            sets.extend([frontend.internal_set, frontend.external_set]);
            for range in within(&tables.source_ranges, all_source_ranges(key)) {
                copy.apply(&Op::SourceRange(range, tables.source_ranges.get(&range).copied()));
            }
        }
        // The operations that would remove a set list all of its keys.
        for removal in sets.into_iter().flat_map(|set| slots::remove(tables, set)) {
            copy.apply(&match removal {
                Op::BackendSet(key, _) => Op::BackendSet(key, tables.backend_sets.get(&key).copied()),
                Op::BackendSlot(key, _) => Op::BackendSlot(key, tables.backend_slots.get(&key).copied()),
                Op::BackendMember(key, _) => {
                    Op::BackendMember(key, tables.backend_members.get(&key).copied())
                }
                Op::MaglevRow(key, _) => Op::MaglevRow(key, tables.maglev_rows.get(&key).copied()),
                other => other,
            });
        }
        copy
    }
}
