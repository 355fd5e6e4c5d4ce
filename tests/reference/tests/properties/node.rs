//! An engine and its maps, beside the reference's view of the same events.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tidegate_common::Epoch;
use tidegate_core::model::Event;
use tidegate_core::{Engine, Fault, MapId, MapStore, MemoryStore, StoreError, SyncReport, Tables};
use tidegate_reference::Cluster;
use tidegate_reference::random::generate::{config, empty_cluster};
use tidegate_reference::random::history::{Coverage, Mishap};
use tidegate_reference::random::probes;

use crate::canonical;
use crate::safety::Watch;

#[derive(Clone)]
pub struct Node {
    pub cluster: Cluster,
    pub engine: Engine,
    pub store: MemoryStore,
    pub rng: Rng,
}

impl Node {
    pub fn new(seed: u64) -> Self {
        let cluster = empty_cluster(seed);
        Self {
            engine: Engine::new(config(&cluster), Tables::default()),
            cluster,
            store: MemoryStore::default(),
            rng: Rng::with_seed(seed),
        }
    }

    pub fn tables(&self) -> &Tables {
        self.engine.tables()
    }

    pub fn observe(&mut self, events: &[Event]) {
        for event in events {
            self.cluster.observe(event.clone());
            self.engine.observe(event.clone());
        }
    }

    /// A new engine adopts the maps, and lists the cluster in any order.
    pub fn restart(&mut self) -> Result<()> {
        self.engine = Engine::new(config(&self.cluster), Tables::read(&self.store)?);
        let mut listing = self.cluster.listing();
        self.rng.shuffle(&mut listing);
        listing.into_iter().for_each(|event| self.engine.observe(event));
        Ok(())
    }

    pub fn sync(&mut self) -> Result<SyncReport> {
        let report = self.engine.sync(&mut self.store);
        ensure!(report.failures.is_empty(), "a sound store failed: {:?}", report.failures);
        Ok(report)
    }

    /// Checks the maps after every write that reaches them, and returns whether the sync ran to its end.
    pub fn sync_safely(&mut self, mishap: Option<Mishap>, coverage: &mut Coverage) -> Result<bool> {
        let before = self.tables().clone();
        let plan = self.engine.plan();
        let planned: Vec<_> = plan.ops().copied().collect();
        let mut store = Recorder { store: &mut self.store, outcomes: Vec::new() };
        match mishap {
            None => {}
            Some(Mishap::Crash { percent }) => store.fail(Fault::AlwaysAfter(planned.len() * percent / 100)),
            Some(Mishap::FailedWrite { percent }) => {
                store.fail(Fault::OnceAfter(planned.len() * percent / 100))
            }
            Some(Mishap::Broken(fault)) => store.fail(fault),
            Some(Mishap::Full { map, room }) => store.store.set_capacity(map, Some(before.len(map) + room)),
        }
        let report = match self.rng.bool() {
            true => sync_in_parts(&mut self.engine, &mut store, &mut self.rng, coverage),
            false => self.engine.apply(plan, &mut store),
        };
        let outcomes = store.outcomes;
        self.store.set_fault(None);
        MapId::ALL.into_iter().for_each(|map| self.store.set_capacity(map, None));

        let failures = outcomes.iter().filter(|written| written.is_none()).count();
        ensure!(report.failures.len() == failures, "{failures} writes failed, but the report is {report:?}");
        ensure!(report.operations() == outcomes.len() - failures, "the report miscounts: {report:?}");
        ensure!(*self.tables() == Tables::read(&self.store)?, "the engine's copy differs from the store");

        let connections = probes::connections(&self.cluster, &before, &mut self.rng, 60);
        let mut watch = Watch::new(before, &self.cluster, connections, coverage);
        let mut rest = planned.iter();
        for write in outcomes.into_iter().flatten() {
            let op = rest
                .find(|op| Write::of(op) == write)
                .context("a write is not in the plan, or out of order")?;
            watch.step(op).with_context(|| format!("after {op:?}"))?;
        }

        coverage.count("cut short", failures > 0);
        coverage.count("cut short with policy staged", canonical::has_staged_values(self.tables()));
        if let Some(Mishap::Crash { .. }) = mishap {
            self.restart()?;
            return Ok(false);
        }
        Ok(failures == 0)
    }

    pub fn equals_a_fresh_compile(&mut self) -> Result<()> {
        let mut fresh = Self { cluster: self.cluster.clone(), ..Self::new(self.rng.u64(..)) };
        fresh.restart()?;
        fresh.sync()?;
        canonical::compare(&self.engine, &fresh.engine)
    }

    pub fn has_nothing_to_write(&mut self) -> Result<()> {
        let plan = self.engine.plan();
        ensure!(plan.is_empty(), "the plan should be empty: {:?}", plan.ops().collect::<Vec<_>>());
        Ok(())
    }
}

/// As the agent does it. The writes must be those of the whole plan, in its order.
fn sync_in_parts(
    engine: &mut Engine,
    store: &mut Recorder,
    rng: &mut Rng,
    coverage: &mut Coverage,
) -> SyncReport {
    let mut report = engine.sync_policy(store);
    loop {
        let (part, is_last) = engine.sync_services(store, rng.usize(1..12));
        coverage.count("a part follows a failure", !part.failures.is_empty() && !is_last);
        report.add(part);
        if is_last {
            return report;
        }
    }
}

/// An operation as a store sees it.
#[derive(PartialEq)]
enum Write {
    Entry { map: MapId, key: Vec<u8>, value: Option<Vec<u8>> },
    Commit(Epoch),
}

impl Write {
    fn of(op: &tidegate_core::Op) -> Self {
        let mut recorder = Recorder { store: &mut MemoryStore::default(), outcomes: Vec::new() };
        op.write_to(&mut recorder).expect("the store is sound");
        recorder.outcomes.pop().flatten().expect("an operation is one write")
    }
}

/// Notes each write, or `None` for one that failed.
struct Recorder<'a> {
    store: &'a mut MemoryStore,
    outcomes: Vec<Option<Write>>,
}

impl Recorder<'_> {
    fn fail(&mut self, fault: Fault) {
        self.store.set_fault(Some(fault));
    }

    fn note(&mut self, outcome: Result<(), StoreError>, write: Write) -> Result<(), StoreError> {
        self.outcomes.push(outcome.is_ok().then_some(write));
        outcome
    }
}

impl MapStore for Recorder<'_> {
    fn put(&mut self, map: MapId, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        let outcome = self.store.put(map, key, value);
        self.note(outcome, Write::Entry { map, key: key.into(), value: Some(value.into()) })
    }

    fn delete(&mut self, map: MapId, key: &[u8]) -> Result<(), StoreError> {
        let outcome = self.store.delete(map, key);
        self.note(outcome, Write::Entry { map, key: key.into(), value: None })
    }

    fn commit(&mut self, epoch: Epoch) -> Result<(), StoreError> {
        let outcome = self.store.commit(epoch);
        self.note(outcome, Write::Commit(epoch))
    }

    fn visit(&self, map: MapId, visitor: &mut dyn FnMut(&[u8], &[u8])) -> Result<(), StoreError> {
        self.store.visit(map, visitor)
    }

    fn epoch(&self) -> Result<Epoch, StoreError> {
        self.store.epoch()
    }
}
