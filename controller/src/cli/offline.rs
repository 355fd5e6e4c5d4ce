//! What `explain` and `plan` share when they read manifests in place of asking an agent.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use tidegate_core::model::{Event, TrafficPolicy};
use tidegate_core::{Config, Engine};

use crate::what_if::{End, Places, Question, Simulation, StandIns};
use tidegate_kube::manifests::{self, Loaded};
use tidegate_kube::{Scope, parse_network, printable};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Without an agent")]
pub struct Offline {
    /// Read a file or folder of Kubernetes YAML or JSON, and ask no agent
    #[arg(long, value_name = "PATH")]
    pub manifests: Option<PathBuf>,
    /// Take the part of this node
    #[arg(long, value_name = "NAME", requires = "manifests")]
    pub node_name: Option<String>,
    /// Answer as an agent with --policy-audit would
    #[arg(long, requires = "manifests")]
    policy_audit: bool,
    /// Where pods without an address get one [default: 10.244.0.0/16,fd00:10:244::/64]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = parse_network, requires = "manifests")]
    cluster_cidr: Vec<IpNet>,
}

/// Manifests, with what a cluster would add to them.
pub struct World {
    pub events: Vec<Event>,
    pub places: Places,
}

impl World {
    pub fn new(mut loaded: Loaded, stand_ins: &mut StandIns, known: Option<&Engine>) -> Result<Self> {
        stand_ins.give_addresses(&mut loaded, known)?;
        let places = stand_ins.finish(&mut loaded)?;
        Ok(Self { events: loaded.events, places })
    }
}

impl Offline {
    pub fn node_name(&self) -> &str {
        self.node_name.as_deref().unwrap_or_default()
    }

    pub fn load(&self, path: &Path) -> Result<Loaded> {
        manifests::load(path, Scope { node_name: self.node_name(), drafts: true })
    }

    pub fn stand_ins(&self) -> StandIns {
        StandIns::new(&self.cluster_cidr)
    }

    pub fn simulate(&self, world: &World, node_name: &str) -> Result<Simulation> {
        let config = Config { node_name: node_name.into(), audit: self.policy_audit, ..Config::default() };
        Simulation::new(config, &world.events, world.places.clone())
    }

    /// Nodes agree on policy, so one simulated node serves all, unless some Service keeps to the client's node.
    pub fn ask_each<T>(
        &self,
        world: &World,
        questions: &[&Question],
        mut ask: impl FnMut(&mut Simulation, usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        let keeps_to_node = |event: &Event| matches!(event, Event::Service(_, Some(service)) if service.internal_policy == TrafficPolicy::Local);
        let node_matters = self.node_name.is_none() && world.events.iter().any(keeps_to_node);
        let mut simulation = self.simulate(world, self.node_name())?;
        let mut by_node: BTreeMap<Option<&str>, Vec<usize>> = BTreeMap::new();
        for (index, question) in questions.iter().enumerate() {
            let client = match &question.from {
                End::Pod(name) => Some(name),
                End::Address(address) => simulation.engine.pod_at(*address),
            };
            let placement = client.and_then(|pod| world.places.pods.get(pod)).filter(|_| node_matters);
            by_node.entry(placement.map(|placement| placement.node.as_str())).or_default().push(index);
        }
        let mut answers = BTreeMap::new();
        for (node, indices) in by_node {
            if let Some(node) = node {
                simulation = self.simulate(world, node)?;
            }
            for index in indices {
                answers.insert(index, ask(&mut simulation, index)?);
            }
        }
        Ok(answers.into_values().collect())
    }
}

pub fn list_problems(problems: &[impl Display]) {
    for problem in problems {
        // With standard error closed, the exit status still tells.
        let _ = writeln!(std::io::stderr(), "{}", printable(&problem.to_string()));
    }
}

pub fn ensure_no_problems(count: usize) -> Result<()> {
    ensure!(
        count == 0,
        "the manifests have {count} problem(s), listed above; the answer may change once they are fixed"
    );
    Ok(())
}
