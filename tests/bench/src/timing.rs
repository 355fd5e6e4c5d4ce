//! Times a program on two nodes in turn.
//!
//! Each packet is a test run of its own, because a repeated run would see the rewritten packet. The
//! clock readings around it would flatter a ratio, so the time of an ignored frame is taken off.

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use serde::Serialize;
use tidegate_packets::craft::{NODE_MAC, ROUTER_MAC};
use tidegate_packets::{Action, Hook, Rig};

use crate::spread::Spread;

const ROUNDS: usize = 101;
/// No run takes this long unless the thread lost its CPU.
const PREEMPTED: Duration = Duration::from_micros(100);
const ARP: [u8; 2] = [0x08, 0x06];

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

/// The mean ns of one batch, and of the ignored frames just before it.
#[derive(Clone, Copy)]
pub struct Timing {
    gross: f64,
    floor: f64,
}

impl Timing {
    pub fn of(rig: &mut Rig, hook: Hook, frames: &[Frame], expected: Action) -> Result<Self> {
        let ignored = [&NODE_MAC[..], &ROUTER_MAC, &ARP, &[0; 40]].concat();
        let floor = run(rig, hook, &vec![ignored; frames.len()], Action::Pass)?;
        Ok(Self { gross: run(rig, hook, frames, expected)?, floor })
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

/// The mean ns a frame, by the kernel's clock.
pub fn run(rig: &mut Rig, hook: Hook, frames: &[Frame], expected: Action) -> Result<f64> {
    let (mut total, mut timed) = (Duration::ZERO, 0_u32);
    for frame in frames {
        let run = rig.run(hook, frame)?;
        ensure!(
            run.action == expected,
            "{:?} in place of {expected:?}, with drops {:?}",
            run.action,
            rig.drops()
        );
        if run.duration < PREEMPTED {
            total += run.duration;
            timed += 1;
        }
    }
    Ok(total.as_nanos() as f64 / f64::from(timed))
}

/// Returns how many entries there were.
pub fn forget_pending(rig: &Rig) -> Result<usize> {
    let (pending, flows) = (rig.map("flows_pending"), rig.flows("flows_pending"));
    flows.iter().try_for_each(|(key, _)| pending.delete(bytemuck::bytes_of(key)).map(drop))?;
    Ok(flows.len())
}
