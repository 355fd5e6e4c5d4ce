//! `explain` for a running agent. Its own engine explains the ends that are on its node. The policies of the other
//! ends must be compiled first, which is done on an excerpt of the engine, away from the sync loop.

use anyhow::Result;
use tidegate_api::answer::{Answer, Explanation};
use tidegate_api::question::Question;
use tidegate_core::Engine;

use crate::explainer::{Arrivals, Explainer};
use crate::findings::assemble;
use crate::refusals::refusals;
use crate::route::{Host, Places, Route, Target};
use crate::simulation::Simulation;

pub struct Inquiry {
    question: Question,
    route: Route,
    /// Egress and ingress for each target. `None` at a pod on another node.
    findings: Vec<(Option<Explanation>, Option<Arrivals>)>,
    refused: Vec<String>,
    elsewhere: Simulation,
}

impl Inquiry {
    pub fn begin(engine: &Engine, route: Route, question: Question) -> Self {
        let explainer = Explainer::new(engine);
        let is_here = |host: &Host| host.pod.as_ref().is_none_or(|pod| engine.veth_of(pod).is_some());
        let explain = |target: &Target| {
            (
                is_here(&route.source).then(|| explainer.egress(&route, target)),
                is_here(&target.host).then(|| explainer.ingress(&route, target)),
            )
        };
        let findings = route.targets.iter().map(explain).collect();
        let refused = refusals(engine).collect();
        let elsewhere = Simulation::of(engine.excerpt_for_pods(route.pods()), Places::default());
        Self { question, route, findings, refused, elsewhere }
    }

    pub fn finish(self) -> Result<Answer> {
        let Self { question, route, findings, mut refused, mut elsewhere } = self;
        for (target, (egress, ingress)) in route.targets.iter().zip(&findings) {
            elsewhere.attach(route.source.pod.as_ref().filter(|_| egress.is_none()));
            elsewhere.attach(target.host.pod.as_ref().filter(|_| ingress.is_none()));
        }
        elsewhere.sync()?;
        let explainer = Explainer::new(&elsewhere.engine);
        let complete = |(target, (egress, ingress)): (_, (Option<_>, Option<_>))| {
            (
                egress.unwrap_or_else(|| explainer.egress(&route, target)),
                ingress.unwrap_or_else(|| explainer.ingress(&route, target)),
            )
        };
        let findings = route.targets.iter().zip(findings).map(complete).collect();
        let there = refusals(&elsewhere.engine);
        refused.extend(Vec::from_iter(there.filter(|note| !refused.contains(note))));
        Ok(assemble(&question, route, findings, refused))
    }
}
