//! Times two programs, or one on two nodes, in turn.
//!
//! A feeder runs the program on each frame of a batch. Its own time would flatter a ratio, so that is taken off.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::programs::ProgramFd;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use serde::Serialize;
use tidegate_packets::{Action, Hook, Yardsticks};

use crate::spread::Spread;

const ROUNDS: usize = 31;

/// A UDP flow that has had an answer, and still talks after this long, is a lasting one.
pub const LASTING: Duration = Duration::from_secs(3);

pub type Frame = Vec<u8>;

/// Times are in ns a packet, and net of the floor. Ratios are taken round by round.
#[derive(Serialize)]
pub struct Comparison {
    pub traffic: &'static str,
    pub floor: Spread,
    pub small: Spread,
    pub large: Spread,
    pub gross_ratio: Spread,
    pub ratio: Spread,
}

/// The mean ns of one batch, and of the feeder alone just before it.
#[derive(Clone, Copy)]
pub struct Timing {
    gross: f64,
    floor: f64,
}

impl Timing {
    /// Runs `program` on the next `count` of the feeder's frames, which go round in a ring.
    pub fn of(
        feeder: &mut Yardsticks,
        program: &ProgramFd,
        hook: Hook,
        count: u32,
        last: Action,
    ) -> Result<Self> {
        let idle = feeder.idle(hook)?;
        let mut time = |program, expected| {
            let (time, action) = feeder.feed(program, hook, count)?;
            ensure!(action == expected, "{action:?} in place of {expected:?}");
            Ok(time.as_nanos() as f64 / f64::from(count))
        };
        Ok(Self { floor: time(&idle, Action::Pass)?, gross: time(program, last)? })
    }

    pub fn midpoint(self, other: Self) -> Self {
        Self { gross: self.gross.midpoint(other.gross), floor: self.floor.midpoint(other.floor) }
    }

    /// The CPU time of both runs, for each packet.
    pub fn total(self) -> f64 {
        self.gross + self.floor
    }

    fn net(self) -> f64 {
        self.gross - self.floor
    }
}

pub fn stay_on_this_cpu() -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(sched_getcpu()?)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)
}

/// Counts among the CPUs that the benchmark may use, and round again if there are too few.
pub fn stay_on_cpu(number: usize) -> Result<()> {
    let (this_thread, mut chosen) = (Pid::from_raw(0), CpuSet::new());
    let allowed = sched_getaffinity(this_thread)?;
    let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).cycle();
    chosen.set(cpus.nth(number).context("there is no CPU")?)?;
    Ok(sched_setaffinity(this_thread, &chosen)?)
}

pub fn compare(
    traffic: &'static str,
    mut small: impl FnMut() -> Result<Timing>,
    mut large: impl FnMut() -> Result<Timing>,
) -> Result<Comparison> {
    eprintln!("    {traffic}");
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        rounds.push(if round % 2 == 0 {
            (small()?, large()?)
        } else {
            let first = large()?;
            (small()?, first)
        });
    }
    let spread = |figure: fn(&(Timing, Timing)) -> f64| Spread::of(rounds.iter().map(figure));
    Ok(Comparison {
        traffic,
        floor: spread(|(small, large)| small.floor.midpoint(large.floor)),
        small: spread(|(small, _)| small.net()),
        large: spread(|(_, large)| large.net()),
        gross_ratio: spread(|(small, large)| large.gross / small.gross),
        ratio: spread(|(small, large)| large.net() / small.net()),
    })
}
