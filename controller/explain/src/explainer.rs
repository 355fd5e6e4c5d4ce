//! Puts the tables' decision for one direction into words.

use tidegate_api::answer::{Explanation, Miss};
use tidegate_common::RuleId;
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Name, PolicyKind, Tier};
use tidegate_core::{Decision, Engine, PolicyView, RuleName};

use crate::question::Question;
use crate::route::{Route, Target};
use crate::ways::Way;

/// How many ways to one target are shown, of those that are decided alike. A cluster may have thousands of nodes.
const ALIKE_WAYS: usize = 3;

/// What is enforced, and what would be if audited policies were.
pub(crate) fn decide(engine: &Engine, question: &Question) -> (Decision, Option<Decision>) {
    let (enforced, audited) = engine.tables().decide(question, &question.names);
    let is_hairpin = is_hairpin(engine, question);
    let spare = |decision| match decision {
        Decision::Marked(_) | Decision::Denied if is_hairpin => Decision::NotIsolated,
        other => other,
    };
    (spare(enforced), audited.map(spare))
}

/// A pod's connection to itself through a Service. Only a cluster policy's `Deny` applies to it.
fn is_hairpin(engine: &Engine, question: &Question) -> bool {
    engine.pod_at(question.peer).is_some_and(|peer| engine.pod_behind(question.interface) == Some(peer))
}

/// It may be a number that the engine does not know, if it comes from the kernel.
pub(crate) fn rule_label(engine: &Engine, id: RuleId) -> String {
    engine.rule(id).map_or_else(|| format!("rule {}", id.id), |rule| rule.to_string())
}

pub(crate) fn verdict(is_allowed: bool) -> Verdict {
    if is_allowed { Verdict::Allow } else { Verdict::Deny }
}

/// Why the connection is dropped or would be, in one line.
pub(crate) fn objection(explanation: &Explanation, direction: &str) -> String {
    let reason = explanation.would_drop.as_ref().unwrap_or(&explanation.reason);
    match explanation.misses.first().filter(|miss| miss.rule.is_some()) {
        Some(nearest) => format!("{direction}: {reason} ({})", nearest.reason),
        None => format!("{direction}: {reason}"),
    }
}

/// Ingress at one target.
#[derive(Default)]
pub(crate) struct Arrivals {
    pub ways: Vec<(Way, Explanation)>,
    /// The number of further ways, each decided like one of those.
    pub omitted: usize,
}

/// The policies in force, looked up once for many explanations.
pub(crate) struct Explainer<'a> {
    engine: &'a Engine,
    policies: Vec<PolicyView>,
}

impl<'a> Explainer<'a> {
    pub(crate) fn new(engine: &'a Engine) -> Self {
        Self { engine, policies: engine.policies() }
    }

    pub(crate) fn egress(&self, route: &Route, target: &Target) -> Explanation {
        self.explain_unless_exempt(route.egress(self.engine, target))
    }

    pub(crate) fn ingress(&self, route: &Route, target: &Target) -> Arrivals {
        let (mut arrivals, mut shown) = (Arrivals::default(), Vec::new());
        for way in route.ways(target) {
            let question = route.ingress(self.engine, target, &way);
            let decisions = question.as_ref().ok().map(|asked| decide(self.engine, asked));
            if shown.iter().filter(|other| **other == decisions).count() < ALIKE_WAYS {
                shown.push(decisions);
                arrivals.ways.push((way, self.explain_unless_exempt(question)));
            } else {
                arrivals.omitted += 1;
            }
        }
        arrivals
    }

    fn explain_unless_exempt(&self, question: Result<Question, &str>) -> Explanation {
        match question {
            Ok(asked) => self.explain(&asked),
            Err(exemption) => Explanation { reason: exemption.into(), ..Explanation::default() },
        }
    }

