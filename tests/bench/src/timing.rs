//! Times two programs, or one on two nodes, in turn.
//!
//! A feeder runs the program on each frame of a batch. Its own time would flatter a ratio, so that is taken off.

use anyhow::{Result, ensure};
use aya::programs::ProgramFd;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use serde::Serialize;
use tidegate_packets::{Action, Hook, Rig, Yardsticks};

use crate::spread::Spread;

const ROUNDS: usize = 31;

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

    fn net(self) -> f64 {
        self.gross - self.floor
    }
}

pub fn stay_on_this_cpu() -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(sched_getcpu()?)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)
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

/// Returns how many entries there were.
pub fn forget_pending(rig: &Rig) -> Result<usize> {
    let (pending, flows) = (rig.map("flows_pending"), rig.flows("flows_pending"));
    flows.iter().try_for_each(|(key, _)| pending.delete(bytemuck::bytes_of(key)).map(drop))?;
    Ok(flows.len())
}
