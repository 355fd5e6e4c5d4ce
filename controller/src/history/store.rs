//! A day's paths, within a limit on their size.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use tidegate_api::history::{Entry, Gap, History, Party, Path, Usage, Workload};
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Direction, DomainName};

pub const RETENTION: SignedDuration = SignedDuration::from_hours(24);
/// A path's size is that of its line in the file, which is more than it takes in memory.
pub const LIMIT_BYTES: usize = 16 << 20;
/// What a label or a named port takes in memory beside its text. A workload's paths share them.
const LABEL_BYTES: usize = 128;
/// How many outside addresses a workload has for one port and direction, before new ones are widened to a subnet.
/// At twice as many they are widened to the whole family.
pub const MOST_ADDRESSES: usize = 256;
const MOST_GAPS: usize = 64;
/// Gaps of one kind that are closer than this become one.
const GAP_DISTANCE: SignedDuration = SignedDuration::from_mins(5);

pub struct Store {
    node: String,
    /// The history has nothing from before this.
    pub began: Timestamp,
    pub gaps: Vec<Gap>,
    rows: BTreeMap<Path, Row>,
    totals: Totals,
    limit: usize,
}

struct Row {
    usage: Usage,
    bytes: usize,
}

/// What follows from the rows.
#[derive(Default)]
struct Totals {
    bytes: usize,
    by_owner: BTreeMap<Owner, usize>,
    blocks: BTreeMap<Side, usize>,
    workloads: BTreeSet<Arc<Workload>>,
}

/// Who pays for a path: the client's namespace, or else the server's. Denied paths are paid for apart, so that a
/// scan cannot push out the paths that work.
type Owner = (String, bool);
/// The pod whose hook saw a path, in which direction, its protocol and port, whether it was denied, and
/// the server's names. So a name whose addresses rotate widens no other's.
type Side = (Party, Direction, String, u16, bool, Vec<DomainName>);

fn owner(path: &Path) -> Owner {
    let workload = path.client.workload().or(path.server.workload());
    (workload.map(|it| it.namespace.clone()).unwrap_or_default(), path.verdict == Verdict::Deny)
}

/// `None` unless the peer is a block.
fn side(path: &Path) -> Option<Side> {
    let [own, peer] = match path.direction {
        Direction::Egress => [&path.client, &path.server],
        Direction::Ingress => [&path.server, &path.client],
    };
    let is_denied = path.verdict == Verdict::Deny;
    matches!(peer, Party::Block(_)).then(|| {
        (own.clone(), path.direction, path.protocol.clone(), path.port, is_denied, path.domains.clone())
    })
}

impl Totals {
    /// Also makes the path share its workloads with the others.
    fn add(&mut self, path: &mut Path, mut bytes: usize) {
        for party in [&mut path.client, &mut path.server] {
            let Party::Workload(workload) = party else { continue };
            if let Some(known) = self.workloads.get(workload) {
                *workload = known.clone();
            } else {
                bytes += LABEL_BYTES * (workload.labels.len() + workload.ports.len());
                self.workloads.insert(workload.clone());
            }
        }
        self.bytes += bytes;
        *self.by_owner.entry(owner(path)).or_default() += bytes;
        side(path).into_iter().for_each(|side| *self.blocks.entry(side).or_default() += 1);
    }
}

impl Store {
    pub fn new(node: &str, began: Timestamp) -> Self {
        let (rows, totals) = Default::default();
        Self { node: node.into(), began, gaps: Vec::new(), rows, totals, limit: LIMIT_BYTES }
    }

    #[cfg(test)]
    pub fn with_limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Returns whether the path is new.
    pub fn add(&mut self, Entry { mut path, usage }: Entry) -> bool {
        if !self.rows.contains_key(&path) {
            self.widen(&mut path);
        }
        self.add_as_it_is(Entry { path, usage })
    }

    pub(super) fn add_as_it_is(&mut self, mut entry: Entry) -> bool {
        if let Some(row) = self.rows.get_mut(&entry.path) {
            row.usage.add(entry.usage);
            return false;
        }
        // With room for a larger count, and for longer addresses.
        let bytes = serde_json::to_vec(&entry).map_or(0, |line| line.len()) + 64;
        self.totals.add(&mut entry.path, bytes);
        self.rows.insert(entry.path, Row { usage: entry.usage, bytes });
        if self.totals.bytes > self.limit {
            self.make_room();
        }
        true
    }

