//! Fills the maps that tell the programs of the node's routing. They have no pins, so each agent starts on empty
//! ones, and fills them before its programs get a hook.

use std::collections::BTreeMap;
use std::convert::identity;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError};
use bytemuck::{Pod, cast};
use tidegate_common::routing::NextHop;
use tidegate_common::{Address, NetworkKey, maps};

use super::object::no_such;
use super::{Programs, clock};
use crate::host::RoutingTables;
use crate::sys::Plain;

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
                write_prefix(map, prefix_len, data, value)
            },
        );
        let (old, new) = (&mut written.source_addresses, &desired.source_addresses);
        let sources = self.update(maps::SOURCE_ADDRESSES.name, old, new, |map, (device, range), source| {
            let address = Address::from(range.addr());
            let bits = NextHop::HEAD_BITS + address.stored_bits(range.prefix_len());
            write_prefix(map, bits, NextHop::new(device, address), source.map(Address::from))
        });
        let (old, new) = (written, desired);
        let outcomes = [
            encrypted,
            sources,
            self.update_hash(maps::BRIDGE_PORTS.name, &mut old.bridge_ports, &new.bridge_ports, identity),
            self.update_hash(maps::FIRST_VETHS.name, &mut old.first_veths, &new.first_veths, identity),
            self.update_hash(
                maps::BRIDGED_PODS.name,
                &mut old.bridged_pods,
                &new.bridged_pods,
                Address::from,
            ),
            self.update_hash(maps::ROUTED_PODS.name, &mut old.routed_pods, &new.routed_pods, Address::from),
            // A tunnel's FDB is whole before XDP sends by the tunnel.
            self.update(
                maps::TUNNEL_ENDS.name,
                &mut old.upper.tunnel_ends,
                &new.upper.tunnel_ends,
                write_whole_key,
            ),
            self.update(
                maps::UPPER_DEVICES.name,
                &mut old.upper.devices,
                &new.upper.devices,
                write_whole_key,
            ),
            self.update_hash(maps::ARRIVALS.name, &mut old.upper.arrivals, &new.upper.arrivals, identity),
        ];
        old.shaped.clone_from(&new.shaped);
        if old.hazards != new.hazards {
            Array::try_from(self.map(maps::HAZARDS.name)?)?.set(0, new.hazards, 0)?;
            old.hazards = new.hazards;
        }
        outcomes.into_iter().collect()
    }

    /// Lets XDP trust `tunnel_ends` for that much longer.
    pub fn renew_fdb_lease(&mut self, life: Duration) -> Result<()> {
        let deadline = clock::now()? + life.as_secs() as u32;
        Array::try_from(self.map(maps::FDB_LEASE.name)?)?
            .set(0, deadline, 0)
            .context("cannot write fdb_lease")
    }

    fn update_hash<K: Ord + Copy, V: Pod + PartialEq, Stored: Pod>(
        &mut self,
        name: &str,
        written: &mut BTreeMap<K, V>,
        desired: &BTreeMap<K, V>,
        stored: fn(K) -> Stored,
    ) -> Result<()> {
        self.update(name, written, desired, |map, key, value| {
            let mut map = HashMap::<_, Plain<Stored>, Plain<V>>::try_from(map)?;
            match value {
                Some(value) => map.insert(Plain(stored(key)), Plain(value), 0),
                None => map.remove(&Plain(stored(key))),
            }
        })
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

/// For a trie that serves as a hash map.
fn write_whole_key<K: Pod, V: Pod>(map: &mut Map, key: K, value: Option<V>) -> Result<(), MapError> {
    write_prefix(map, 8 * size_of::<K>() as u32, key, value)
}

fn write_prefix<K: Pod, V: Pod>(map: &mut Map, bits: u32, key: K, value: Option<V>) -> Result<(), MapError> {
    let mut trie = LpmTrie::<_, Plain<K>, Plain<V>>::try_from(map)?;
    let key = Key::new(bits, Plain(key));
    match value {
        Some(value) => trie.insert(&key, Plain(value), 0),
        None => trie.remove(&key),
    }
}
