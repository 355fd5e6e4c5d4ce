//! The answer to `policies`.

use std::collections::BTreeMap;
use std::io;

use tidegate_api::policies::{Policy, Report, Rule};
use tidegate_common::{DropReason, Event, RuleId, RuleTraffic};
use tidegate_core::model::{Action, Name};
use tidegate_core::{Engine, PolicyView, RuleView};
use tidegate_datapath::bpf::Counters;

pub fn answer(engine: &Engine, kernel: &Counters) -> Result<Report, String> {
    read(engine, kernel).map_err(|error| format!("cannot read the counters: {error}"))
}

fn read(engine: &Engine, kernel: &Counters) -> io::Result<Report> {
    let traffic = kernel.rules()?;
    let dropped = [DropReason::PolicyEgress, DropReason::PolicyIngress, DropReason::SpoofedSource]
        .map(|reason| Ok((reason.label().into(), kernel.drops(reason)?)));
    let would_drop = Event::WOULD_DROP.map(|event| Ok((event.label().into(), kernel.events(event)?)));
    Ok(Report {
        policies: engine.policies().into_iter().map(|view| policy(view, &traffic)).collect(),
        dropped: dropped.into_iter().collect::<io::Result<_>>()?,
        would_drop: would_drop.into_iter().collect::<io::Result<_>>()?,
    })
}

fn policy(view: PolicyView, traffic: &BTreeMap<RuleId, RuleTraffic>) -> Policy {
    let rule = |rule: RuleView| {
        let traffic =
            (rule.action != Action::Pass).then(|| traffic.get(&rule.id).copied().unwrap_or_default());
        Rule {
            id: rule.id.id,
            direction: rule.name.direction.as_str().into(),
            index: rule.name.index,
            name: (!rule.title.is_empty()).then(|| rule.title.into()),
            action: rule.action.as_str().into(),
            peers: rule.peers,
            ports: rule.ports,
            packets: traffic.map(|traffic| traffic.packets),
            bytes: traffic.map(|traffic| traffic.bytes),
        }
    };
    Policy {
        kind: view.kind.as_str().into(),
        name: view.name.to_string(),
        tier: view.tier.map(|tier| tier.as_str().into()),
        priority: view.priority,
        audited: view.audited,
        isolates: view.isolates.iter().map(|direction| direction.as_str().into()).collect(),
        pods: view.pods.iter().map(Name::to_string).collect(),
        rules: view.rules.into_iter().map(rule).collect(),
    }
}
