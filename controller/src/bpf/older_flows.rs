//! The maps that tell the programs of connections that are older than their hooks.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::{bytes_of, cast, pod_read_unaligned};
use tidegate_common::{FlowKey, Tuple, protocol};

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
}

impl Maps {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let open = |name| RawMap::open(&pin_dir.join(name));
        Ok(Self { flows: open(FLOWS)?, datagrams: open(DATAGRAMS)? })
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
