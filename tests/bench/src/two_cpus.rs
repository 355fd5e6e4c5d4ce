//! Times XDP on two CPUs at once, each with flows of its own, as a card's queues would spread them.
//!
//! Two CPUs may share a core or a cache, which slows any program. So one baseline is a CPU alone, and the other
//! is both CPUs on a node each, where they share no map.

use std::cell::RefCell;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use aya::programs::ProgramFd;
use tidegate_packets::conversation::Transport;
use tidegate_packets::{Action, Hook, Rig, Yardsticks};

use crate::spread::Spread;
use crate::timing::{Comparison, Timing, compare, stay_on_cpu};
use crate::xdp::{Node, Traffic};

/// How often a batch goes over its known flows.
const PASSES: usize = 20;

#[derive(Clone, Copy, PartialEq)]
enum Arrangement {
    InTurn,
    OnTwoNodes,
    OnOneNode,
}

const ROWS: [(&str, Traffic, Arrangement); 4] = [
    ("busy flows, to one CPU alone", Traffic::AllKnownFlows, Arrangement::InTurn),
    ("busy flows, to two CPUs on a node each", Traffic::AllKnownFlows, Arrangement::OnTwoNodes),
    ("new flows, to one CPU alone", Traffic::NewToOneService, Arrangement::InTurn),
    ("new flows, to two CPUs on a node each", Traffic::NewToOneService, Arrangement::OnTwoNodes),
];

pub fn measure() -> Result<Vec<Comparison>> {
    progress!("Timing XDP on two CPUs");
    ensure!(thread::available_parallelism()?.get() >= 2, "there is only one");
    // Both programs run in the inner rig's namespace, and so share its devices and routes.
    Rig::with(|first| {
        Rig::with(|second| {
            second.netns.ip("link add parked0 type veth peer name parked1")?;
            let mut feeders = [Yardsticks::load()?, Yardsticks::load()?];
            feeders[0].park_feeder("parked0")?;
            feeders[1].park_feeder("parked1")?;
            let (first, second) =
                (Node::new(first, 1, Transport::Tcp)?, Node::new(second, 1, Transport::Tcp)?);
            let pair = RefCell::new(Pair { first, second, feeders, busy_percent: Vec::new() });
            let time = |traffic, arrangement| pair.borrow_mut().time(traffic, arrangement);
            let both = |(name, traffic, baseline)| {
                compare(name, || time(traffic, baseline), || time(traffic, Arrangement::OnOneNode))
            };
            let rows = ROWS.into_iter().map(both).collect::<Result<_>>()?;
            let busy = Spread::of(pair.into_inner().busy_percent);
            progress!("At once, the two CPUs were at this work for {busy}% of the time");
            Ok(rows)
        })
    })
}

struct Pair<'a, 'first, 'second> {
    first: Node<'a, 'first>,
    second: Node<'a, 'second>,
    /// One for each CPU.
    feeders: [Yardsticks; 2],
    /// Of each batch that ran at once. At 50 the CPUs may have taken turns, and the figures say nothing.
    busy_percent: Vec<f64>,
}

impl Pair<'_, '_, '_> {
    /// Each CPU takes half of a node's frames.
    fn time(&mut self, traffic: Traffic, arrangement: Arrangement) -> Result<Timing> {
        let Self { first, second, feeders, .. } = self;
        let is_apart = arrangement == Arrangement::OnTwoNodes;
        let frames =
            [first.frames(traffic), if is_apart { second.frames(traffic) } else { first.frames(traffic) }];
        let half = frames[0].len() / 2;
        feeders[0].set_frames(&frames[0][..half])?;
        feeders[1].set_frames(&frames[1][half..])?;
        let count = (half * if traffic.opens() { 1 } else { PASSES }) as u32;
        let programs = [
            first.rig.program(Hook::Xdp)?,
            if is_apart { second.rig.program(Hook::Xdp)? } else { first.rig.program(Hook::Xdp)? },
        ];

        let (before, at_once) = ([first.counts(), second.counts()], arrangement != Arrangement::InTurn);
        let started = Instant::now();
        let timing = feed(feeders, &programs, count, at_once)?;
        if at_once {
            self.busy_percent
                .push(100.0 * timing.total() * f64::from(count) / started.elapsed().as_nanos() as f64);
        }
        let on_second = if is_apart { count } else { 0 };
        first.end_batch(traffic, 2 * count - on_second, before[0])?;
        second.end_batch(traffic, on_second, before[1])?;
        Ok(timing)
    }
}

/// The mean of the two CPUs' times.
fn feed(
    feeders: &mut [Yardsticks; 2],
    programs: &[ProgramFd; 2],
    count: u32,
    at_once: bool,
) -> Result<Timing> {
    let start = Barrier::new(if at_once { 2 } else { 1 });
    let run = |cpu: usize, feeder: &mut Yardsticks| {
        let placed = stay_on_cpu(cpu);
        start.wait();
        placed.and_then(|()| Timing::of(feeder, &programs[cpu], Hook::Xdp, count, Action::Sent))
    };
    let [one, other] = feeders;
    thread::scope(|scope| {
        let finish =
            |thread: thread::ScopedJoinHandle<Result<Timing>>| thread.join().expect("it does not panic");
        let first = scope.spawn(|| run(0, one));
        let (first, second) = if at_once {
            let second = scope.spawn(|| run(1, other));
            (finish(first), finish(second))
        } else {
            (finish(first), finish(scope.spawn(|| run(1, other))))
        };
        Ok(first?.midpoint(second?))
    })
}
