//! What a picture shows, whatever its format.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use tidegate_api::history::{History, Party};

use crate::traffic::{self, Link, Records, is_chosen};

/// A workload with more outside clients than this, or more outside servers, gets one node for them.
const MAX_ADDRESSES: usize = 4;
/// The same for the domain names that it asks.
const MAX_DOMAINS: usize = 12;
/// A hub has this many clients or servers, or fewer that are in other namespaces.
const HUB_PEERS: usize = 25;
const HUB_FOREIGN_PEERS: usize = 6;
/// As many as have room on a node.
const HUB_LETTERS: [char; 6] = ['A', 'B', 'C', 'D', 'E', 'F'];
/// Gaps past this many are only counted.
const SHOWN_GAPS: usize = 5;

pub(super) struct Graph<'a> {
    pub(super) title: String,
    pub(super) gaps: Vec<String>,
    pub(super) nodes: Vec<Node<'a>>,
    pub(super) edges: Vec<Edge<'a>>,
    pub(super) hubs: Vec<Hub>,
    /// The workloads in the chosen namespaces.
    pub(super) chosen: BTreeSet<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Node<'a> {
    Workload {
        namespace: &'a str,
        name: &'a str,
        kind: &'a str,
    },
    /// All the addresses of one name.
    Domain(&'a str),
    Block(IpNet),
    ManyAddresses,
    UnknownPod,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Allowed,
    WouldDrop,
    Denied,
}

pub(super) struct Edge<'a> {
    pub(super) client: usize,
    pub(super) server: usize,
    pub(super) class: Class,
    pub(super) counts: BTreeMap<Detail<'a>, u64>,
    /// The hub whose letter stands for this edge.
    pub(super) hub: Option<usize>,
}

/// One port of an edge, between the parties as the history has them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Detail<'a> {
    pub(super) client: Node<'a>,
    pub(super) server: Node<'a>,
    pub(super) port: String,
}

/// A node with so many allowed edges in one direction that lines would hide the rest.
pub(super) struct Hub {
    pub(super) letter: char,
    pub(super) node: usize,
    pub(super) is_server: bool,
}

impl<'a> Graph<'a> {
    pub(super) fn new(history: &'a History, namespaces: &[String]) -> Self {
        let is_shown = |node: &Node| node.namespace().is_some_and(|it| is_chosen(namespaces, it));
        let mut links = traffic::links(history);
        links.retain(|link, _| [link.client, link.server].into_iter().any(|it| is_shown(&Node::of(it))));
        let counts = count(&links);

        let parties = history.paths.iter().flat_map(|entry| [&entry.path.client, &entry.path.server]);
        let ends = counts.keys().flat_map(|(client, server, _)| [*client, *server]);
        let nodes = Vec::from_iter(BTreeSet::from_iter(parties.map(Node::of).filter(is_shown).chain(ends)));
        let index = |node| nodes.partition_point(|other| *other < node);
        let edge = |((client, server, class), counts)| Edge {
            client: index(client),
            server: index(server),
            class,
            counts,
            hub: None,
        };
        let edges = counts.into_iter().map(edge).collect();
        let chosen = (0..nodes.len()).filter(|index| is_shown(&nodes[*index])).collect();

        let History { since, until, gaps: all, .. } = history;
        let mut gaps: Vec<_> = all.iter().take(SHOWN_GAPS).map(|gap| format!("Warning: {gap}")).collect();
        if all.len() > SHOWN_GAPS {
            gaps.push(format!("Warning: the history has {} more gaps", all.len() - SHOWN_GAPS));
        }
        let title = format!("Traffic from {since:.0} to {until:.0}");
        let mut graph = Self { title, gaps, nodes, edges, hubs: Vec::new(), chosen };
        graph.find_hubs();
        graph
    }

    fn find_hubs(&mut self) {
        let mut spokes = BTreeMap::<(usize, bool), Vec<usize>>::new();
        for (index, edge) in self.edges.iter().enumerate().filter(|(_, edge)| edge.class == Class::Allowed) {
            spokes.entry((edge.server, true)).or_default().push(index);
            spokes.entry((edge.client, false)).or_default().push(index);
        }
        let mut busiest = Vec::from_iter(spokes);
        busiest.sort_by_key(|(_, edges)| Reverse(edges.len()));
        for ((node, is_server), mut edges) in busiest {
            let Some(&letter) = HUB_LETTERS.get(self.hubs.len()) else { break };
            edges.retain(|edge| self.edges[*edge].hub.is_none());
            let is_foreign = |edge: &&usize| {
                let Edge { client, server, .. } = self.edges[**edge];
                self.nodes[client].namespace() != self.nodes[server].namespace()
            };
            let is_hub =
                edges.len() >= HUB_PEERS || edges.iter().filter(is_foreign).count() >= HUB_FOREIGN_PEERS;
            if is_hub {
                // Only a chosen workload is sure to have a box that can carry the letter.
                edges.retain(|edge| self.chosen.contains(&self.edges[*edge].other_end(node)));
                edges.iter().for_each(|edge| self.edges[*edge].hub = Some(self.hubs.len()));
                self.hubs.extend((!edges.is_empty()).then_some(Hub { letter, node, is_server }));
            }
        }
    }
}