    fn widen(&self, path: &mut Path) {
        let count = side(path).and_then(|side| self.totals.blocks.get(&side).copied()).unwrap_or(0);
        let peer = if path.direction == Direction::Egress { &mut path.server } else { &mut path.client };
        let (Party::Block(block), true) = (&*peer, count >= MOST_ADDRESSES && !path.exempt) else { return };
        let within = |length| Party::Block(IpNet::new_assert(block.addr(), length).trunc());
        let (subnet, family) = (within(if block.addr().is_ipv4() { 24 } else { 64 }), within(0));
        *peer = subnet;
        if count >= 2 * MOST_ADDRESSES && !self.rows.contains_key(path) {
            *(if path.direction == Direction::Egress { &mut path.server } else { &mut path.client }) = family;
        }
    }

    /// Frees a tenth of the limit. Those who have the most pay, with their least recently used paths.
    fn make_room(&mut self) {
        let mut by_owner = BTreeMap::<Owner, Vec<(&Path, &Row)>>::new();
        self.rows.iter().for_each(|row| by_owner.entry(owner(row.0)).or_default().push(row));
        by_owner.values_mut().for_each(|rows| rows.sort_by_key(|(_, row)| std::cmp::Reverse(row.usage.last)));
        let mut shares =
            BTreeSet::from_iter(self.totals.by_owner.iter().map(|(owner, &bytes)| (bytes, owner)));
        let (mut excess, mut evicted) = (self.totals.bytes - self.limit / 10 * 9, BTreeSet::new());
        while excess > 0
            && let Some((bytes, owner)) = shares.pop_last()
        {
            if let Some((path, row)) = by_owner.get_mut(owner).and_then(Vec::pop) {
                shares.insert((bytes - row.bytes, owner));
                excess = excess.saturating_sub(row.bytes);
                evicted.insert(path.clone());
            }
        }
        for path in evicted {
            let (Some(Row { usage, .. }), (namespace, is_denied)) = (self.rows.remove(&path), owner(&path))
            else {
                continue;
            };
            let reason = if is_denied { "it was full, and lost denied paths" } else { "it was full" };
            self.add_gap(usage.first, usage.last, reason, Some(namespace).filter(|it| !it.is_empty()));
        }
        self.recount();
    }

    /// Forgets what is more than a day old.
    pub fn expire(&mut self, now: Timestamp) {
        let is_recent = |time| now.duration_since(time) <= RETENTION;
        self.gaps.retain(|gap| is_recent(gap.to));
        if self.rows.extract_if(.., |_, row| !is_recent(row.usage.last)).count() > 0 {
            self.recount();
        }
    }

    fn recount(&mut self) {
        self.totals = Totals::default();
        let counted = mem::take(&mut self.rows).into_iter().map(|(mut path, row)| {
            self.totals.add(&mut path, row.bytes);
            (path, row)
        });
        self.rows = counted.collect();
    }

    pub fn add_gap(&mut self, from: Timestamp, to: Timestamp, reason: &str, mut namespace: Option<String>) {
        // Past the limit a gap joins any of its kind, however far away.
        let is_full = self.gaps.len() >= MOST_GAPS;
        namespace.take_if(|_| is_full);
        let is_near =
            |gap: &Gap| from.duration_since(gap.to).max(gap.from.duration_since(to)) <= GAP_DISTANCE;
        let mut alike =
            self.gaps.iter_mut().rev().filter(|gap| gap.reason == reason && gap.namespace == namespace);
        match alike.find(|gap| is_full || is_near(gap)) {
            Some(gap) => (gap.from, gap.to) = (gap.from.min(from), gap.to.max(to)),
            None => {
                self.gaps.push(Gap { node: self.node.clone(), from, to, reason: reason.into(), namespace })
            }
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.rows.iter().map(|(path, row)| Entry { path: path.clone(), usage: row.usage })
    }

    pub fn bytes(&self) -> usize {
        self.totals.bytes
    }

    /// The paths that were used in the `period` up to `now`, and where some may be missing.
    pub fn history(&self, period: SignedDuration, now: Timestamp) -> History {
        let since = now.checked_sub(period).unwrap_or(Timestamp::UNIX_EPOCH).max(Timestamp::UNIX_EPOCH);
        let (oldest, reason) = match now.checked_sub(RETENTION) {
            Ok(day_ago) if day_ago > self.began => (day_ago, "it keeps one day"),
            _ => (self.began, "it had not begun"),
        };
        let before =
            Gap { node: self.node.clone(), from: since, to: oldest, reason: reason.into(), namespace: None };
        let gaps = Some(before).filter(|_| since < oldest).into_iter();
        History {
            since,
            until: now,
            paths: self.entries().filter(|entry| entry.usage.last >= since).collect(),
            gaps: gaps.chain(self.gaps.iter().filter(|gap| gap.to >= since).cloned()).collect(),
        }
    }
}
