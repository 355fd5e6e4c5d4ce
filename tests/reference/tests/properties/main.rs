//! Seeded property tests of the compiler, against the reference evaluator.
//!
//! `TIDEGATE_CASES=20` runs twenty times as many cases. `TIDEGATE_SEED=N` runs only that one.

mod agreement;
mod canonical;
mod costs;
mod excerpts;
mod node;
mod ranges;
mod safety;
mod verdicts;

use anyhow::{Result, ensure};
use tidegate_core::{MapId, Tables};
use tidegate_reference::random::generate::Topic;
use tidegate_reference::random::history::{Coverage, History, Mishap, Property};

use crate::node::Node;

#[test]
fn policy_tables_agree_with_the_reference() {
    let property = Property { topic: Topic::Policy, cases: 100, syncs: 4, mishaps: &[] };
    property.check(agrees_after_each_sync).require(&[
        "allowed",
        "isolated",
        "not isolated",
        "allowed without ports",
        "hangs on a named port",
        "hangs on an except",
        "contested address",
    ]);
}

#[test]
fn tiers_and_audit_mode_agree_with_the_reference() {
    let property = Property { topic: Topic::Tiers, cases: 150, syncs: 4, mishaps: &[] };
    property.check(agrees_after_each_sync).require(&[
        "hangs on Admin",
        "hangs on Baseline",
        "hangs on a priority",
        "hangs on a Pass",
        "hangs on a node",
        "hangs on a domain name",
        "hangs on a named port",
        "denied in IPv6",
        "would be dropped",
        "would be allowed, and is not",
    ]);
}

#[test]
fn service_tables_agree_with_the_reference() {
    let property = Property { topic: Topic::Services, cases: 200, syncs: 10, mishaps: &[] };
    property.check(agrees_after_each_sync).require(&[
        "balances",
        "refuses",
        "drops",
        "drains",
        "follows hints",
        "falls back to terminating endpoints",
        "contested frontend",
        "keeps a client out",
    ]);
}

fn agrees_after_each_sync(history: &History, coverage: &mut Coverage) -> Result<()> {
    let mut node = Node::new(history.seed);
    history.steps.iter().try_for_each(|step| {
        node.observe(&step.events);
        node.sync()?;
        agreement::check(&mut node, coverage)
    })
}

#[test]
fn incremental_state_equals_a_fresh_compile() {
    let equals_after_each_sync = |history: &History, coverage: &mut Coverage| {
        let mut node = Node::new(history.seed);
        history.steps.iter().try_for_each(|step| {
            node.observe(&step.events);
            let report = node.sync()?;
            coverage.count("deletes rules", report.deleted[MapId::PolicyRules] > 0);
            coverage.count("deletes peers", report.deleted[MapId::PolicyPeers] > 0);
            coverage.count("deletes sets", report.deleted[MapId::BackendSets] > 0);
            node.equals_a_fresh_compile()
        })
    };
    let property = Property { topic: Topic::Both, cases: 100, syncs: 30, mishaps: &[] };
    property.check(equals_after_each_sync).require(&["deletes rules", "deletes peers", "deletes sets"]);
    let property = Property { topic: Topic::Tiers, cases: 30, ..property };
    property.check(equals_after_each_sync).require(&["deletes rules", "deletes peers"]);
}

#[test]
fn an_excerpt_foretells_what_a_change_writes() {
    let property = Property { topic: Topic::Both, cases: 150, syncs: 20, mishaps: &[] };
    let situations = ["leaves out Services", "leaves out pods", "leaves out policies"];
    property.check(excerpts::foretell_the_writes).require(&situations);
}

#[test]
fn every_prefix_of_a_policy_plan_is_safe() {
    for topic in [Topic::Policy, Topic::Tiers] {
        let property = Property { topic, cases: 60, syncs: 12, mishaps: &[] };
        let situations = ["stays allowed", "stays denied", "revoked", "denial changes ends"];
        property.check(is_safe_and_converges).require(&situations);
    }
}

#[test]
fn every_prefix_of_a_service_plan_is_safe() {
    let property = Property { topic: Topic::Services, cases: 100, syncs: 15, mishaps: &[] };
    property.check(is_safe_and_converges).require(&[
        "changes backends",
        "changes sets",
        "changes source ranges",
    ]);
}

#[test]
fn a_crash_at_any_write_is_safe_and_a_restart_converges() {
    let property = Property { topic: Topic::Both, cases: 100, syncs: 12, mishaps: &[Mishap::crash] };
    property.check(is_safe_and_converges).require(&["cut short", "cut short with policy staged"]);
}

#[test]
fn failed_writes_are_safe_and_a_retry_converges() {
    let mishaps = &[Mishap::fault, Mishap::fault, Mishap::full_map];
    let property = Property { topic: Topic::Both, cases: 100, syncs: 12, mishaps };
    let situations = ["cut short", "cut short with policy staged", "a part follows a failure"];
    property.check(is_safe_and_converges).require(&situations);
}

/// Further changes arrive before each retry, and the last retry comes with none.
fn is_safe_and_converges(history: &History, coverage: &mut Coverage) -> Result<()> {
    let mut node = Node::new(history.seed);
    for step in &history.steps {
        node.observe(&step.events);
        if node.sync_safely(step.mishap, coverage)? && history.has_mishaps() {
            node.equals_a_fresh_compile()?;
        }
    }
    ensure!(node.sync_safely(None, coverage)?, "the last retry failed");
    node.equals_a_fresh_compile()
}

#[test]
fn a_restart_writes_nothing() {
    let property = Property { topic: Topic::Both, cases: 100, syncs: 15, mishaps: &[] };
    let coverage = property.check(|history, coverage| {
        let mut node = Node::new(history.seed);
        history.steps.iter().enumerate().try_for_each(|(number, step)| {
            node.observe(&step.events);
            node.sync()?;
            let mut restarted = node.clone();
            restarted.restart()?;
            restarted.has_nothing_to_write()?;
            coverage.count("adopts rules", !node.tables().policy_rules.is_empty());
            coverage.count("adopts backends", !node.tables().backend_slots.is_empty());
            if number % 4 == 3 {
                node = restarted;
            }
            Ok(())
        })
    });
    coverage.require(&["adopts rules", "adopts backends"]);
}

#[test]
fn deleting_everything_leaves_empty_maps() {
    let property = Property { topic: Topic::Both, cases: 100, syncs: 15, mishaps: &[] };
    let coverage = property.check(|history, coverage| {
        let mut node = Node::new(history.seed);
        for step in &history.steps {
            node.observe(&step.events);
            node.sync()?;
        }
        coverage.count("had rules", !node.tables().policy_rules.is_empty());
        coverage.count("had backends", !node.tables().backend_slots.is_empty());
        let mut deletions = node.cluster.deletions();
        node.rng.shuffle(&mut deletions);
        for batch in deletions.chunks(node.rng.usize(1..20)) {
            node.observe(batch);
            node.sync()?;
        }
        // The pod ranges come from the configuration.
        let tables = Tables::read(&node.store)?;
        let is_empty = |map: &MapId| *map == MapId::PodRanges || tables.len(*map) == 0;
        ensure!(MapId::ALL.iter().all(is_empty), "entries are left: {tables:?}");
        Ok(())
    });
    coverage.require(&["had rules", "had backends"]);
}