type Counts<'a> = BTreeMap<(Node<'a>, Node<'a>, Class), BTreeMap<Detail<'a>, u64>>;

fn count<'a>(links: &BTreeMap<Link<'a>, Records>) -> Counts<'a> {
    let mut addresses = BTreeMap::<(Node, bool), BTreeSet<IpNet>>::new();
    let mut domains = BTreeMap::<Node, BTreeSet<&str>>::new();
    for link in links.keys() {
        let [client, server] = Node::ends(link);
        for (node, peer, is_server) in [(server, client, true), (client, server, false)] {
            if let Node::Block(block) = peer {
                addresses.entry((node, is_server)).or_default().insert(block);
            } else if let Node::Domain(name) = peer {
                domains.entry(node).or_default().insert(name);
            }
        }
    }
    let fold = |node, peer, is_server| match node {
        Node::Block(_) if addresses[&(peer, is_server)].len() > MAX_ADDRESSES => Node::ManyAddresses,
        Node::Domain(_) if domains[&peer].len() > MAX_DOMAINS => Node::ManyAddresses,
        _ => node,
    };
    let mut counts = Counts::new();
    for (link, records) in links {
        let [client, server] = Node::ends(link);
        let allowed = match (records.passed(), records.would_drop()) {
            (Some(passed), Some(would_drop)) => (passed > would_drop).then(|| passed - would_drop),
            (passed, _) => passed,
        };
        for (class, count) in Class::ALL.into_iter().zip([allowed, records.would_drop(), records.denied()]) {
            let Some(count) = count else { continue };
            let edge = counts.entry((fold(client, server, true), fold(server, client, false), class));
            let sum =
                edge.or_default().entry(Detail { client, server, port: link.port_label() }).or_default();
            *sum = sum.saturating_add(count);
        }
    }
    counts
}

impl<'a> Node<'a> {
    fn ends(link: &Link<'a>) -> [Self; 2] {
        let domain = link.domains.first().map(|name| Self::Domain(name.as_str()));
        [Self::of(link.client), domain.unwrap_or_else(|| Self::of(link.server))]
    }

    fn of(party: &'a Party) -> Self {
        match party {
            Party::Workload(it) => {
                Self::Workload { namespace: &it.namespace, name: &it.name, kind: &it.kind }
            }
            Party::Block(block) => Self::Block(*block),
            Party::UnknownPod => Self::UnknownPod,
        }
    }

    pub(super) fn namespace(self) -> Option<&'a str> {
        if let Self::Workload { namespace, .. } = self { Some(namespace) } else { None }
    }

    pub(super) fn name(self) -> String {
        match self {
            Self::Workload { name, .. } | Self::Domain(name) => name.into(),
            Self::Block(block) => Party::Block(block).to_string(),
            Self::ManyAddresses => "many addresses".into(),
            Self::UnknownPod => Party::UnknownPod.to_string(),
        }
    }

    pub(super) fn full_name(self) -> String {
        match self {
            Self::Workload { namespace, name, kind } => format!("{namespace}/{}/{name}", kind.to_lowercase()),
            _ => self.name(),
        }
    }
}

impl Class {
    pub(super) const ALL: [Self; 3] = [Self::Allowed, Self::WouldDrop, Self::Denied];

    pub(super) fn word(self) -> &'static str {
        ["allowed", "would-drop", "denied"][self as usize]
    }

    /// Such as `3 connections`.
    pub(super) fn amount(self, count: u64) -> String {
        let unit = if self == Self::Denied { "packet" } else { "connection" };
        format!("{count} {unit}{}", if count == 1 { "" } else { "s" })
    }
}

impl Edge<'_> {
    pub(super) fn other_end(&self, node: usize) -> usize {
        if self.client == node { self.server } else { self.client }
    }

    pub(super) fn ports(&self) -> impl Iterator<Item = &str> {
        self.counts.keys().map(|detail| detail.port.as_str())
    }

    /// One line for each port.
    pub(super) fn lines(&self) -> impl Iterator<Item = String> {
        self.counts.iter().map(|(Detail { client, server, port }, count)| {
            let (client, server, class) = (client.full_name(), server.full_name(), self.class);
            format!("{client} → {server} {port}: {}, {}", class.word(), class.amount(*count))
        })
    }
}

/// The lowest `limit` of the ports, and how many more there are.
pub(super) fn list_ports<'a>(ports: impl IntoIterator<Item = &'a str>, limit: usize) -> String {
    let ports: BTreeSet<_> = ports.into_iter().map(|port| (port.len(), port)).collect();
    let listed = Vec::from_iter(ports.iter().take(limit).map(|(_, port)| *port)).join(", ");
    if ports.len() > limit { format!("{listed} +{}", ports.len() - limit) } else { listed }
}
