//! Lists netfilter's connections for the programs when a node gets its first hooks.
//!
//! A packet in mid-stream shows neither which end is the client, nor the backend that kube-proxy chose.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result};
use tidegate_common::{InterfaceIndex, Tuple, protocol};
use tidegate_datapath::bpf::older_flows::{Entries, Key, Maps, key};
use tidegate_datapath::bpf::{Hooks, has_flows_in_layout_1};
use tidegate_datapath::host::conntrack::{self, Tracked};

/// An empty folder among the pins. It tells the next agent that this one did not finish.
const UNFINISHED: &str = "first_hooks";
const UNREADABLE: &str = "cannot read netfilter's connections, which takes the module nf_conntrack_netlink";
const LONGEST_PERIOD: Duration = Duration::from_secs(30);
const REST_PER_WORK: u32 = 100;

/// The sweep runs on another thread.
static WRITING: Mutex<()> = Mutex::new(());

type Pods = BTreeMap<IpAddr, InterfaceIndex>;

pub(super) struct OlderFlows {
    pin_dir: PathBuf,
    stage: Stage,
    only_masqueraded: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Due,
    /// netfilter translates, as under kube-proxy. Hooks that lacked a Service would leave its new connections to
    /// netfilter too, and judge them by the Service's address.
    WaitingForSync,
    Done,
}

impl OlderFlows {
    /// On a node that has hooks already, the programs know netfilter's connections, so none is listed. The exception
    /// is an upgrade from layout 1, which did not record the source ports of the CNI's masquerade.
    pub fn adopt(pin_dir: &Path) -> Result<Self> {
        let note = pin_dir.join(UNFINISHED);
        if Hooks::new(pin_dir).list()?.is_empty() {
            fs::create_dir_all(&note).context("cannot leave a note among the pins")?;
        }
        let only_masqueraded = !note.exists();
        let stage = if note.exists() || has_flows_in_layout_1(pin_dir) { Stage::Due } else { Stage::Done };
        Ok(Self { pin_dir: pin_dir.into(), stage, only_masqueraded })
    }

    pub fn before_hooks(&mut self, pods: &Pods, has_synced: bool) {
        if self.stage == Stage::Due || self.is_waiting() && has_synced {
            let must_wait = self.list(pods).is_some_and(|choice| choice.has_dnat) && !has_synced;
            self.stage = if must_wait { Stage::WaitingForSync } else { Stage::Due };
        }
    }

    /// Whether no device may get hooks before the first sync has ended.
    pub fn is_waiting(&self) -> bool {
        self.stage == Stage::WaitingForSync
    }

    /// Adds the connections that opened while the hooks were attached.
    pub fn after_hooks(&mut self, pods: &Pods) -> Result<()> {
        if self.stage != Stage::Due {
            return Ok(());
        }
        self.stage = Stage::Done;
        match self.list(pods) {
            Some(Choice { taken: 0, .. }) | None => {}
            Some(Choice { taken, left_out: 0, .. }) => {
                tracing::info!("{taken} connections are older than the hooks, and stay with netfilter")
            }
            Some(Choice { taken, left_out, .. }) => tracing::warn!(
                "older_flows has room for {taken} of netfilter's connections, the translated ones and those of \
                 local pods first: {left_out} others may be cut"
            ),
        }
        remove_note(&self.pin_dir).context("cannot remove a note among the pins")
    }

    /// A failure must not keep policy off the node.
    fn list(&self, pods: &Pods) -> Option<Choice> {
        let _writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
        let list = || {
            let maps = Maps::open(&self.pin_dir)?;
            let listed = maps.read()?;
            if self.only_masqueraded {
                return add_masqueraded(&maps, &listed).map(|()| None);
            }
            let mut candidates = Candidates::new(maps.capacity(), pods, &listed);
            conntrack::visit(|connection| candidates.offer(connection)).context(UNREADABLE)?;
            let choice = candidates.choose();
            maps.replace(&listed, &choice.entries)?;
            anyhow::Ok(Some(choice))
        };
        let warn = |error: &_| tracing::warn!("connections that are open now may be cut: {error:#}");
        list().inspect_err(warn).ok().flatten()
    }
}

