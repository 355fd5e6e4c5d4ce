//! A cluster with a pod for each of a history's label sets, under drafted policies.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use serde_json::json;
use tidegate_api::history::{History, Party};
use tidegate_api::question::Question;
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Event, Name, NetworkPolicy};
use tidegate_explain::{Offline, Simulation};
use tidegate_kube::manifests;

pub const OPEN: [bool; 2] = [true; 2];
pub const CLOSED: [bool; 2] = [false; 2];

#[derive(Clone)]
pub struct Cluster {
    simulation: Simulation,
    pods: BTreeMap<Party, IpAddr>,
}

/// In the order of the file.
pub fn policies(yaml: &str) -> Vec<(Name, NetworkPolicy)> {
    let read = |document: &str| {
        let loaded = manifests::parse("draft.yaml", document.as_bytes(), "");
        assert!(loaded.problems.is_empty(), "{:?} in\n{document}", loaded.problems);
        match &loaded.events[..] {
            [Event::NetworkPolicy(name, Some(policy))] => (name.clone(), NetworkPolicy::clone(policy)),
            other => panic!("{other:?} in\n{document}"),
        }
    };
    yaml.split("\n---\n").skip(1).map(read).collect()
}

impl Cluster {
    /// With no policy yet.
    pub fn of(history: &History, more: &[Party]) -> Self {
        let parties = history.paths.iter().flat_map(|it| [&it.path.client, &it.path.server]).chain(more);
        let (mut pods, mut text) = (BTreeMap::new(), String::new());
        for party in parties {
            let Some(workload) = party.workload().filter(|_| !pods.contains_key(party)) else { continue };
            let address = IpAddr::from(Ipv4Addr::new(10, 244, 0, pods.len() as u8 + 1));
            let name = format!("pod-{}", pods.len());
            let metadata = json!({"name": name, "namespace": workload.namespace, "labels": workload.labels});
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "status": {"podIP": address}});
            text += &format!("---\n{pod}\n");
            pods.insert(party.clone(), address);
        }
        let loaded = manifests::parse("pods.yaml", text.as_bytes(), "");
        assert!(loaded.problems.is_empty(), "{:?}", loaded.problems);
        let offline = Offline { node_name: None, audit: false, pod_ranges: &[] };
        let world = offline.world(loaded).unwrap();
        let any = question(Ipv4Addr::LOCALHOST.into(), Ipv4Addr::LOCALHOST.into(), "1");
        let simulation = offline.ask_each(&world, &[&any], |it, _| Ok(it.clone())).unwrap().remove(0);
        Self { simulation, pods }
    }

    pub fn apply(&mut self, policies: impl IntoIterator<Item = (Name, NetworkPolicy)>) {
        self.simulation.observe(policies.into_iter().map(|(name, it)| Event::NetworkPolicy(name, Some(it))));
        self.simulation.sync().unwrap();
    }

    /// Whether the client's end allows it, and the server's.
    pub fn ends(&mut self, client: &Party, server: &Party, port: &str) -> [bool; 2] {
        let address =
            |party: &Party| if let Party::Block(block) = party { block.addr() } else { self.pods[party] };
        let answer = self.simulation.answer(&question(address(client), address(server), port)).unwrap();
        let connection = &answer.connections[0];
        [&connection.egress, &connection.ingress].map(|end| end.verdict == Verdict::Allow)
    }
}

fn question(from: IpAddr, to: IpAddr, port: &str) -> Question {
    serde_json::from_value(json!({"from": from, "to": to, "port": port})).unwrap()
}
