//! Drafts of random histories allow all that was used, and nothing else.

use std::collections::BTreeSet;

use fastrand::Rng;
use tidegate_api::history::{History, Party};
use tidegate_core::connection::Verdict;
use tidegate_core::model::Direction;
use tidegate_explain::draft::{Draft, Settings};

use crate::histories::{block, ends, history, labelled};
use crate::simulated::{Cluster, OPEN, policies};

const SEEDS: u64 = 24;
const PORTS: [&str; 4] = ["80/TCP", "80/UDP", "443/TCP", "9/SCTP"];
const ADDRESSES: [&str; 4] = ["192.0.2.0/32", "192.0.2.1/32", "192.0.2.2/32", "192.0.2.3/32"];

struct Case {
    /// The label sets of each controller, and then each address.
    groups: Vec<Vec<Party>>,
    history: History,
    /// Indices of `groups`, and a port.
    used: BTreeSet<(usize, usize, &'static str)>,
}

impl Case {
    /// If the workloads are not `distinct`, their labels overlap in any way.
    fn new(seed: u64, distinct: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut groups: Vec<_> = (0..5).map(|index| controller(&mut random, index, distinct)).collect();
        let workloads = groups.len();
        groups.extend(ADDRESSES.map(|address| vec![block(address)]));
        let (mut paths, mut used, mut tried) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for round in 0..random.usize(10..25) {
            let mut pair = [round % workloads, random.usize(..groups.len())];
            let mut parties =
                [0, 1].map(|end| groups[pair[end]].iter().cycle().nth(round / workloads + end).unwrap());
            if random.bool() {
                pair.reverse();
                parties.reverse();
            }
            let ([client, server], port) = (parties, random.choice(PORTS).unwrap());
            if !tried.insert((client, server, port)) {
                continue;
            }
            let verdict =
                random.choice([Verdict::Allow, Verdict::Allow, Verdict::WouldDrop, Verdict::Deny]).unwrap();
            let mut records = ends(client, server, port, verdict);
            if verdict != Verdict::Deny {
                used.insert((pair[0], pair[1], port));
                random.shuffle(&mut records);
                records.truncate(random.usize(1..=2));
            }
            paths.push(records);
        }
        let history = history(paths);
        let is_seen = |party: &Party| {
            history.paths.iter().any(|it| [&it.path.client, &it.path.server].contains(&party))
        };
        groups[..workloads].iter_mut().for_each(|group| group.retain(is_seen));
        Self { groups, history, used }
    }

    fn draft(&self) -> Draft {
        Draft::new(&self.history, Settings { no_dns: true, ..Settings::default() }).unwrap()
    }

    fn allows_all_used(&self, cluster: &mut Cluster) -> bool {
        self.used.iter().all(|&(clients, servers, port)| {
            let is_recorded = |client: &Party, server: &Party| {
                self.history.paths.iter().map(|it| &it.path).any(|it| {
                    (&it.client, &it.server) == (client, server)
                        && format!("{}/{}", it.port, it.protocol) == port
                })
            };
            let mut pairs =
                self.pairs(clients, servers).filter(|(client, server)| is_recorded(client, server));
            pairs.all(|(client, server)| cluster.ends(client, server, port) == OPEN)
        })
    }

    fn pairs(&self, clients: usize, servers: usize) -> impl Iterator<Item = (&Party, &Party)> {
        self.groups[clients]
            .iter()
            .flat_map(move |client| self.groups[servers].iter().map(move |it| (client, it)))
    }
}

/// Two label sets, as during a rollout.
fn controller(random: &mut Rng, index: usize, distinct: bool) -> Vec<Party> {
    let (namespace, name) = (random.choice(["a", "b"]).unwrap(), format!("w{index}"));
    let mut labels = vec![(random.choice(["app", "role"]).unwrap(), random.choice(["y", "1e3"]).unwrap())];
    // The first has only what others have too.
    if distinct && index > 0 {
        labels.push((random.choice(["component", "tier"]).unwrap(), &name));
    }
    let mut revision = |version| {
        let extra = (!distinct).then(|| (random.choice(["tier", "track"]).unwrap(), "x"));
        labelled(
            namespace,
            &name,
            &Vec::from_iter(labels.iter().copied().chain(extra).chain([("version", version)])),
        )
    };
    vec![revision("v1"), revision("v2")]
}

#[test]
fn each_end_allows_what_was_used_and_denies_the_rest() {
    for seed in 0..SEEDS {
        let case = Case::new(seed, true);
        let (yaml, mut cluster) = (case.draft().yaml, Cluster::of(&case.history, &[]));
        cluster.apply(policies(&yaml));
        let count = case.groups.len();
        for (clients, servers) in (0..count * count).map(|index| (index / count, index % count)) {
            // A pod may always reach itself.
            let pairs = case.pairs(clients, servers).filter(|(client, server)| client != server);
            for (client, server) in pairs.filter(|it| it.0.workload().or(it.1.workload()).is_some()) {
                for port in PORTS {
                    let is_used = case.used.contains(&(clients, servers, port));
                    let expected = [client, server].map(|end| is_used || end.workload().is_none());
                    let found = cluster.ends(client, server, port);
                    assert_eq!(found, expected, "seed {seed}: {client} -> {server} {port}\n{yaml}");
                }
            }
        }
    }
}

#[test]
fn every_rule_is_needed() {
    for seed in 0..SEEDS {
        let case = Case::new(seed, true);
        let (policies, mut cluster) = (policies(&case.draft().yaml), Cluster::of(&case.history, &[]));
        cluster.apply(policies.clone());
        for (name, whole) in policies {
            for (direction, rules) in
                [(Direction::Ingress, &whole.ingress), (Direction::Egress, &whole.egress)]
            {
                for index in 0..rules.as_ref().unwrap().len() {
                    let mut less = whole.clone();
                    let rules =
                        if direction == Direction::Ingress { &mut less.ingress } else { &mut less.egress };
                    rules.as_mut().unwrap().remove(index);
                    cluster.apply([(name.clone(), less)]);
                    assert!(!case.allows_all_used(&mut cluster), "seed {seed}: {name} {direction:?} {index}");
                }
            }
            cluster.apply([(name, whole)]);
        }
    }
}

#[test]
fn no_prefix_of_the_file_denies_a_used_path_however_labels_overlap() {
    for seed in 0..SEEDS {
        let case = Case::new(seed, seed % 4 == 0);
        let (yaml, mut cluster) = (case.draft().yaml, Cluster::of(&case.history, &[]));
        for (name, policy) in policies(&yaml) {
            cluster.apply([(name.clone(), policy)]);
            assert!(case.allows_all_used(&mut cluster), "seed {seed}: after {name}\n{yaml}");
        }
    }
}

#[test]
fn the_order_of_the_history_does_not_matter() {
    for seed in 0..SEEDS {
        let mut case = Case::new(seed, false);
        let first = case.draft();
        Rng::with_seed(seed).shuffle(&mut case.history.paths);
        assert_eq!(case.draft(), first, "seed {seed}");
    }
}