fn add_masqueraded(maps: &Maps, listed: &Entries) -> Result<()> {
    let mut entries = listed.clone();
    let add = |connection: Tracked| {
        if connection.translated.source != connection.original.source && entries.len() < maps.capacity() {
            entries.extend(entries_of(&connection).last());
        }
    };
    conntrack::visit(add).context(UNREADABLE)?;
    maps.replace(listed, &entries)
}

/// Drops the connections that netfilter no longer has. Like kube-proxy, it also ends UDP flows whose backend has left:
/// netfilter translates those of the node's own sockets before any hook sees them.
pub async fn keep_sweeping(pin_dir: PathBuf, period: Duration) -> Result<()> {
    loop {
        let (pin_dir, started) = (pin_dir.clone(), Instant::now());
        if let Err(error) = tokio::task::spawn_blocking(move || sweep(&pin_dir)).await? {
            tracing::warn!("cannot sweep older_flows: {error:#}");
        }
        // A sweep reads all of netfilter's table, and one old connection can keep that going for months.
        tokio::time::sleep(period.min(LONGEST_PERIOD).max(started.elapsed() * REST_PER_WORK)).await;
    }
}

fn sweep(pin_dir: &Path) -> Result<()> {
    let _writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
    let maps = Maps::open(pin_dir)?;
    let (listed, mut kept, mut stranded) = (maps.read()?, Entries::new(), Vec::new());
    if !listed.is_empty() {
        let is_listed = |(key, ends): &(Key, Tuple)| listed.get(key) == Some(ends);
        let sort = |connection: Tracked| {
            let Tracked { protocol, original, translated, .. } = &connection;
            let is_stranded = *protocol == protocol::UDP
                && translated.destination != original.destination
                && entries_of(&connection).any(|entry| is_listed(&entry))
                && maps.has_lost_backend(original, translated).unwrap_or(false);
            if is_stranded {
                stranded.push(connection)
            } else {
                kept.extend(entries_of(&connection).filter(is_listed))
            }
        };
        conntrack::visit(sort).context(UNREADABLE)?;
    }
    if !stranded.is_empty() {
        conntrack::delete(&stranded).context("cannot delete netfilter's flows to backends that have gone")?;
    }
    maps.replace(&listed, &kept)
}

pub fn remove_note(pin_dir: &Path) -> io::Result<()> {
    super::remove_note(pin_dir, UNFINISHED)
}

/// One entry for the hooks ahead of netfilter and, if it translates, one for those behind it.
fn entries_of(connection: &Tracked) -> impl Iterator<Item = (Key, Tuple)> + use<> {
    let Tracked { protocol, original, translated, .. } = *connection;
    let ends = Tuple { source: original.source, source_port: original.source_port, ..translated };
    let tuples = [original].into_iter().chain((translated != original).then_some(translated));
    tuples.map(move |tuple| (key(protocol, tuple), ends))
}

/// Which connections get room first. An earlier field outweighs the later ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_translated_or_of_pod: bool,
    /// Most of a busy node's table is DNS lookups that are long answered.
    is_lasting: bool,
    is_translated: bool,
    is_of_pod: bool,
    /// Once there are hooks, netfilter also has connections that are younger than they.
    is_listed: bool,
}

struct Candidates<'a> {
    capacity: usize,
    pods: &'a Pods,
    listed: &'a Entries,
    by_rank: BTreeMap<Reverse<Rank>, Vec<Tracked>>,
    offered: usize,
    has_dnat: bool,
}

struct Choice {
    entries: Entries,
    taken: usize,
    left_out: usize,
    has_dnat: bool,
}

impl<'a> Candidates<'a> {
    fn new(capacity: usize, pods: &'a Pods, listed: &'a Entries) -> Self {
        Self { capacity, pods, listed, by_rank: BTreeMap::new(), offered: 0, has_dnat: false }
    }

