//! `explain` for a running agent. Its own engine explains the ends that are on its node. The policies of the other
//! ends must be compiled first, which is done on an excerpt of the engine, away from the sync loop.

use anyhow::Result;
use tidegate_api::answer::{Answer, Explanation};
use tidegate_api::question::Question;
use tidegate_core::Engine;
use tidegate_core::model::{Direction, Name};

use crate::explainer::Explainer;
use crate::refusals::refusals;
use crate::route::{Host, Places, Route};
use crate::simulation::{Simulation, assemble};

const DIRECTIONS: [Direction; 2] = [Direction::Egress, Direction::Ingress];

pub struct Inquiry {
    question: Question,
    route: Route,
    /// Egress and ingress for each target. `None` at a pod on another node.
    explanations: Vec<[Option<Explanation>; 2]>,
    refused: Vec<String>,
    elsewhere: Simulation,
}

impl Inquiry {
    pub fn begin(engine: &Engine, places: Places, question: Question) -> Result<Self> {
        let (route, explainer) = (places.route(engine, &question)?, Explainer::new(engine));
        let explain = |target: &(Host, u16), direction| {
            let is_here = pod_at(&route, target, direction).is_none_or(|pod| engine.veth_of(pod).is_some());
            is_here.then(|| explainer.explain_at(&places, &route, target, direction))
        };
        let explanations =
            route.targets.iter().map(|target| DIRECTIONS.map(|it| explain(target, it))).collect();
        let refused = refusals(engine).collect();
        let elsewhere = Simulation::of(engine.excerpt_for_pods(route.pods()), places);
        Ok(Self { question, route, explanations, refused, elsewhere })
    }

    pub fn finish(self) -> Result<Answer> {
        let Self { question, route, explanations, mut refused, mut elsewhere } = self;
        for (target, explanations) in route.targets.iter().zip(&explanations) {
            let open =
                DIRECTIONS.into_iter().zip(explanations).filter(|(_, explanation)| explanation.is_none());
            elsewhere.attach(open.filter_map(|(direction, _)| pod_at(&route, target, direction)));
        }
        elsewhere.sync()?;
        let explainer = Explainer::new(&elsewhere.engine);
        let complete = |(target, [egress, ingress]): (_, [Option<Explanation>; 2])| {
            let explain = |direction| explainer.explain_at(&elsewhere.places, &route, target, direction);
            [
                egress.unwrap_or_else(|| explain(Direction::Egress)),
                ingress.unwrap_or_else(|| explain(Direction::Ingress)),
            ]
        };
        let explanations = route.targets.iter().zip(explanations).map(complete).collect();
        let there = refusals(&elsewhere.engine);
        refused.extend(Vec::from_iter(there.filter(|note| !refused.contains(note))));
        Ok(assemble(&question, route, explanations, refused))
    }
}

fn pod_at<'a>(route: &'a Route, (target, _): &'a (Host, u16), direction: Direction) -> Option<&'a Name> {
    if direction == Direction::Egress { route.source.pod.as_ref() } else { target.pod.as_ref() }
}