    pub(crate) fn explain(&self, question: &Question) -> Explanation {
        let (decision, audited) = decide(self.engine, question);
        let is_hairpin = is_hairpin(self.engine, question);
        let mut isolating = self.engine.isolating_policies(question.interface, question.direction);
        isolating.retain(|_| !is_hairpin);
        let mut explanation = Explanation {
            verdict: verdict(decision.allows()),
            reason: self.reason(decision, &isolating),
            isolated_by: isolating.iter().map(Name::to_string).collect(),
            ..Explanation::default()
        };
        if is_hairpin && decision.allows() {
            explanation.reason = "a pod can reach itself, and no cluster policy denies it".into();
        }
        if let Decision::Marked(id) | Decision::DeniedBy(id) = decision
            && let Some(rule) = self.engine.rule_view(id)
        {
            let tier = self.policy(&rule.name).and_then(|policy| policy.tier);
            explanation.tier = Some(tier.map_or("NetworkPolicy", Tier::as_str).into());
            explanation.kind = Some(rule.name.kind.as_str().into());
            explanation.rule_name = (!rule.title.is_empty()).then(|| rule.title.to_string());
            (explanation.policy, explanation.rule) =
                (Some(rule.name.policy.to_string()), Some(rule.name.index));
        }
        let tiers: &[Tier] = if decision == Decision::NotIsolated {
            &[Tier::Admin, Tier::Baseline]
        } else if explanation.tier.as_deref() == Some(Tier::Admin.as_str()) {
            // A name may have decided before the `Pass` that its address matches.
            &[]
        } else {
            &[Tier::Admin]
        };
        let passing = tiers.iter().filter_map(|tier| self.engine.passing_rule(question, *tier));
        explanation.passed_by = passing.map(|rule| self.describe(&rule)).collect();

        let would_drop = audited.filter(|audited| decision.allows() && !audited.allows());
        let mut isolation = self.engine.isolation(question);
        let all: Vec<_> = isolation.iter().map(|isolation| isolation.policy.clone()).collect();
        explanation.would_drop = would_drop.map(|audited| self.reason(audited, &all));
        if would_drop.unwrap_or(decision) == Decision::Denied {
            isolation.sort_by(|one, other| one.miss.cmp(&other.miss));
            let misses = isolation.into_iter().map(|isolation| Miss {
                policy: isolation.policy.to_string(),
                audited: isolation.audited,
                rule: isolation.rule,
                reason: isolation
                    .miss
                    .map_or("would allow it, but is only audited".into(), |miss| miss.to_string()),
            });
            explanation.misses = misses.collect();
        }
        explanation
    }

    fn reason(&self, decision: Decision, isolating: &[Name]) -> String {
        match decision {
            Decision::NotIsolated => "no policy isolates the pod".into(),
            Decision::Marked(id) | Decision::DeniedBy(id) => {
                self.engine.rule(id).map_or_else(|| rule_label(self.engine, id), |rule| self.describe(&rule))
            }
            Decision::Denied => {
                let names: Vec<_> = isolating.iter().map(Name::to_string).collect();
                format!("isolated by {}, and no rule matches", names.join(", "))
            }
        }
    }

    fn policy(&self, rule: &RuleName) -> Option<&PolicyView> {
        self.policies.iter().find(|policy| policy.kind == rule.kind && policy.name == rule.policy)
    }

    fn describe(&self, rule: &RuleName) -> String {
        let mut text = format!("{} {}", rule.kind.as_str(), rule.policy);
        let policy = self.policy(rule).filter(|_| rule.kind != PolicyKind::NetworkPolicy);
        if let Some(PolicyView { tier: Some(tier), priority, .. }) = policy {
            let priority = priority.map(|priority| format!(", priority {priority}")).unwrap_or_default();
            text += &format!(" ({} tier{priority})", tier.as_str());
        }
        text += &format!(", spec.{}[{}]", rule.direction.as_str(), rule.index);
        match policy.and_then(|policy| policy.rules.iter().find(|view| view.name == *rule)) {
            Some(view) if !view.title.is_empty() => format!("{text} {:?}", view.title.as_str()),
            _ => text,
        }
    }
}
