//! The policies in force with their counters, which is also the JSON output of `tidegate policies`.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tidegate_common::{DropReason, Event, RuleId, RuleTraffic};
use tidegate_core::model::{Action, Name};
use tidegate_core::{Engine, PolicyView, RuleView};

use crate::http::Metrics;
use tidegate_datapath::bpf::Counters;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// In the order in which they are tried.
    pub policies: Vec<Policy>,
    /// Packets on the whole node, by reason.
    pub dropped: BTreeMap<String, u64>,
    pub would_drop: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Policy {
    pub kind: String,
    pub name: String,
    pub tier: Option<String>,
    pub priority: Option<i32>,
    pub audited: bool,
    pub isolates: Vec<String>,
    /// Those on this node.
    pub pods: Vec<String>,
    pub rules: Vec<Rule>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rule {
    /// As in the maps.
    pub id: u32,
    pub direction: String,
    pub index: usize,
    pub name: Option<String>,
    pub action: String,
    pub peers: String,
    pub ports: String,
    /// `None` for a Pass rule, which decides nothing.
    pub packets: Option<u64>,
    pub bytes: Option<u64>,
}

pub(super) struct RuleCounters {
    kernel: Counters,
    /// That of the engine's rules when they were last followed.
    revision: Option<u64>,
}

impl RuleCounters {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        Ok(Self { kernel: Counters::open(pin_dir)?, revision: None })
    }

    /// Removes the counters of rules that have gone. A packet in flight or a kept connection can bring one
    /// back, so it is also done now and then with no change.
    pub fn follow(&mut self, engine: &Engine, metrics: &Metrics, is_periodic: bool) {
        let has_changed = self.revision.replace(engine.rules_revision()) != Some(engine.rules_revision());
        if (has_changed || is_periodic)
            && let Err(error) = self.kernel.prune_rules(|id| engine.rule(id).is_some())
        {
            tracing::warn!("cannot remove the counters of former rules: {error}");
        }
        if has_changed {
            metrics.rules.set_names(engine.rules_in_force());
        }
    }

    pub fn report(&self, engine: &Engine) -> Result<Report, String> {
        self.read(engine).map_err(|error| format!("cannot read the counters: {error}"))
    }

    fn read(&self, engine: &Engine) -> io::Result<Report> {
        let traffic = self.kernel.rules()?;
        let dropped = [DropReason::PolicyEgress, DropReason::PolicyIngress, DropReason::SpoofedSource]
            .map(|reason| Ok((reason.label().into(), self.kernel.drops(reason)?)));
        let would_drop =
            Event::WOULD_DROP.map(|event| Ok((event.label().into(), self.kernel.events(event)?)));
        Ok(Report {
            policies: engine.policies().into_iter().map(|view| Policy::new(view, &traffic)).collect(),
            dropped: dropped.into_iter().collect::<io::Result<_>>()?,
            would_drop: would_drop.into_iter().collect::<io::Result<_>>()?,
        })
    }
}

impl Policy {
    fn new(view: PolicyView, traffic: &BTreeMap<RuleId, RuleTraffic>) -> Self {
        let rule = |rule: RuleView| {
            let traffic =
                (rule.action != Action::Pass).then(|| traffic.get(&rule.id).copied().unwrap_or_default());
            Rule {
                id: rule.id.id,
                direction: rule.name.direction.as_str().into(),
                index: rule.name.index,
                name: (!rule.title.is_empty()).then(|| rule.title.into()),
                action: format!("{:?}", rule.action),
                peers: rule.peers,
                ports: rule.ports,
                packets: traffic.map(|traffic| traffic.packets),
                bytes: traffic.map(|traffic| traffic.bytes),
            }
        };
        Self {
            kind: view.kind.as_str().into(),
            name: view.name.to_string(),
            tier: view.tier.map(|tier| format!("{tier:?}")),
            priority: view.priority,
            audited: view.audited,
            isolates: view.isolates.iter().map(|direction| direction.as_str().into()).collect(),
            pods: view.pods.iter().map(Name::to_string).collect(),
            rules: view.rules.into_iter().map(rule).collect(),
        }
    }
}
