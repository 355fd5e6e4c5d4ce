//! The maps that tell the programs of connections that are older than their hooks.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::{bytes_of, cast, pod_read_unaligned};
use tidegate_common::{Address, Backend, FlowKey, Frontend, FrontendKey, MemberKey, Tuple, protocol};
use tidegate_core::MapId;

use super::RawMap;

const FLOWS: &str = "older_flows";
const DATAGRAMS: &str = "older_datagrams";

/// A [`FlowKey`] that can be hashed.
pub(crate) type Key = [u64; size_of::<FlowKey>() / 8];
/// From a client's packet to the real client and the real server.
pub(crate) type Entries = HashMap<Key, Tuple>;

pub(crate) fn key(protocol: u8, tuple: Tuple) -> Key {
    cast(FlowKey { tuple, protocol, side: 0, _pad: [0; 2] })
}

pub(crate) struct Maps {
    flows: RawMap,
    datagrams: RawMap,
    frontends: RawMap,
    members: RawMap,
    node_addresses: RawMap,
}

impl Maps {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let open = |name| RawMap::open(&pin_dir.join(name));
        Ok(Self {
            flows: open(FLOWS)?,
            datagrams: open(DATAGRAMS)?,
            frontends: open(MapId::Frontends.name())?,
            members: open(MapId::BackendMembers.name())?,
            node_addresses: open(MapId::NodeAddresses.name())?,
        })
    }

    pub fn capacity(&self) -> usize {
        self.flows.capacity() as usize
    }

    pub fn read(&self) -> Result<Entries> {
        let mut entries = Entries::new();
        self.flows
            .visit(|key, ends| _ = entries.insert(pod_read_unaligned(key), pod_read_unaligned(ends)))?;
        Ok(entries)
    }

    /// Whether a datagram is for a Service, and its translation for a backend that the Service no longer has.
    pub fn has_lost_backend(&self, datagram: &Tuple, translated: &Tuple) -> io::Result<bool> {
        let frontend_at = |address| {
            let key =
                FrontendKey { address, port: datagram.destination_port, protocol: protocol::UDP, _pad: 0 };
            self.frontends.get(bytes_of(&key))
        };
        let address = datagram.destination;
        let frontend = match frontend_at(address)? {
            None if self.node_addresses.get(bytes_of(&address))?.is_some() => {
                frontend_at(Address::any(address.family()))?
            }
            found => found,
        };
        let Some(frontend) = frontend.map(|it| pod_read_unaligned::<Frontend>(&it)) else { return Ok(false) };
        let backend = Backend::new(translated.destination, translated.destination_port);
        let lacks = |set| self.members.get(bytes_of(&MemberKey { set, backend })).map(|it| it.is_none());
        Ok(lacks(frontend.internal_set)? && lacks(frontend.external_set)?)
    }

    /// `listed` is what [`Self::read`] gave. The flag is up for as long as any datagram's entry is there.
    pub fn replace(&self, listed: &Entries, wanted: &Entries) -> Result<()> {
        let is_datagram = |key: &Key| cast::<Key, FlowKey>(*key).protocol != protocol::TCP;
        let flag = |is_up: bool| self.datagrams.put(bytes_of(&0_u32), bytes_of(&u32::from(is_up)));
        let write = || {
            listed
                .keys()
                .filter(|key| !wanted.contains_key(*key))
                .try_for_each(|key| self.flows.delete(bytes_of(key)))?;
            flag(wanted.keys().any(is_datagram))?;
            let mut missing = wanted.iter().filter(|&(key, ends)| listed.get(key) != Some(ends));
            missing.try_for_each(|(key, ends)| self.flows.put(bytes_of(key), bytes_of(ends)))
        };
        write().with_context(|| format!("cannot write to {FLOWS}"))
    }
}
