//! Turns direct server return on, tells the programs which addresses are nodes', and reads how connections fare.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::maps::Array;
use bytemuck::{Zeroable, bytes_of, pod_read_unaligned};
use tidegate_common::dsr::{Choice, Page, State, phase};
use tidegate_common::progress::{CONFIRMED, RESET, SEEN};
use tidegate_common::{Address, Flow, Present, maps, protocol};

use super::{Programs, RawMap, check_layout, clock, pins, table};

const ONLY_KEY: [u8; 4] = [0; 4];
/// In seconds. Older connections say nothing of the network as it is.
const RECENT: u32 = 120;
/// Fewer may be lost packets, or a scan.
const FEWEST_STALLED: usize = 3;

pub struct Dsr {
    state: RawMap,
    nodes: RawMap,
    flows: RawMap,
    pin_dir: PathBuf,
}

/// The backends of which several recent TCP connections, and all of them, never got past the handshake.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stalled {
    /// On other nodes. Their clients repeat the SYN.
    pub remote: Vec<IpAddr>,
    /// On this node. They have answered, and nothing followed.
    pub local: Vec<IpAddr>,
}

impl Dsr {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_layout(pin_dir)?;
        let [state, nodes, flows] =
            [maps::DSR_STATE, maps::DSR_NODES, maps::DSR_FLOWS].map(|it| pins::open(pin_dir, &it));
        Ok(Self { state: state?, nodes: nodes?, flows: flows?, pin_dir: pin_dir.into() })
    }

    fn state(&self) -> io::Result<State> {
        Ok(self.state.get(&ONLY_KEY)?.map_or_else(State::zeroed, |it| pod_read_unaligned(&it)))
    }

    pub fn is_on(&self) -> io::Result<bool> {
        Ok(self.state()?.is_on != 0)
    }

    /// `own` has this node's address in each family that it may send for. [`Programs::follow_dsr`] must follow.
    pub fn turn_on(&self, nodes: &BTreeSet<IpAddr>, own: &[IpAddr]) -> Result<()> {
        let (old, mut new) = (self.state()?, State::zeroed());
        let blank = vec![0; size_of::<Page>()];
        for page in (0..Page::COUNT).filter(|_| old.is_on == 0) {
            self.flows.put(&page.to_ne_bytes(), &blank).context("cannot write dsr_flows")?;
        }
        self.set_nodes(nodes).context("cannot write dsr_nodes")?;
        new.is_on = 1;
        nodes.iter().for_each(|&node| new.add_node(&node.into()));
        for &address in own {
            *if address.is_ipv4() { &mut new.ipv4 } else { &mut new.ipv6 } = address.into();
        }
        if new == old {
            Ok(())
        } else {
            self.state.put(&ONLY_KEY, bytes_of(&new)).context("cannot write dsr_state")
        }
    }

    fn set_nodes(&self, nodes: &BTreeSet<IpAddr>) -> io::Result<()> {
        let key = |&node: &IpAddr| [&u128::BITS.to_ne_bytes()[..], &Address::from(node).octets].concat();
        let (desired, mut found) = (BTreeSet::from_iter(nodes.iter().map(key)), BTreeSet::new());
        self.nodes.visit(|key, _| _ = found.insert(key.to_vec()))?;
        found.difference(&desired).try_for_each(|key| self.nodes.delete(key))?;
        desired.difference(&found).try_for_each(|key| self.nodes.put(key, bytes_of(&Present::default())))
    }

    /// The connections that this node has sent to others, open or not.
    pub fn visit(&self, mut visitor: impl FnMut(&Choice)) -> io::Result<()> {
        let pages = if self.is_on()? { Page::COUNT } else { 0 };
        for number in 0..pages {
            let page = self.flows.get(&number.to_ne_bytes())?.unwrap_or_default();
            let choices = page.chunks_exact(size_of::<Choice>()).map(pod_read_unaligned::<Choice>);
            choices.filter(|it| it.phase != phase::VOID).for_each(|it| visitor(&it));
        }
        Ok(())
    }

    pub fn stalled(&self) -> Result<Stalled> {
        if !self.is_on()? {
            return Ok(Stalled::default());
        }
        let (now, [mut remote, mut local]) = (clock::now()?, [(); 2].map(|()| Handshakes::default()));
        self.visit(|it| {
            if it.protocol == protocol::TCP && it.idle(now) <= RECENT {
                let has_succeeded = matches!(it.phase, phase::OPEN | phase::CLOSED);
                remote.note(it.backend.address, it.phase == phase::UNANSWERED, has_succeeded);
            }
        })?;
        for (_, map) in table::tables(&self.pin_dir)? {
            table::visit_records(&map, |_, it| {
                let (life, progress) = (it.life, it.life.client | it.life.server);
                if it.marks & Flow::UNWRAPPED != 0
                    && it.request.protocol == protocol::TCP
                    && life.idle(now) <= RECENT
                {
                    let has_stalled =
                        life.server & SEEN != 0 && progress & (CONFIRMED | RESET) == 0 && life.idle(now) > 0;
                    local.note(it.member().backend.address, has_stalled, progress & CONFIRMED != 0);
                }
                Ok(())
            })?;
        }
        Ok(Stalled { remote: remote.stalled(), local: local.stalled() })
    }
}

impl Programs {
    /// Tells them whether direct server return is on.
    pub fn follow_dsr(&mut self) -> Result<()> {
        let is_on = u32::from(Dsr::open(self.pin_dir())?.is_on()?);
        Ok(Array::try_from(self.map(maps::DSR_IS_ON.name)?)?.set(0, is_on, 0)?)
    }
}

/// For each backend: how many have stalled, and whether any has succeeded.
#[derive(Default)]
struct Handshakes(BTreeMap<Address, (usize, bool)>);

impl Handshakes {
    fn note(&mut self, backend: Address, has_stalled: bool, has_succeeded: bool) {
        let (stalled, succeeded) = self.0.entry(backend).or_default();
        *stalled += usize::from(has_stalled);
        *succeeded |= has_succeeded;
    }

    fn stalled(self) -> Vec<IpAddr> {
        let stalled =
            self.0.into_iter().filter(|&(_, (stalled, succeeded))| stalled >= FEWEST_STALLED && !succeeded);
        stalled.map(|(backend, _)| backend.ip()).collect()
    }
}
