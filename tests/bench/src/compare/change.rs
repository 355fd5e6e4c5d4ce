//! How long one endpoint change takes to reach packets.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::probes::{Role, switch_slice};
use super::{Figures, Lab, Limit, Rival, Row, Samples};

const ROUNDS: usize = 5;
/// A side gets this long in a round, and at least one sample.
const TURN: Duration = Duration::from_secs(2);
/// Each change finds the machine at rest.
const REST: Duration = Duration::from_millis(30);

/// Milliseconds until a new connection reaches the new backend.
pub struct Timing {
    /// The packet can come before the answer, which counts as no time.
    pub from_answer: f64,
    pub from_request: f64,
}

/// Every dataplane is paused, before and after.
pub fn measure(lab: &mut Lab, figures: &mut Figures) -> Result<()> {
    let (mut from_answer, mut from_request) = (Samples::default(), Samples::default());
    for round in 0..ROUNDS {
        progress!("Timing an endpoint change, round {} of {ROUNDS}", round + 1);
        for turn in lab.turns(round) {
            lab.sides[turn].resume()?;
            for timing in take_turn(lab, turn)? {
                from_answer.add(lab.sides[turn].dataplane, timing.from_answer);
                from_request.add(lab.sides[turn].dataplane, timing.from_request);
            }
            lab.sides[turn].pause()?;
        }
    }
    let row = Row::new("One endpoint change, from the server's answer to a packet, ms", &from_answer);
    figures.add(row.target(Rival::KubeProxy, Limit::AtMost(0.005)));
    figures.add(Row::new("The same, from sending the request, ms", &from_request));
    Ok(())
}

pub fn take_turn(lab: &mut Lab, side: usize) -> Result<Vec<Timing>> {
    lab.sides[side].await_backend(lab.switched_to)?;
    let (started, mut timings) = (Instant::now(), Vec::new());
    while started.elapsed() < TURN {
        match lab.sides[side].agent() {
            Some(_) => thread::sleep(REST),
            // It works on after its rules are in force.
            None => lab.sides[side].process()?.wait_until_quiet()?,
        }
        timings.push(switch(lab, side)?);
    }
    Ok(timings)
}

pub fn switch(lab: &mut Lab, side: usize) -> Result<Timing> {
    lab.switched_to = if lab.switched_to == Role::Near { Role::Spare } else { Role::Near };
    let (side, backend) = (&lab.sides[side], lab.switched_to);
    thread::scope(|scope| {
        let change = scope.spawn(|| lab.server.replace(&switch_slice(backend)));
        let reached = side.await_backend(backend)?;
        let times = change.join().expect("the request does not panic")?;
        let [from_request, from_answer] = times.map(|time| (reached - time).as_secs_f64() * 1e3);
        Ok(Timing { from_answer, from_request })
    })
}
