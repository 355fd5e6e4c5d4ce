//! A question to a running agent. Its own engine rules on the ends that are on its node. Each other end needs
//! its policies compiled, which an excerpt does away from the sync loop.

use anyhow::Result;
use tidegate_core::Engine;
use tidegate_core::model::{Direction, Name};

use super::Question;
use super::answer::{Answer, Ruling};
use super::route::{Host, Places, Route};
use super::ruling::Judge;
use super::simulation::{Simulation, assemble};
use crate::refusals::refusals;

const DIRECTIONS: [Direction; 2] = [Direction::Egress, Direction::Ingress];

pub struct Inquiry {
    question: Question,
    route: Route,
    /// Egress and ingress for each target. `None` at a pod on another node.
    rulings: Vec<[Option<Ruling>; 2]>,
    refused: Vec<String>,
    elsewhere: Simulation,
}

impl Inquiry {
    pub fn begin(engine: &Engine, places: Places, question: Question) -> Result<Self> {
        let (route, judge) = (places.route(engine, &question)?, Judge::new(engine));
        let rule_on = |target: &(Host, u16), direction| {
            let is_here = pod_at(&route, target, direction).is_none_or(|pod| engine.veth_of(pod).is_some());
            is_here.then(|| judge.rule_at(&places, &route, target, direction))
        };
        let rulings = route.targets.iter().map(|target| DIRECTIONS.map(|it| rule_on(target, it))).collect();
        let refused = refusals(engine).collect();
        let elsewhere = Simulation::of(engine.excerpt_for_pods(route.pods()), places);
        Ok(Self { question, route, rulings, refused, elsewhere })
    }

    pub fn finish(self) -> Result<Answer> {
        let Self { question, route, rulings, mut refused, mut elsewhere } = self;
        for (target, rulings) in route.targets.iter().zip(&rulings) {
            let open = DIRECTIONS.into_iter().zip(rulings).filter(|(_, ruling)| ruling.is_none());
            elsewhere.attach(open.filter_map(|(direction, _)| pod_at(&route, target, direction)));
        }
        elsewhere.sync()?;
        let judge = Judge::new(&elsewhere.engine);
        let complete = |(target, [egress, ingress]): (_, [Option<Ruling>; 2])| {
            let rule_on = |direction| judge.rule_at(&elsewhere.places, &route, target, direction);
            [
                egress.unwrap_or_else(|| rule_on(Direction::Egress)),
                ingress.unwrap_or_else(|| rule_on(Direction::Ingress)),
            ]
        };
        let rulings = route.targets.iter().zip(rulings).map(complete).collect();
        let there = refusals(&elsewhere.engine);
        refused.extend(Vec::from_iter(there.filter(|note| !refused.contains(note))));
        Ok(assemble(&question, route, rulings, refused))
    }
}

fn pod_at<'a>(route: &'a Route, (target, _): &'a (Host, u16), direction: Direction) -> Option<&'a Name> {
    if direction == Direction::Egress { route.source.pod.as_ref() } else { target.pod.as_ref() }
}
