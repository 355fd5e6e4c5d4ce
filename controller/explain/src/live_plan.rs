//! `plan` for a running agent. Only [`Proposal::excerpt`] needs its engine, and so holds up its sync loop.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use tidegate_api::history::History;
use tidegate_api::plan::{Change, Forecast};
use tidegate_core::Engine;
use tidegate_core::connection::Connection;
use tidegate_core::model::{Event, Name, Text};
use tidegate_kube::Key;
use tidegate_kube::manifests::Loaded;

use crate::cuts::{Destination, affected, destination};
use crate::forecast::forecast;
use crate::lost_paths::lost_paths;
use crate::refusals::refusals;
use crate::route::Places;
use crate::simulation::Simulation;
use crate::stand_ins::StandIns;

/// A change, and the traffic that it could cut.
pub struct Proposal {
    loaded: Loaded,
    deletions: Vec<Key>,
    notes: Vec<String>,
    flows: Vec<Connection>,
    peers: BTreeSet<IpAddr>,
    destinations: BTreeSet<Destination>,
    history: Option<History>,
    /// Those of the history's workloads.
    namespaces: BTreeSet<Text>,
}

/// A proposal, with as much of the agent's engine as it bears on.
pub struct LivePlan {
    proposal: Proposal,
    before: Simulation,
    /// The policies that bear on the history.
    policies: Engine,
    services: BTreeMap<Destination, Name>,
}

impl Proposal {
    /// `flows` reads the connections at this node's pods. Neither that nor `history` is called for a change that
    /// cannot be read.
    pub fn new(
        (change, namespace): (&Change, &str),
        node_name: &str,
        history: impl FnOnce() -> Result<Option<History>>,
        flows: impl FnOnce() -> Result<Vec<Connection>>,
    ) -> Result<Self> {
        let (mut loaded, deletions) = crate::change::read(change, node_name, namespace)?;
        let workloads =
            loaded.events.extract_if(.., |it| matches!(it, Event::Pod(name, _) if is_workload(name)));
        let note = "Workloads are left out: a running agent knows only their pods.";
        let notes = Vec::from_iter((workloads.count() > 0).then(|| note.into()));
        let flows = flows()?;
        let peers = flows.iter().map(Connection::peer).collect();
        let destinations = flows.iter().filter_map(destination).collect();
        let history = history()?;
        let parties =
            history.iter().flat_map(|it| &it.paths).flat_map(|it| [&it.path.client, &it.path.server]);
        let namespaces =
            parties.filter_map(|party| Some(party.workload()?.namespace.as_str().into())).collect();
        Ok(Self { loaded, deletions, notes, flows, peers, destinations, history, namespaces })
    }

    pub fn excerpt(mut self, engine: &Engine, places: Places, pod_ranges: &[IpNet]) -> Result<LivePlan> {
        StandIns::new(pod_ranges).give_addresses(&mut self.loaded, Some(engine))?;
        let removals = Vec::from_iter(self.deletions.iter().map(Key::removal));
        let events = [&self.loaded.skipped[..], &self.loaded.events, &removals].concat();
        let excerpt =
            engine.excerpt_for_change(&events, self.peers.iter().filter_map(|it| engine.pod_at(*it)));
        let named = |&asked: &Destination| Some((asked, engine.service_at(asked.0, asked.1)?.clone()));
        let services = self.destinations.iter().filter_map(named).collect();
        let policies = engine.excerpt_for_namespaces(&self.namespaces);
        Ok(LivePlan { proposal: self, policies, before: Simulation::of(excerpt, places), services })
    }
}

/// The model has a workload as one pod, whose name starts with its kind.
fn is_workload(pod: &Name) -> bool {
    pod.name.contains('/')
}

impl LivePlan {
    /// What the change would apply.
    pub fn events(&mut self) -> &mut [Event] {
        &mut self.proposal.loaded.events
    }

    /// `unwatched` are objects that the change needs, and that the agent does not follow yet.
    pub fn finish(self, unwatched: Vec<Event>, keeps_connections: bool) -> Result<Forecast> {
        let Self {
            proposal: Proposal { loaded, deletions, mut notes, flows, history, .. },
            mut before,
            mut policies,
            services,
        } = self;
        unwatched.iter().for_each(|event| policies.observe(event.clone()));
        let removals = Vec::from_iter(deletions.iter().map(Key::removal));
        let change = loaded.skipped.iter().chain(&loaded.events).chain(&removals);
        let lost =
            history.as_ref().map(|history| lost_paths(&policies, change, history, &mut notes)).transpose()?;
        let gaps = history.map(|history| history.gaps).unwrap_or_default();
        before.observe(unwatched);
        // Writes that the agent or the excerpt has yet to make are not the change's.
        before.sync()?;

        let mut after = before.clone();
        after.observe(loaded.skipped.into_iter().chain(loaded.events));
        for key in deletions {
            let counts = after.engine.counts();
            after.observe([key.removal()]);
            ensure!(after.engine.counts() != counts, "--delete: the agent uses no {key}");
        }
        let report = after.sync()?;
        let mut problems: Vec<_> = loaded.problems.into_iter().map(|problem| problem.message).collect();
        let known: Vec<_> = refusals(&before.engine).collect();
        problems.extend(refusals(&after.engine).filter(|new| !known.contains(new)));

        let connections =
            affected([&mut before, &mut after], flows, &services, keeps_connections, &mut notes)?;
        Ok(Forecast { notes, problems, history: lost, gaps, ..forecast(&report, Some(connections)) })
    }
}
