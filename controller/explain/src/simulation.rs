//! The agent's own engine over maps in memory, on a node where any pod can be made local.

use anyhow::Result;
use tidegate_api::answer::{Answer, Connection, Explanation, Party};
use tidegate_api::question::Question;
use tidegate_common::InterfaceIndex;
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Direction, Event, Name};
use tidegate_core::{Config, Engine, MemoryStore, SyncReport, Tables};

use crate::explainer::{Explainer, decide, verdict};
use crate::refusals::refusals;
use crate::route::{Host, Places, Route};

/// The kernel numbers interfaces below this.
const FIRST_SIMULATED_VETH: u32 = 1 << 31;

#[derive(Clone)]
pub struct Simulation {
    pub engine: Engine,
    pub places: Places,
    next_veth: u32,
}

impl Simulation {
    pub fn new(config: Config, events: &[Event], places: Places) -> Result<Self> {
        let mut simulation = Self::of(Engine::new(config, Tables::default()), places);
        simulation.observe(events.iter().cloned());
        simulation.sync()?;
        Ok(simulation)
    }

    /// Goes on from an excerpt of a running agent's engine.
    pub fn of(engine: Engine, places: Places) -> Self {
        Self { engine, places, next_veth: FIRST_SIMULATED_VETH }
    }

    pub fn observe(&mut self, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| self.engine.observe(event));
    }

    /// The engine keeps its own copy of the maps, so the store need not last.
    pub fn sync(&mut self) -> Result<SyncReport> {
        let mut report = self.engine.sync(&mut MemoryStore::default());
        report.failures.pop().map_or(Ok(report), |failure| Err(failure.into()))
    }

    /// Gives a veth to each pod that has none, so that its policies are compiled. Says whether any had none.
    pub fn attach<'a>(&mut self, pods: impl IntoIterator<Item = &'a Name>) -> bool {
        let first = self.next_veth;
        for name in pods {
            let Some(pod) = self.engine.pod(name).filter(|_| self.engine.veth_of(name).is_none()) else {
                continue;
            };
            let veth = Some(InterfaceIndex { id: self.next_veth });
            let owned = pod.addresses.iter().filter(|address| self.engine.pod_at(**address) == Some(name));
            let routes: Vec<_> = owned.map(|address| Event::PodAddress(*address, veth)).collect();
            self.observe(routes);
            self.next_veth += 1;
        }
        self.next_veth > first
    }

    fn prepare(&mut self, question: &Question) -> Result<Route> {
        let route = self.places.route(&self.engine, question)?;
        if self.attach(route.pods()) {
            self.sync()?;
        }
        Ok(route)
    }

    /// The verdict of [`Self::answer`], without the cost of working out its reasons.
    pub fn verdict(&mut self, question: &Question) -> Result<Verdict> {
        let route = self.prepare(question)?;
        let allows = |target, direction| {
            let question = self.places.question_at(&self.engine, &route, target, direction);
            question.ok().is_none_or(|asked| decide(&self.engine, &asked).0.allows())
        };
        let is_open = |target| Direction::ALL.into_iter().all(|direction| allows(target, direction));
        Ok(verdict(!route.targets.is_empty() && route.targets.iter().all(is_open)))
    }

    pub fn answer(&mut self, question: &Question) -> Result<Answer> {
        let route = self.prepare(question)?;
        let explainer = Explainer::new(&self.engine);
        let explain = |target| {
            [Direction::Egress, Direction::Ingress]
                .map(|it| explainer.explain_at(&self.places, &route, target, it))
        };
        let explanations = route.targets.iter().map(explain).collect();
        Ok(assemble(question, route, explanations, refusals(&self.engine).collect()))
    }
}

/// `explanations` are those on egress and ingress, for each of the route's targets.
pub(crate) fn assemble(
    question: &Question,
    route: Route,
    explanations: Vec<[Explanation; 2]>,
    refused: Vec<String>,
) -> Answer {
    let party = |host: &Host| Party { address: host.address, pod: host.pod.as_ref().map(Name::to_string) };
    let connect = |((target, port), [egress, ingress]): (&(Host, u16), [Explanation; 2])| Connection {
        source: party(&route.source),
        destination: party(target),
        port: *port,
        verdict: verdict(egress.verdict == Verdict::Allow && ingress.verdict == Verdict::Allow),
        egress,
        ingress,
    };
    let connections: Vec<_> = route.targets.iter().zip(explanations).map(connect).collect();
    let (total, mut notes) = (connections.len(), route.notes);
    let denied = connections.iter().filter(|connection| connection.verdict == Verdict::Deny).count();
    if 0 < denied && denied < total {
        notes.push(format!("Only {denied} of {total} backends are denied: some connections work."));
    }
    notes.extend(refused);
    let is_audited = |it: &Connection| it.egress.would_drop.is_some() || it.ingress.would_drop.is_some();
    Answer {
        from: question.from.to_string(),
        to: question.to.to_string(),
        protocol: question.port.protocol.to_string(),
        port: question.port.number,
        verdict: verdict(denied == 0 && total > 0),
        would_drop: denied == 0 && connections.iter().any(is_audited),
        service: route.service.as_ref().map(Name::to_string),
        notes,
        connections,
        kernel: None,
    }
}
