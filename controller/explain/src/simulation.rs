//! The agent's own engine over maps in memory, on a node where any pod can be made local.

use anyhow::Result;
use tidegate_api::answer::Answer;
use tidegate_api::question::Question;
use tidegate_common::InterfaceIndex;
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Event, Name};
use tidegate_core::{Config, Engine, MemoryStore, SyncReport, Tables};

use crate::explainer::{Explainer, decide, verdict};
use crate::findings::assemble;
use crate::refusals::refusals;
use crate::route::{Places, Route};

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
        let allows = |question: Result<_, _>| {
            question.ok().is_none_or(|asked| decide(&self.engine, &asked).0.allows())
        };
        let is_open = |target| {
            allows(route.egress(&self.engine, target))
                && route.ways(target).all(|way| allows(route.ingress(&self.engine, target, &way)))
        };
        Ok(verdict(!route.targets.is_empty() && route.targets.iter().all(is_open)))
    }

    pub fn answer(&mut self, question: &Question) -> Result<Answer> {
        let route = self.prepare(question)?;
        let explainer = Explainer::new(&self.engine);
        let explain = |target| (explainer.egress(&route, target), explainer.ingress(&route, target));
        let findings = route.targets.iter().map(explain).collect();
        Ok(assemble(question, route, findings, refusals(&self.engine).collect()))
    }
}
