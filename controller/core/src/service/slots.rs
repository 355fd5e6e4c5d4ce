//! The operations that bring one backend set from its installed state to the desired one.

use std::collections::BTreeSet;

use bytemuck::Zeroable;
use tidegate_common::{Backend, Member, MemberKey, SetId, SlotKey};

use super::endpoints::Selection;
use super::maglev;
use crate::{Op, Tables};

/// Applied in the order of the fields, every slot below the count always holds a member, and no backend that stays is
/// ever missing.
pub(super) struct Update {
    pub additions: Vec<Op>,
    /// The Maglev table changes while a backend that moves is in both its slots, so that it keeps its flows.
    pub table: Vec<Op>,
    pub removals: Vec<Op>,
}

impl Update {
    pub(super) fn len(&self) -> usize {
        self.additions.len() + self.table.len() + self.removals.len()
    }

    pub(super) fn into_ops(self) -> impl Iterator<Item = Op> {
        [self.additions, self.table, self.removals].into_iter().flatten()
    }
}

pub(super) fn update(tables: &Tables, set: SetId, desired: &Selection, is_hashed: bool) -> Update {
    let member_puts = |draining| {
        (desired.members.iter())
            .map(move |(&backend, &member)| (MemberKey { set, backend }, member))
            .filter(move |(key, member)| {
                member.draining == draining && tables.backend_members.get(key) != Some(member)
            })
            .map(|(key, member)| Op::BackendMember(key, Some(member)))
    };
    let count_put = (tables.backend_sets.get(&set) != Some(&desired.set))
        .then_some(Op::BackendSet(set, Some(desired.set)));
    let departed = members(tables, set).filter(|key| !desired.members.contains_key(&key.backend));

    let slots = place(tables, set, desired);
    let slot_puts = ((0..).zip(&slots).map(|(slot, backend)| (SlotKey { set, slot }, backend)))
        .filter(|(key, backend)| tables.backend_slots.get(key) != Some(backend))
        .map(|(key, &backend)| Op::BackendSlot(key, Some(backend)));
    Update {
        additions: member_puts(0).chain(slot_puts).collect(),
        table: maglev::update(tables, set, if is_hashed { &slots } else { &[] }),
        removals: (count_put.into_iter())
            .chain(slot_deletes(tables, set, desired.set.count))
            .chain(member_puts(1))
            .chain(departed.map(|key| Op::BackendMember(key, None)))
            .collect(),
    }
}

pub(super) fn remove(tables: &Tables, set: SetId) -> impl Iterator<Item = Op> {
    let count_delete = tables.backend_sets.contains_key(&set).then_some(Op::BackendSet(set, None));
    let member_deletes = members(tables, set).map(|key| Op::BackendMember(key, None));
    maglev::remove(tables, set).chain(count_delete).chain(slot_deletes(tables, set, 0)).chain(member_deletes)
}

/// A backend keeps its slot if that is below the new count. The others fill the holes.
fn place(tables: &Tables, set: SetId, desired: &Selection) -> Vec<Backend> {
    let active = desired.members.iter().filter(|(_, member)| **member == Member { draining: 0 });
    let mut unplaced: BTreeSet<Backend> = active.map(|(backend, _)| *backend).collect();
    let kept = Vec::from_iter(
        (0..desired.set.count).map(|slot| unplaced.take(tables.backend_slots.get(&SlotKey { set, slot })?)),
    );
    kept.into_iter().filter_map(|backend| backend.or_else(|| unplaced.pop_first())).collect()
}

fn slot_deletes(tables: &Tables, set: SetId, first: u32) -> impl Iterator<Item = Op> {
    let spare = SlotKey { set, slot: first }..=SlotKey { set, slot: u32::MAX };
    tables.backend_slots.range(spare).map(|(&key, _)| Op::BackendSlot(key, None))
}

fn members(tables: &Tables, set: SetId) -> impl Iterator<Item = MemberKey> {
    let onwards = tables.backend_members.range(MemberKey { set, backend: Backend::zeroed() }..);
    onwards.map(|(&key, _)| key).take_while(move |key| key.set == set)
}
