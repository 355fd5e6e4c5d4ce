//! A plan: map operations in a safe order, grouped in steps so that a failure blocks only what depends on it.

use std::collections::BTreeSet;

use tidegate_common::{FrontendKey, SetId};

use crate::model::Name;
use crate::{Failure, MapStore, Op, Owner, SyncReport, Tables};

/// A longer batch is no faster, and takes more memory.
const LONGEST_BATCH: usize = 256;

/// What stays dirty when a step does not finish.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Work {
    Policy,
    Host,
    SetsOf(Name),
    MaglevOf(Name),
    Frontend(FrontendKey),
    RetiredSet(SetId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StepId(usize);

/// Operations that run in order, up to the first that fails.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Step {
    owner: Owner,
    work: Work,
    ops: Box<[Op]>,
    prerequisites: Vec<StepId>,
    is_held_back: bool,
    counts_as_written: bool,
}

impl Step {
    pub(crate) fn new(owner: Owner, work: Work, ops: impl IntoIterator<Item = Op>) -> Self {
        let ops = ops.into_iter().collect();
        Self { owner, work, ops, prerequisites: Vec::new(), is_held_back: false, counts_as_written: true }
    }

    /// Runs only if all of these finished.
    pub(crate) fn after(self, steps: impl IntoIterator<Item = StepId>) -> Self {
        Self { prerequisites: steps.into_iter().collect(), ..self }
    }

    /// Skips the step if `is_held_back`: something that it needs failed in an earlier part of the plan.
    pub(crate) fn held_back(self, is_held_back: bool) -> Self {
        Self { is_held_back, ..self }
    }

    pub(crate) fn len(&self) -> usize {
        self.ops.len()
    }

    /// For a step that stages entries which the same plan then deletes. They do not count as written.
    pub(crate) fn before_deletion(self) -> Self {
        Self { counts_as_written: false, ..self }
    }

    fn run(
        &self,
        store: &mut (impl MapStore + ?Sized),
        tables: &mut Tables,
        report: &mut SyncReport,
    ) -> bool {
        let alike =
            self.ops.chunk_by(|one, next| (one.map(), one.is_delete()) == (next.map(), next.is_delete()));
        for ops in alike.flat_map(|ops| ops.chunks(LONGEST_BATCH)) {
            let entries = Vec::from_iter(ops.iter().map_while(Op::entry));
            let written =
                ops[0].map().filter(|_| entries.len() > 1).map_or(0, |map| store.put_many(map, &entries));
            for (place, op) in ops.iter().enumerate() {
                if place >= written
                    && let Err(cause) = op.write_to(store)
                {
                    report.failures.push(Failure { owner: self.owner.clone(), map: op.map(), cause });
                    return false;
                }
                tables.apply(op);
                report.record(op, self.counts_as_written);
            }
        }
        true
    }
}

/// As [`Plan::run`], for steps that each need the one before.
pub(crate) fn run_in_order(
    mut steps: impl Iterator<Item = Step>,
    store: &mut (impl MapStore + ?Sized),
    tables: &mut Tables,
) -> (SyncReport, BTreeSet<Work>) {
    let mut report = SyncReport::default();
    let failed = steps.find(|step| !step.run(store, tables, &mut report));
    (report, failed.map(|step| step.work).into_iter().collect())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The state of the engine that the plan was made for.
    pub(crate) revision: u64,
    steps: Vec<Step>,
}

impl Plan {
    pub(crate) fn new(revision: u64) -> Self {
        Self { revision, steps: Vec::new() }
    }

    /// Every operation in order, the commit included.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.steps.iter().flat_map(|step| &step.ops)
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// `None` if the step has nothing to do, in which case it is left out.
    pub(crate) fn push(&mut self, step: Step) -> Option<StepId> {
        (!step.ops.is_empty()).then(|| {
            self.steps.push(step);
            StepId(self.steps.len() - 1)
        })
    }

    /// Also returns the work of the steps that failed or were held back.
    pub(crate) fn run(
        self,
        store: &mut (impl MapStore + ?Sized),
        tables: &mut Tables,
    ) -> (SyncReport, BTreeSet<Work>) {
        let mut report = SyncReport::default();
        let mut unfinished = BTreeSet::new();
        let mut finished = Vec::with_capacity(self.steps.len());
        for step in self.steps {
            let may_run = step.prerequisites.iter().all(|&StepId(earlier)| finished[earlier]);
            let has_finished = may_run && !step.is_held_back && step.run(store, tables, &mut report);
            finished.push(has_finished);
            if !has_finished {
                unfinished.insert(step.work);
            }
        }
        (report, unfinished)
    }
}
