//! The keys and values of the registry's planned maps: the operations on them, and the controller's copy.

use std::collections::BTreeMap;
use std::ops::Deref;

use bytemuck::{Pod, bytes_of, try_pod_read_unaligned};
use tidegate_common::maglev::{Row, RowKey};
pub use tidegate_common::maps::{MapId, Table};
use tidegate_common::{
    Address, Backend, BackendSet, Epoch, Family, Frontend, FrontendKey, Interface, InterfaceIndex, Member,
    MemberKey, NetworkKey, Present, RuleKey, SetId, SlotKey, SourceRangeKey, StagedClass, StagedPod,
    StagedVerdict,
};

use crate::store::{MapStore, StoreError};

/// The copy of one map. It reads as a `BTreeMap`, and changes only through [`Tables::apply`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entries<K, V> {
    entries: BTreeMap<K, V>,
    ipv6: usize,
}

impl<K, V> Default for Entries<K, V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), ipv6: 0 }
    }
}

impl<K, V> Deref for Entries<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

type IsIpv6<K, V> = fn(&K, &V) -> bool;

impl<K: Pod + Ord, V: Pod> Entries<K, V> {
    fn read(store: &(impl MapStore + ?Sized), map: MapId, is_ipv6: IsIpv6<K, V>) -> Result<Self, StoreError> {
        let (mut entries, mut fits) = (Vec::new(), true);
        store.visit(
            map,
            &mut |key, value| match (try_pod_read_unaligned(key), try_pod_read_unaligned(value)) {
                (Ok(key), Ok(value)) => entries.push((key, value)),
                _ => fits = false,
            },
        )?;
        if !fits {
            return Err(StoreError::Other(format!("{map} has another version's layout")));
        }
        // Built in one go, a tree has no empty places.
        let entries = BTreeMap::from_iter(entries);
        Ok(Self { ipv6: entries.iter().filter(|(key, value)| is_ipv6(key, value)).count(), entries })
    }

    fn differences(&self, found: &Self) -> impl Iterator<Item = (K, Option<V>)>
    where
        V: PartialEq,
    {
        let wrong = self.iter().filter(|&(key, value)| found.get(key) != Some(value));
        let foreign = found.keys().filter(|key| !self.contains_key(key));
        wrong.map(|(&key, &value)| (key, Some(value))).chain(foreign.map(|&key| (key, None)))
    }

    fn set(&mut self, key: K, value: Option<V>, is_ipv6: IsIpv6<K, V>) {
        let old = match value {
            Some(value) => self.entries.insert(key, value),
            None => self.entries.remove(&key),
        };
        let count = |value: Option<V>| usize::from(value.is_some_and(|value| is_ipv6(&key, &value)));
        self.ipv6 = self.ipv6 + count(value) - count(old);
    }
}

