//! `explain` and `plan` on manifests, with no agent.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use ipnet::IpNet;
use tidegate_api::plan::{Affected, Change, Forecast};
use tidegate_api::question::{End, Question};
use tidegate_core::model::{Event, Name, TrafficPolicy};
use tidegate_core::{Config, Engine};
use tidegate_kube::Scope;
use tidegate_kube::manifests::{self, Loaded};

use crate::change::{self, difference, overlay};
use crate::forecast::{affected, forecast};
use crate::refusals::refusals;
use crate::route::Places;
use crate::simulation::Simulation;
use crate::stand_ins::{self, StandIns};

/// The settings of the agent that is simulated.
pub struct Offline<'a> {
    /// Without one, a single node has every pod.
    pub node_name: Option<&'a str>,
    pub audit: bool,
    pub masquerade_all: bool,
    /// Where pods without an address get one.
    pub pod_ranges: &'a [IpNet],
}

/// Manifests, with what a cluster would add to them.
pub struct World {
    events: Vec<Event>,
    places: Places,
}

impl World {
    fn new(mut loaded: Loaded, stand_ins: &mut StandIns, known: Option<&Engine>) -> Result<Self> {
        stand_ins.give_addresses(&mut loaded, known)?;
        let places = stand_ins.finish(&mut loaded)?;
        Ok(Self { events: loaded.events, places })
    }
}

impl Offline<'_> {
    fn node_name(&self) -> &str {
        self.node_name.unwrap_or_default()
    }

    pub fn load(&self, path: &Path) -> Result<Loaded> {
        manifests::load(path, Scope { node_name: self.node_name(), drafts: true })
    }

    pub fn world(&self, loaded: Loaded) -> Result<World> {
        World::new(loaded, &mut StandIns::new(self.pod_ranges), None)
    }

    fn simulate(&self, world: &World, node_name: &str) -> Result<Simulation> {
        let config = Config {
            node_name: node_name.into(),
            audit: self.audit,
            masquerade_all: self.masquerade_all,
            cluster_cidrs: stand_ins::pod_ranges(self.pod_ranges),
            ..Config::default()
        };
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
                End::Domain(_) => None,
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

    /// `probes` are the connections to take as open. `place` says where the one with an index was written.
    pub fn plan(
        &self,
        manifests: &Path,
        (change, namespace): (&Change, &str),
        probes: Option<&[&Question]>,
        place: impl Fn(usize) -> String,
    ) -> Result<Forecast> {
        let (base, (change, deletions)) =
            (self.load(manifests)?, change::read(change, self.node_name(), namespace)?);
        let mut problems: Vec<_> =
            base.problems.iter().chain(&change.problems).map(ToString::to_string).collect();
        let changed = overlay(base.clone(), change, &deletions)?;

        let mut stand_ins = StandIns::new(self.pod_ranges);
        let before = World::new(base, &mut stand_ins, None)?;
        let mut simulation = self.simulate(&before, self.node_name())?;
        simulation.attach(self.local_pods(&before));
        simulation.sync()?;
        let after = World::new(changed, &mut stand_ins, Some(&simulation.engine))?;
        simulation.observe(difference(&before.events, &after.events));
        simulation.attach(self.local_pods(&after));
        let report = simulation.sync()?;
        problems.extend(refusals(&simulation.engine));

        let mut notes = Vec::new();
        match &self.node_name {
            None => notes.push("That is for one node with every pod; --node-name picks a real one.".into()),
            Some(node) if simulation.engine.local_pods().next().is_none() => {
                notes.push(format!("No pod is on {node}, so policy costs nothing there."));
            }
            Some(_) => {}
        }
        let connections = probes.map(|probes| self.affected(probes, [&before, &after], place)).transpose()?;
        if connections.is_none() {
            notes.push("Manifests have no open connections; --probes names some.".into());
        }
        Ok(Forecast { notes, problems, ..forecast(&report, connections) })
    }

    /// A pod that names no node may come to any.
    fn local_pods<'a>(&'a self, world: &'a World) -> impl Iterator<Item = &'a Name> {
        let is_here = |node: &str| node.is_empty() || self.node_name.is_none_or(|here| here == node);
        world.places.pods.iter().filter(move |(_, placement)| is_here(&placement.node)).map(|(name, _)| name)
    }

    fn affected(
        &self,
        probes: &[&Question],
        [before, after]: [&World; 2],
        place: impl Fn(usize) -> String,
    ) -> Result<Vec<Affected>> {
        let answers = |world| self.ask_each(world, probes, |it, index| Ok(it.answer(probes[index])));
        let mut all = Vec::new();
        for (index, (old, new)) in answers(before)?.into_iter().zip(answers(after)?).enumerate() {
            all.extend(affected(old.map_err(|error| error.context(place(index)))?, new));
        }
        all.sort_by_key(|connection| connection.effect);
        Ok(all)
    }
}
