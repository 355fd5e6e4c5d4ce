//! A NetworkPolicy on top of the layout.

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::in_family;
use tidegate_lab::{Agent, eventually};

use crate::case::{Case, Exchange, Frontend};
use crate::lab::Lab;
use crate::plan::{CLIENTS, DISTANT, Host, STRANGER};
use crate::report::{Failure, ensure_none};
use crate::rule::{Required, keeps_source};

/// A pod and an outside client.
const DENIED: [Host; 2] = [STRANGER, DISTANT];

pub fn allowed() -> Vec<Host> {
    CLIENTS.into_iter().filter(|client| !client.is_node() && !DENIED.contains(client)).collect()
}

/// Each case of `answered` was answered a moment ago, so silence is the policy's doing.
pub fn check(lab: &Lab, agents: &[Agent], answered: &[Required]) -> Result<()> {
    let before = agents.iter().map(denials).collect::<Result<Vec<_>>>()?;
    let judged = answered.iter().filter(|Required { case, source }| {
        // The node's own rules may masquerade a client.
        keeps_source(case) && source.is_none_or(|seen| seen == in_family(case.family, case.client.address))
    });
    let (denied, allowed): (Vec<Required>, Vec<_>) = judged.partition(|it| DENIED.contains(&it.case.client));
    let witnesses = witnesses(answered);
    let wait = eventually(|| {
        lab.sample(&witnesses);
        // Silence alone could be a busy machine's.
        agents.iter().zip(&before).try_for_each(|(agent, &before)| {
            ensure!(denials(agent)? > before, "{} has denied nothing", agent.node.name());
            Ok(())
        })
    });
    wait.context("the policy did not take effect")?;

    let denied: Vec<_> = denied.iter().map(|required| required.case).collect();
    ensure!(!denied.is_empty() && !allowed.is_empty(), "no case tries the policy");
    let passed = denied.iter().zip(lab.sample(&denied)).filter(|(_, source)| source.is_some());
    let holes = passed.map(|(&case, _)| Failure { case, what: "answered, though denied".into() });
    let lost = lab.require(&allowed).into_iter().filter_map(Result::err);
    ensure_none(holes.chain(lost), denied.len() + allowed.len())
}

pub fn wait_until_lifted(lab: &Lab, answered: &[Required]) -> Result<()> {
    let witnesses = witnesses(answered);
    eventually(|| {
        ensure!(lab.sample(&witnesses).iter().all(Option::is_some), "the deleted policy is still in force");
        Ok(())
    })
}

/// The stranger's datagrams to the pods of both nodes.
fn witnesses(answered: &[Required]) -> Vec<Case> {
    let is_plain = |case: &Case| case.frontend == Frontend::Direct && case.exchange == Exchange::Udp;
    answered.iter().map(|it| it.case).filter(|case| case.client == STRANGER && is_plain(case)).collect()
}

fn denials(agent: &Agent) -> Result<u64> {
    let drops = agent.metrics()?.by("reason", "tidegate_drops_total")?;
    Ok(drops.iter().filter(|(reason, _)| reason.contains("ingress")).map(|(_, count)| count).sum())
}