macro_rules! maps {
    ($($id:ident, $field:ident, $op:ident($key:ty, $value:ty), $is_ipv6:expr;)+) => {
        /// One map operation. A value of `None` deletes the key.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Op {
            $($op($key, Option<$value>),)+
            /// Sets `policy_epoch`.
            Commit(Epoch),
        }

        impl Op {
            /// `None` for the commit.
            pub fn map(&self) -> Option<MapId> {
                match self {
                    $(Self::$op(..) => Some(MapId::$id),)+
                    Self::Commit(_) => None,
                }
            }

            pub fn is_delete(&self) -> bool {
                matches!(self, $(Self::$op(_, None))|+)
            }

            pub(crate) fn puts_ipv6(&self) -> bool {
                match self {
                    $(Self::$op(key, Some(value)) => {
                        let is_ipv6: IsIpv6<$key, $value> = $is_ipv6;
                        is_ipv6(key, value)
                    })+
                    _ => false,
                }
            }

            /// The key and the value, if it is a put.
            pub(crate) fn entry(&self) -> Option<(&[u8], &[u8])> {
                match self {
                    $(Self::$op(key, Some(value)) => Some((bytes_of(key), bytes_of(value))),)+
                    _ => None,
                }
            }

            pub fn write_to(&self, store: &mut (impl MapStore + ?Sized)) -> Result<(), StoreError> {
                match self {
                    $(
                        Self::$op(key, Some(value)) => store.put(MapId::$id, bytes_of(key), bytes_of(value)),
                        Self::$op(key, None) => store.delete(MapId::$id, bytes_of(key)),
                    )+
                    Self::Commit(epoch) => store.commit(*epoch),
                }
            }
        }

        /// The controller's copy of the maps.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct Tables {
            $(pub $field: Entries<$key, $value>,)+
            pub epoch: Epoch,
        }

        impl Tables {
            pub fn read(store: &(impl MapStore + ?Sized)) -> Result<Self, StoreError> {
                Ok(Self {
                    $($field: Entries::<$key, $value>::read(store, MapId::$id, $is_ipv6)?,)+
                    epoch: store.epoch()?,
                })
            }

            pub fn apply(&mut self, op: &Op) {
                match *op {
                    $(Op::$op(key, value) => self.$field.set(key, value, $is_ipv6),)+
                    Op::Commit(epoch) => self.epoch = epoch,
                }
            }

            pub(crate) fn visit(&self, mut visitor: impl FnMut(MapId, &[u8], &[u8])) {
                $(self.$field.iter().for_each(|(key, value)| visitor(MapId::$id, bytes_of(key), bytes_of(value)));)+
            }

            /// What would make `found` equal to these tables, except for the keys to `skip`.
            pub(crate) fn differences(&self, found: &Self, skip: impl Fn(MapId, &[u8]) -> bool) -> Vec<Op> {
                let mut ops = Vec::new();
                $(if self.$field != found.$field {
                    let differing = self.$field.differences(&found.$field);
                    let differing = differing.filter(|(key, _)| !skip(MapId::$id, bytes_of(key)));
                    ops.extend(differing.map(|(key, value)| Op::$op(key, value)));
                })+
                ops
            }

            pub fn len(&self, map: MapId) -> usize {
                match map {
                    $(MapId::$id => self.$field.len(),)+
                }
            }

            /// Entries that have no family count as IPv4, so the two families add up to [`Self::len`].
            pub fn len_by_family(&self, map: MapId, family: Family) -> usize {
                let ipv6 = match map {
                    $(MapId::$id => self.$field.ipv6,)+
                };
                if family == Family::V6 { ipv6 } else { self.len(map) - ipv6 }
            }
        }
    };
}

fn is_ipv6(address: &Address) -> bool {
    address.family() == Family::V6
}

maps! {
    Frontends, frontends, Frontend(FrontendKey, Frontend), |key, _| is_ipv6(&key.address);
    BackendSets, backend_sets, BackendSet(SetId, BackendSet), |_, set| set.family == Family::V6 as u8;
    BackendSlots, backend_slots, BackendSlot(SlotKey, Backend), |_, backend| is_ipv6(&backend.address);
    BackendMembers, backend_members, BackendMember(MemberKey, Member), |key, _| is_ipv6(&key.backend.address);
    SourceRanges, source_ranges, SourceRange(SourceRangeKey, Present),
        |key, _| is_ipv6(&key.data.frontend.address);
    NodeAddresses, node_addresses, NodeAddress(Address, Present), |address, _| is_ipv6(address);
    PodRanges, pod_ranges, PodRange(NetworkKey, Present), |key, _| is_ipv6(&key.data.address);
    Interfaces, interfaces, Interface(InterfaceIndex, Interface), |_, _| false;
    PolicyPods, policy_pods, PolicyPod(InterfaceIndex, StagedPod), |_, _| false;
    PolicyPeers, policy_peers, PolicyPeer(NetworkKey, StagedClass), |key, _| is_ipv6(&key.data.address);
    PolicyRules, policy_rules, PolicyRule(RuleKey, StagedVerdict), |_, _| false;
    MaglevRows, maglev_rows, MaglevRow(RowKey, Row), |_, _| false;
}
