//! The maps that tell the programs of connections that are older than their hooks.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::{bytes_of, cast, pod_read_unaligned};
use tidegate_common::{Backend, FlowKey, FrontendKey, MemberKey, Tuple, maps, older, protocol};

use super::{RawMap, pins};

/// A [`FlowKey`] that can be hashed.
pub type Key = [u64; size_of::<FlowKey>() / 8];
/// From a client's packet to the real client and the real server.
pub type Entries = HashMap<Key, Tuple>;

pub fn key(protocol: u8, tuple: Tuple) -> Key {
    cast(FlowKey { tuple, protocol, side: 0, _pad: [0; 2] })
}

pub struct Maps {
    flows: RawMap,
    kinds: RawMap,
    frontends: RawMap,
    members: RawMap,
    node_addresses: RawMap,
}

impl Maps {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let open = |map| pins::open(pin_dir, map);
        Ok(Self {
            flows: open(&maps::OLDER_FLOWS)?,
            kinds: open(&maps::OLDER_KINDS)?,
            frontends: open(&maps::FRONTENDS)?,
            members: open(&maps::BACKEND_MEMBERS)?,
            node_addresses: open(&maps::NODE_ADDRESSES)?,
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
        let (address, port) = (datagram.destination, datagram.destination_port);
        let found = tidegate_core::find_frontend(
            FrontendKey { address, port, protocol: protocol::UDP, _pad: 0 },
            |key| io::Result::Ok(self.frontends.get(bytes_of(key))?.map(|it| pod_read_unaligned(&it))),
            |address| Ok(self.node_addresses.get(bytes_of(address))?.is_some()),
        );
        let Some((_, frontend)) = found? else { return Ok(false) };
        let backend = Backend::new(translated.destination, translated.destination_port);
        let lacks = |set| self.members.get(bytes_of(&MemberKey { set, backend })).map(|it| it.is_none());
        Ok(lacks(frontend.internal_set)? && lacks(frontend.external_set)?)
    }

    /// `listed` is what [`Self::read`] gave. A kind's bit is set for as long as any entry of it is there.
    pub fn replace(&self, listed: &Entries, desired: &Entries) -> Result<()> {
        let kinds_of = |(key, ends): (&Key, &Tuple)| {
            let key: FlowKey = cast(*key);
            let is_masqueraded = (key.tuple.source, key.tuple.source_port) != (ends.source, ends.source_port);
            let datagrams = if key.protocol == protocol::TCP { 0 } else { older::DATAGRAMS };
            datagrams | if is_masqueraded { older::MASQUERADED } else { 0 }
        };
        let kinds = desired.iter().map(kinds_of).fold(0, |all, one| all | one);
        let write = || {
            listed
                .keys()
                .filter(|key| !desired.contains_key(*key))
                .try_for_each(|key| self.flows.delete(bytes_of(key)))?;
            self.kinds.put(bytes_of(&0_u32), bytes_of(&kinds))?;
            let mut missing = desired.iter().filter(|&(key, ends)| listed.get(key) != Some(ends));
            missing.try_for_each(|(key, ends)| self.flows.put(bytes_of(key), bytes_of(ends)))
        };
        write().with_context(|| format!("cannot write to {}", maps::OLDER_FLOWS.name))
    }
}
