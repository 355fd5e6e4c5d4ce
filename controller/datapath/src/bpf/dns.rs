//! What pods have learnt from DNS, and the resolvers that they learn from. The programs need none of this to go on.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use nix::net::if_::if_nameindex;
use tidegate_common::dns::{Bucket, Client, InUse, LearntAddress, LearntName, Place, Server};
use tidegate_common::{Address, InterfaceIndex, Present, maps};
use tidegate_core::model::DomainName;

use super::{RawMap, check_layout, clock, pins};

pub struct Dns {
    servers: RawMap,
    in_use: RawMap,
    clients: RawMap,
    buffers: RawMap,
    addresses: RawMap,
    names: RawMap,
}

/// One address of one name, as one pod has learnt it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Learnt {
    pub name: DomainName,
    pub address: IpAddr,
    /// The last second on the monotonic clock in which it allows a new connection.
    pub deadline: u32,
    /// The seconds since then, if it has passed.
    pub expired: Option<u32>,
}

/// The key of a trie, with all of its bits.
fn whole<T: Pod>(data: &T) -> Vec<u8> {
    [&(8 * size_of::<T>() as u32).to_ne_bytes(), bytes_of(data)].concat()
}

fn get<V: Pod>(map: &RawMap, key: &[u8]) -> io::Result<Option<V>> {
    Ok(map.get(key)?.map(|value| pod_read_unaligned(&value)))
}

fn keys(map: &RawMap) -> io::Result<BTreeSet<Vec<u8>>> {
    let mut keys = BTreeSet::new();
    map.visit(|key, _| _ = keys.insert(key.into()))?;
    Ok(keys)
}

impl Dns {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_layout(pin_dir)?;
        let open = |map| pins::open(pin_dir, map);
        Ok(Self {
            servers: open(&maps::DNS_SERVERS)?,
            in_use: open(&maps::DNS_IN_USE)?,
            clients: open(&maps::DNS_CLIENTS)?,
            buffers: open(&maps::DNS_BUFFERS)?,
            addresses: open(&maps::DNS_ADDRESSES)?,
            names: open(&maps::DNS_NAMES)?,
        })
    }

    /// A server that stays is trusted at every moment.
    pub fn set_servers(&self, servers: &BTreeSet<IpAddr>, grace: Duration) -> Result<()> {
        let desired = BTreeSet::from_iter(servers.iter().map(|&it| Address::from(it).octets.to_vec()));
        let value = Server::new(grace.as_secs().try_into().unwrap_or(u32::MAX));
        let write = || {
            keys(&self.servers)?.difference(&desired).try_for_each(|key| self.servers.delete(key))?;
            for key in &desired {
                if get(&self.servers, key)? != Some(value) {
                    self.servers.put(key, bytes_of(&value))?;
                }
            }
            io::Result::Ok(())
        };
        write().context("cannot write dns_servers")
    }

    /// Those that a rule or a connection has needed most lately come first.
    pub fn names_at(&self, pod: InterfaceIndex, address: IpAddr) -> Result<Vec<Learnt>> {
        self.learnt(pod, self.slots_at(pod, address)?)
    }

    /// In the same order.
    pub fn addresses_of(&self, pod: InterfaceIndex, name: &DomainName) -> Result<Vec<Learnt>> {
        let mut slots = Vec::new();
        for number in 0..Bucket::OF_A_POD {
            slots.extend(self.slots(Place::new(pod, number))?);
        }
        Ok(self.learnt(pod, slots)?.into_iter().filter(|it| it.name == *name).collect())
    }

    fn slots(&self, place: Place) -> io::Result<impl Iterator<Item = LearntAddress> + use<>> {
        let bucket = get::<Bucket>(&self.addresses, &whole(&place))?;
        Ok(bucket.into_iter().flat_map(|bucket| bucket.slots).filter(|slot| slot.link != 0))
    }

    fn slots_at(&self, pod: InterfaceIndex, address: IpAddr) -> io::Result<Vec<LearntAddress>> {
        let address = address.into();
        Ok(self.slots(Place::of_address(pod, &address))?.filter(|slot| slot.address == address).collect())
    }

    fn learnt(&self, pod: InterfaceIndex, mut slots: Vec<LearntAddress>) -> Result<Vec<Learnt>> {
        slots.sort_by_key(|slot| Reverse((slot.term.needed_until, slot.term.deadline)));
        let (now, mut all) = (clock::now()?, Vec::new());
        for LearntAddress { link, address, term, .. } in slots {
            let name = get::<LearntName>(&self.names, &whole(&Place::of_name(pod, link)))?;
            let name = name.filter(|it| it.link == link).and_then(|it| it.name.as_str().parse().ok());
            let expired = now.checked_sub(term.deadline).filter(|&seconds| seconds > 0);
            all.extend(name.map(|name| Learnt {
                name,
                address: address.ip(),
                deadline: term.deadline,
                expired,
            }));
        }
        Ok(all)
    }

    /// The veths that have sent or received DNS while a rule selected their pod.
    pub fn pods(&self) -> io::Result<BTreeSet<InterfaceIndex>> {
        Ok(keys(&self.clients)?.iter().map(|key| pod_read_unaligned(key)).collect())
    }

    /// Forgets those of the [`Self::pods`] whose veth has gone.
    pub fn forget_departed(&self, mut pods: BTreeSet<InterfaceIndex>) -> Result<()> {
        if !pods.is_empty() {
            if_nameindex()?.iter().for_each(|it| _ = pods.remove(&InterfaceIndex { id: it.index() }));
        }
        pods.into_iter().try_for_each(|pod| self.forget(pod))
    }

    /// For a veth that has gone. Another pod's may get its index.
    pub fn forget(&self, pod: InterfaceIndex) -> Result<()> {
        if self.clients.get(bytes_of(&pod))?.is_none() {
            return Ok(());
        }
        let places = |count| (0..count).map(|number| Place::new(pod, number));
        places(LearntName::OF_A_POD).try_for_each(|place| self.names.delete(&whole(&place)))?;
        places(Bucket::OF_A_POD).try_for_each(|place| self.addresses.delete(&whole(&place)))?;
        places(Client::ASSEMBLIES).try_for_each(|place| self.buffers.delete(&whole(&place)))?;
        // Last, so that the next call finishes what an interrupted one began.
        Ok(self.clients.delete(bytes_of(&pod))?)
    }

    /// Keeps the names of these addresses, to which pods have connections, ahead of others that have expired.
    pub fn set_in_use(&self, open: impl IntoIterator<Item = (InterfaceIndex, IpAddr)>) -> Result<()> {
        let mut desired = BTreeSet::new();
        for (pod, address) in open {
            for slot in self.slots_at(pod, address)?.iter().filter(|slot| slot.term.needed_until != 0) {
                desired
                    .extend([slot.address, Address::NONE].map(|it| whole(&InUse::new(pod, slot.link, &it))));
            }
        }
        let found = keys(&self.in_use)?;
        found.difference(&desired).try_for_each(|key| self.in_use.delete(key))?;
        let mut new = desired.difference(&found);
        new.try_for_each(|key| self.in_use.put(key, bytes_of(&Present::default())))
            .context("cannot write dns_in_use")
    }
}
