//! Runs a property over random histories, and shrinks the first that breaks it.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{env, fmt};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use tidegate_core::model::Event;
use tidegate_core::{Fault, MapId};

use super::generate::{Generator, Topic};

#[derive(Clone)]
pub struct History {
    pub seed: u64,
    pub steps: Vec<Step>,
}

/// Some events, then one sync.
#[derive(Clone)]
pub struct Step {
    pub events: Vec<Event>,
    pub mishap: Option<Mishap>,
}

/// What goes wrong in one sync.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    /// The agent dies this far into its plan, and starts again.
    Crash {
        percent: usize,
    },
    /// The one write this far into the plan fails.
    FailedWrite {
        percent: usize,
    },
    Broken(Fault),
    /// The map has room for only so many more entries.
    Full {
        map: MapId,
        room: usize,
    },
}

impl Mishap {
    pub fn crash(rng: &mut Rng) -> Self {
        Self::Crash { percent: rng.usize(..100) }
    }

    pub fn fault(rng: &mut Rng) -> Self {
        match rng.u8(..4) {
            0 => Self::Broken(Fault::Commit),
            1 => Self::Broken(Fault::Map(any_map(rng))),
            _ => Self::FailedWrite { percent: rng.usize(..100) },
        }
    }

    pub fn full_map(rng: &mut Rng) -> Self {
        Self::Full { map: any_map(rng), room: rng.usize(..2) }
    }
}

fn any_map(rng: &mut Rng) -> MapId {
    MapId::ALL[rng.usize(..MapId::ALL.len())]
}

pub struct Property<'a> {
    pub topic: Topic,
    pub cases: u64,
    pub syncs: usize,
    /// One of these strikes most syncs.
    pub mishaps: &'a [fn(&mut Rng) -> Mishap],
}

impl Property<'_> {
    pub fn check(&self, holds: impl Fn(&History, &mut Coverage) -> Result<()>) -> Coverage {
        let run = |history: &History, coverage: &mut Coverage| {
            catch_unwind(AssertUnwindSafe(|| holds(history, coverage)))
                .unwrap_or_else(|_| Err(anyhow!("panicked")))
        };
        let mut coverage = Coverage::default();
        for seed in seeds(self.cases) {
            let history = self.history(seed);
            if run(&history, &mut coverage).is_err() {
                let history = history.shrink(|smaller| run(smaller, &mut Coverage::default()).is_err());
                let error = run(&history, &mut coverage).expect_err("a history always ends the same way");
                panic!("TIDEGATE_SEED={seed}: {error:#}\n{history}");
            }
        }
        coverage
    }

    fn history(&self, seed: u64) -> History {
        let mut rng = Rng::with_seed(!seed);
        let steps = Generator::new(seed, self.topic).batches(self.syncs).into_iter().map(|events| {
            let mishap = rng.choice(self.mishaps).filter(|_| rng.u8(..3) > 0).map(|make| make(&mut rng));
            Step { events, mishap }
        });
        History { seed, steps: steps.collect() }
    }
}

pub fn seeds(cases: u64) -> std::ops::Range<u64> {
    match number("TIDEGATE_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..cases * number("TIDEGATE_CASES").unwrap_or(1),
    }
}

fn number(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}

impl History {
    pub fn has_mishaps(&self) -> bool {
        self.steps.iter().any(|step| step.mishap.is_some())
    }

    /// Leaves out one step, mishap or event at a time, for as long as the history still fails.
    fn shrink(mut self, fails: impl Fn(&Self) -> bool) -> Self {
        let attempt = |history: &mut Self, edit: &dyn Fn(&mut Vec<Step>)| {
            let mut smaller = history.clone();
            edit(&mut smaller.steps);
            fails(&smaller).then(|| *history = smaller).is_some()
        };
        let mut shrank = true;
        while std::mem::take(&mut shrank) {
            for step in (0..self.steps.len()).rev() {
                if attempt(&mut self, &|steps| _ = steps.remove(step)) {
                    shrank = true;
                    continue;
                }
                shrank |= self.steps[step].mishap.is_some()
                    && attempt(&mut self, &|steps| steps[step].mishap = None);
                for event in (0..self.steps[step].events.len()).rev() {
                    shrank |= attempt(&mut self, &|steps| _ = steps[step].events.remove(event));
                }
            }
        }
        self
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| {
            step.events.iter().try_for_each(|event| writeln!(f, "  {event:?}"))?;
            match step.mishap {
                Some(mishap) => writeln!(f, "sync, with {mishap:?}"),
                None => writeln!(f, "sync"),
            }
        })
    }
}

/// How often the cases met each situation that a property is about.
#[derive(Debug, Default)]
pub struct Coverage(BTreeMap<&'static str, usize>);

impl Coverage {
    const ENOUGH: usize = 20;

    pub fn count(&mut self, situation: &'static str, met: bool) {
        if met {
            *self.0.entry(situation).or_default() += 1;
        }
    }

    /// A single case, run by its seed, cannot be expected to meet everything.
    pub fn require(&self, situations: &[&str]) {
        println!("{self:?}");
        for situation in situations.iter().filter(|_| number("TIDEGATE_SEED").is_none()) {
            let count = self.0.get(situation).copied().unwrap_or(0);
            assert!(count >= Self::ENOUGH, "the cases met \"{situation}\" only {count} times");
        }
    }
}
