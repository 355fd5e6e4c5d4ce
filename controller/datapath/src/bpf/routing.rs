//! Fills the maps that tell the programs of the node's routing. They have no pins, so each agent starts on empty
//! ones, and fills them before its programs get a hook.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError};
use bytemuck::cast;
use tidegate_common::routing::{Bridge, NextHop};
use tidegate_common::{Address, InterfaceIndex, NetworkKey, maps};

use super::Programs;
use super::object::no_such;
use crate::host::RoutingTables;

/// The next hops that XDP sends to. The programs need the map for as long as more of them may load.
pub struct NextHops(HashMap<MapData, [u8; size_of::<NextHop>()], u32>);

impl NextHops {
    /// Those that were used since the last call.
    pub fn take_used(&mut self) -> Vec<NextHop> {
        let mut keys = Vec::from_iter(self.0.keys().map_while(Result::ok).take(maps::NEXT_HOPS.capacity));
        keys.retain(|key| self.0.remove(key).is_ok());
        keys.into_iter().map(cast).collect()
    }
}

impl Programs {
    pub fn next_hops(&mut self) -> Result<NextHops> {
        let name = maps::NEXT_HOPS.name;
        let map = self.ebpf.take_map(name).ok_or_else(|| no_such("map", name))?;
        Ok(NextHops(map.try_into()?))
    }

    /// Brings the maps from `written` to `desired`, and keeps `written` true.
    pub fn write_routing(&mut self, written: &mut RoutingTables, desired: &RoutingTables) -> Result<()> {
        let encrypted = self.update(
            maps::ENCRYPTED.name,
            &mut written.encrypted,
            &desired.encrypted,
            |map, range, value| {
                let NetworkKey { prefix_len, data } = NetworkKey::new(range.addr(), range.prefix_len());
                let mut trie = LpmTrie::<_, [u8; 24], [u32; 9]>::try_from(map)?;
                let key = Key::new(prefix_len, cast(data));
                match value {
                    Some(covered) => trie.insert(&key, cast::<_, [u32; 9]>(covered), 0),
                    None => trie.remove(&key),
                }
            },
        );
        let (old, new) = (&mut written.source_addresses, &desired.source_addresses);
        let sources = self.update(maps::SOURCE_ADDRESSES.name, old, new, |map, (device, range), source| {
            let address = Address::from(range.addr());
            let bits = NextHop::HEAD_BITS + address.stored_bits(range.prefix_len());
            let mut trie = LpmTrie::<_, [u8; 24], [u8; 16]>::try_from(map)?;
            let key = Key::new(bits, cast(NextHop::new(device, address)));
            match source {
                Some(source) => trie.insert(&key, Address::from(source).octets, 0),
                None => trie.remove(&key),
            }
        });
        let by_device = |map: &mut Map, device: InterfaceIndex, other: Option<Bridge>| {
            let mut map = HashMap::<_, u32, [u8; 12]>::try_from(map)?;
            match other {
                Some(other) => map.insert(device.id, cast::<_, [u8; 12]>(other), 0),
                None => map.remove(&device.id),
            }
        };
        let ports =
            self.update(maps::BRIDGE_PORTS.name, &mut written.bridge_ports, &desired.bridge_ports, by_device);
        let veths =
            self.update(maps::FIRST_VETHS.name, &mut written.first_veths, &desired.first_veths, by_device);
        let pods = self.update(
            maps::BRIDGED_PODS.name,
            &mut written.bridged_pods,
            &desired.bridged_pods,
            |map, pod, value| {
                let (mut map, key) = (HashMap::<_, [u8; 16], u32>::try_from(map)?, Address::from(pod).octets);
                if value.is_some() { map.insert(key, 0, 0) } else { map.remove(&key) }
            },
        );
        if written.hazards != desired.hazards {
            Array::try_from(self.map(maps::HAZARDS.name)?)?.set(0, desired.hazards, 0)?;
            written.hazards = desired.hazards;
        }
        encrypted.and(sources).and(ports).and(veths).and(pods)
    }

    /// For tests that change routes: makes the programs ignore the routes that they have cached.
    pub fn forget_cached_routes(&self) -> Result<()> {
        let Some(Map::Array(hazards)) = self.ebpf.map(maps::HAZARDS.name) else {
            return Err(no_such("array", "routing"));
        };
        let mut hazards = Array::<_, u32>::try_from(Map::Array(MapData::from_id(hazards.info()?.id())?))?;
        // A cached route holds for one value of this word, whose high half has no other use.
        Ok(hazards.set(0, hazards.get(&0, 0)?.wrapping_add(1 << 16), 0)?)
    }

    /// An entry that replaces another is there before the other goes.
    fn update<K: Ord + Copy, V: PartialEq + Copy>(
        &mut self,
        name: &str,
        written: &mut BTreeMap<K, V>,
        desired: &BTreeMap<K, V>,
        write: impl Fn(&mut Map, K, Option<V>) -> Result<(), MapError>,
    ) -> Result<()> {
        let puts = desired.iter().filter(|(key, value)| written.get(key) != Some(value));
        let deletions = written.keys().filter(|key| !desired.contains_key(key)).map(|&key| (key, None));
        let mut outcome = Ok(());
        for (key, value) in Vec::from_iter(puts.map(|(&key, &value)| (key, Some(value))).chain(deletions)) {
            match (write(self.map(name)?, key, value), value) {
                (Err(error), _) => outcome = Err(error),
                (Ok(()), Some(value)) => drop(written.insert(key, value)),
                (Ok(()), None) => drop(written.remove(&key)),
            }
        }
        outcome.with_context(|| format!("cannot write {name}"))
    }

    pub(super) fn map(&mut self, name: &str) -> Result<&mut Map> {
        self.ebpf.map_mut(name).ok_or_else(|| no_such("map", name))
    }
}
