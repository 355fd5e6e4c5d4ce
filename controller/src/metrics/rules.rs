//! Packets and bytes for each policy rule, in a bounded number of series.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use prometheus::{IntCounterVec, Opts, Registry};
use tidegate_common::{RuleId, RuleTraffic};
use tidegate_core::RuleName;

use super::registered;

/// How many rules have series of their own: the first to see traffic, for as long as they are in force.
const MOST_RULES: usize = 500;
const LABELS: [&str; 4] = ["kind", "policy_namespace", "policy", "rule"];
/// The labels under which all further rules add up.
const OTHERS: [&str; 4] = ["other", "", "", ""];

pub struct RuleMetrics {
    packets: IntCounterVec,
    bytes: IntCounterVec,
    rules: Mutex<Rules>,
}

#[derive(Default)]
struct Rules {
    names: BTreeMap<RuleId, RuleName>,
    /// The kernel's counters at the last scrape.
    shown: BTreeMap<RuleId, RuleTraffic>,
    with_series: BTreeSet<RuleId>,
}

fn labels(rule: &RuleName) -> [String; 4] {
    let position = format!("{}[{}]", rule.direction.as_str(), rule.index);
    [rule.kind.as_str(), &rule.policy.namespace, &rule.policy.name, &position].map(String::from)
}

impl RuleMetrics {
    pub fn new(registry: &Registry) -> Result<Self> {
        let counters = |name, help| registered(registry, IntCounterVec::new(Opts::new(name, help), &LABELS));
        let metrics = Self {
            packets: counters(
                "tidegate_policy_rule_packets_total",
                "Packets of connections that a rule decided.",
            )?,
            bytes: counters("tidegate_policy_rule_bytes_total", "Their bytes, from the IP header on.")?,
            rules: Mutex::default(),
        };
        metrics.add(&OTHERS.map(String::from), RuleTraffic::default(), RuleTraffic::default());
        Ok(metrics)
    }

    /// The series of all other rules go.
    pub fn set_names<'a>(&self, in_force: impl Iterator<Item = (RuleId, &'a RuleName)>) {
        let names: BTreeMap<_, _> = in_force.map(|(id, name)| (id, name.clone())).collect();
        let mut rules = self.rules.lock().unwrap_or_else(PoisonError::into_inner);
        for (id, old) in std::mem::take(&mut rules.names) {
            if names.get(&id) != Some(&old) {
                rules.shown.remove(&id);
                if rules.with_series.remove(&id) {
                    // Both exist, so neither call fails.
                    let _ =
                        [&self.packets, &self.bytes].map(|series| series.remove_label_values(&labels(&old)));
                }
            }
        }
        rules.names = names;
    }

    pub fn refresh(&self, counted: BTreeMap<RuleId, RuleTraffic>) {
        let Rules { names, shown, with_series } =
            &mut *self.rules.lock().unwrap_or_else(PoisonError::into_inner);
        for (id, now) in counted {
            let Some(name) = names.get(&id) else { continue };
            let before = shown.insert(id, now);
            if before.is_none() && with_series.len() < MOST_RULES {
                with_series.insert(id);
            }
            let labels = if with_series.contains(&id) { labels(name) } else { OTHERS.map(String::from) };
            self.add(&labels, before.unwrap_or_default(), now);
        }
    }

    fn add(&self, labels: &[String; 4], before: RuleTraffic, now: RuleTraffic) {
        self.packets.with_label_values(labels).inc_by(now.packets.saturating_sub(before.packets));
        self.bytes.with_label_values(labels).inc_by(now.bytes.saturating_sub(before.bytes));
    }
}

#[cfg(test)]
mod tests {
    use prometheus::core::Collector;
    use tidegate_core::model::{Direction, Name, PolicyKind};

    use super::*;

    #[test]
    fn rules_past_the_limit_share_a_series_and_those_that_go_make_room() -> Result<()> {
        let name = |index| RuleName {
            kind: PolicyKind::NetworkPolicy,
            policy: Name::new("shop", "web"),
            direction: Direction::Ingress,
            index,
        };
        let names: Vec<_> = (0..MOST_RULES + 11).map(name).collect();
        let metrics = RuleMetrics::new(&Registry::new())?;
        let step = |in_force: &[RuleName], packets| {
            metrics.set_names(in_force.iter().map(|name| (name.id(), name)));
            metrics.refresh(
                in_force.iter().map(|name| (name.id(), RuleTraffic { packets, bytes: 0 })).collect(),
            );
            (
                metrics.packets.collect()[0].get_metric().len(),
                metrics.packets.with_label_values(&OTHERS).get(),
            )
        };
        let (last, first) = names.split_last().unwrap();
        assert_eq!(step(first, 1), (MOST_RULES + 1, 10));
        assert_eq!(step(first, 3), (MOST_RULES + 1, 30));
        assert_eq!(step(std::slice::from_ref(last), 5), (2, 30));
        assert_eq!(metrics.packets.with_label_values(&labels(last)).get(), 5);
        Ok(())
    }
}