    fn offer(&mut self, connection: Tracked) {
        let Tracked { protocol, original, translated, is_assured } = connection;
        // A client on a loopback address may still be that of a NodePort.
        if translated.destination.ip().is_loopback() {
            return;
        }
        self.offered += 1;
        self.has_dnat |= translated.destination != original.destination;
        let is_translated = translated != original;
        let is_of_pod =
            [original.source, translated.destination].iter().any(|end| self.pods.contains_key(&end.ip()));
        let rank = Rank {
            is_translated_or_of_pod: is_translated || is_of_pod,
            is_lasting: is_assured || protocol != protocol::UDP,
            is_translated,
            is_of_pod,
            is_listed: self.listed.contains_key(&key(protocol, original)),
        };
        let peers = self.by_rank.entry(Reverse(rank)).or_default();
        // netfilter may have millions.
        if peers.len() < self.capacity {
            peers.push(connection);
        }
    }

    fn choose(self) -> Choice {
        let (mut entries, mut taken) = (Entries::new(), 0);
        for connection in self.by_rank.into_values().flatten() {
            if entries.len() + entries_of(&connection).count() <= self.capacity {
                entries.extend(entries_of(&connection));
                taken += 1;
            }
        }
        Choice { entries, taken, left_out: self.offered - taken, has_dnat: self.has_dnat }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    const POD: &str = "10.244.1.2";

    fn tuple(text: &str) -> Tuple {
        let ends = Vec::from_iter(text.split(" > ").map(|end| end.parse::<SocketAddr>().unwrap()));
        Tuple {
            source: ends[0].ip().into(),
            destination: ends[1].ip().into(),
            source_port: ends[0].port().into(),
            destination_port: ends[1].port().into(),
        }
    }

    fn tcp(original: &str, translated: &str) -> Tracked {
        let (original, translated) = (tuple(original), tuple(translated));
        Tracked { protocol: protocol::TCP, original, translated, is_assured: true }
    }

    fn choose(capacity: usize, listed: &Entries, connections: &[Tracked]) -> Choice {
        let pods = Pods::from([(POD.parse().unwrap(), InterfaceIndex { id: 7 })]);
        let mut candidates = Candidates::new(capacity, &pods, listed);
        connections.iter().for_each(|&connection| candidates.offer(connection));
        candidates.choose()
    }

    #[test]
    fn both_sides_of_a_translation_lead_to_the_real_ends() {
        let (before, after) = ("127.0.0.1:5000 > 127.0.0.1:30080", "10.244.1.1:6000 > 10.244.1.2:8080");
        let on_loopback = "[::1]:5000 > [::1]:80";
        let choice = choose(9, &Entries::new(), &[tcp(before, after), tcp(on_loopback, on_loopback)]);
        let ends = tuple("127.0.0.1:5000 > 10.244.1.2:8080");
        assert_eq!(choice.entries, [before, after].map(|it| (key(protocol::TCP, tuple(it)), ends)).into());
        assert_eq!((choice.taken, choice.left_out, choice.has_dnat), (1, 0, true));
    }

    #[test]
    fn room_goes_by_rank_and_to_whole_connections() {
        let plain = |text| tcp(text, text);
        let lookup = tcp("10.244.1.2:4 > 10.96.0.10:53", "10.244.1.2:4 > 10.244.2.2:53");
        let best_first = [
            tcp("10.244.1.2:1 > 10.96.0.1:80", "10.244.1.2:1 > 10.244.2.2:80"),
            tcp("192.0.2.9:2 > 192.0.2.1:30080", "192.0.2.1:2 > 10.244.2.2:80"),
            plain("10.244.2.2:3 > 10.244.1.2:80"),
            Tracked { protocol: protocol::UDP, is_assured: false, ..lookup },
            plain("192.0.2.1:5 > 192.0.2.9:443"),
            plain("192.0.2.1:6 > 192.0.2.9:443"),
        ];
        let (listed, mut offered) = (entries_of(&best_first[4]).collect(), best_first);
        offered.reverse();
        let cases: [(usize, &[usize]); 5] =
            [(2, &[0]), (3, &[0, 2]), (4, &[0, 1]), (7, &[0, 1, 2, 3]), (8, &[0, 1, 2, 3, 4])];
        for (capacity, expected) in cases {
            let choice = choose(capacity, &listed, &offered);
            let entries = expected.iter().flat_map(|&at| entries_of(&best_first[at]));
            assert_eq!(choice.entries, entries.collect(), "{capacity}");
            assert_eq!(choice.left_out, best_first.len() - expected.len());
        }
    }
}
