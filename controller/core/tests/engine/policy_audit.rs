//! Audit mode, and the pods' flags.

use tidegate_common::{LocalPod, Staged};
use tidegate_core::Decision;
use tidegate_core::model::*;

use crate::fixtures::*;

const STRANGER: &str = "203.0.113.9";

fn would_let_out(rig: &Rig, port: u16) -> Option<bool> {
    let tables = rig.engine.tables();
    tables
        .audited_verdict(VETH, Direction::Egress, ip(STRANGER), Protocol::Tcp as u8, port)
        .map(Decision::allows)
}

fn flags(rig: &Rig) -> u32 {
    rig.engine.tables().policy_pods[&VETH].at(rig.engine.tables().epoch).flags
}

#[test]
fn an_audited_policy_drops_nothing_until_it_is_enforced() {
    let policy = egress("out", &[rule(&[], &[tcp(80)])]);
    let mut rig = with_server([audited(policy.clone())]);
    assert_eq!(rig.decide(Direction::Egress, STRANGER, 81), Decision::NotIsolated);
    assert_eq!([80, 81].map(|port| would_let_out(&rig, port)), [Some(true), Some(false)]);

    // The audited subject becomes the enforced one, entries and all.
    assert_eq!(rig.sync([policy]).puts.total(), 1);
    assert!(!rig.lets_out(STRANGER, 81) && would_let_out(&rig, 81).is_none());
}

#[test]
fn an_audited_policy_never_weakens_an_enforced_one() {
    let everything = Rule::default();
    let admin = tiered("admin", Tier::Admin, 0, &[(Action::Allow, everything.clone())]);
    let isolating = egress("deny", &[]);
    let baseline = tiered("base", Tier::Baseline, 0, &[(Action::Deny, everything.clone())]);
    for enforced in [isolating, baseline] {
        for lenient in [admin.clone(), egress("all", std::slice::from_ref(&everything))] {
            let rig = with_server([enforced.clone(), audited(lenient)]);
            assert!(!rig.lets_out(STRANGER, 80) && would_let_out(&rig, 80) == Some(true));
        }
    }
}

#[test]
fn a_node_in_audit_mode_enforces_nothing() {
    let mut rig = with_server([egress("deny", &[])]);
    for audit in [true, false] {
        rig.config.audit = audit;
        rig.restart();
        rig.sync([]);
        assert_eq!((rig.lets_out(STRANGER, 80), would_let_out(&rig, 80)), (audit, audit.then_some(false)));
        assert_eq!(flags(&rig), if audit { LocalPod::SOURCE_AUDITED } else { 0 });
    }
}

#[test]
fn any_source_needs_both_the_namespace_and_the_labels() {
    let mut rig = with_server([]);
    for (namespace, label, expected) in
        [("default", "server", LocalPod::ANY_SOURCE), ("vpn", "server", 0), ("default", "router", 0)]
    {
        rig.config.any_source = vec![(namespace.into(), app(label))];
        rig.restart();
        rig.sync([]);
        assert_eq!(flags(&rig), expected);
    }
}
