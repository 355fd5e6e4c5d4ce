//! Tidegate beside kube-proxy: clusters of the same shape, each with another dataplane, on one API server.

mod change;
pub mod direct_return;
mod figures;
mod lab;
mod lane;
mod life;
pub mod many_flows;
mod operations;
mod overlay;
mod probes;
mod rate;
mod row;
mod side;
mod traffic;

use anyhow::{Context, Result};
use tidegate_lab::address::Node;

pub use self::figures::Figures;
use self::figures::Growth;
use self::lab::Lab;
use self::life::Lives;
pub use self::operations::Change;
use self::row::{Limit, Rival, Row, Samples};
pub use self::side::Dataplane;
use self::side::{Pace, Side};
use crate::agent::{check_backends, kernel_maps_mib};
use crate::objects::MOST_SERVICES;
use crate::report::Report;
use crate::spread::Spread;
use crate::{Options, Part};

const PARTS: [Part; 6] = [Part::Cluster, Part::Cpu, Part::Change, Part::Traffic, Part::Rate, Part::Scale];
const STARTS_AT_EACH_SIZE: usize = 3;

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    if !PARTS.into_iter().any(|part| options.wants(part)) {
        return Ok(());
    }
    let lab = &mut Lab::new(&options.kube_proxy)?;
    if options.wants(Part::Traffic) {
        for services in [options.services / 50, options.services / 5].into_iter().filter(|&size| size > 0) {
            lab.grow_to(services)?;
            Lives::default().start_all(lab)?;
            traffic::add_to_chart(lab, &mut report.comparison)?;
        }
    }
    lab.grow_to(options.services)?;
    if PARTS.into_iter().any(|part| part != Part::Scale && options.wants(part)) {
        at_the_usual_size(options, lab, report)?;
    }
    if options.wants(Part::Scale) {
        lab.sides.iter_mut().try_for_each(Side::stop)?;
        lab.sides.truncate(Dataplane::Tidegate as usize + 1);
        let mut sizes = Vec::from([1, 4, 10].map(|times| MOST_SERVICES.min(times * options.services)));
        sizes.dedup();
        for services in sizes {
            lab.grow_to(services)?;
            report.comparison.growth.push(tidegate_alone(lab)?);
            if options.wants(Part::Traffic) && services > options.services {
                traffic::add_to_chart(lab, &mut report.comparison)?;
            }
            options.output.save(report)?;
        }
    }
    Ok(())
}

fn at_the_usual_size(options: &Options, lab: &mut Lab, report: &mut Report) -> Result<()> {
    let mut lives = Lives::default();
    let times_lives = options.wants(Part::Cluster) || options.wants(Part::Cpu);
    if times_lives || options.wants(Part::Traffic) {
        lives.take_turns(lab, times_lives, options.wants(Part::Cpu))?;
    }
    lives.start_all(lab)?;
    if options.wants(Part::Cpu) {
        lives.idle(lab, &mut report.comparison)?;
    }
    if options.wants(Part::Cluster) {
        report.starts.push(lives.conclude(lab, &mut report.comparison)?);
        let side = lab.tidegate();
        side.resume()?;
        report.changes = operations::count(&lab.server, &side.agents[Node::A as usize], lab.services)?;
        side.pause()?;
    }
    options.output.save(report)?;
    if options.wants(Part::Change) {
        change::measure(lab, &mut report.comparison)?;
        options.output.save(report)?;
    }
    if options.wants(Part::Traffic) {
        traffic::measure(lab, &mut report.comparison)?;
        traffic::add_to_chart(lab, &mut report.comparison)?;
        options.output.save(report)?;
    }
    if options.wants(Part::Rate) {
        rate::measure(lab, &mut report.comparison)?;
    }
    options.output.save(report)
}

/// Leaves it paused.
fn tidegate_alone(lab: &mut Lab) -> Result<Growth> {
    progress!("Starting Tidegate {STARTS_AT_EACH_SIZE} times, and timing an endpoint change");
    let turn = Dataplane::Tidegate as usize;
    let starts = (0..STARTS_AT_EACH_SIZE).map(|_| lab.sides[turn].start(Node::A, Pace::Default));
    let seconds_to_ready = Spread::of(starts.collect::<Result<Vec<_>>>()?);
    let mut changes = change::take_turn(lab, turn)?;
    changes.extend(change::take_turn(lab, turn)?);
    let side = lab.tidegate();
    let agent = side.agent().context("the agent is not running")?;
    check_backends(agent, lab.services)?;
    side.pause()?;
    Ok(Growth {
        services: lab.services,
        seconds_to_ready,
        change_ms: Spread::of(changes.iter().map(|timing| timing.from_request)),
        peak_mib: side.process()?.peak_mib()?,
        kernel_maps_mib: kernel_maps_mib(agent)?,
    })
}
