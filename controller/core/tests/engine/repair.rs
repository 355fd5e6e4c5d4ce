//! Entries that change behind the controller's back.

use bytemuck::bytes_of;
use tidegate_core::{MapId, MapStore, Noting, Op, Tables, Written};

use crate::fixtures::*;

fn with_a_policy() -> Rig {
    with_server([ingress("deny", &[])])
}

fn repair(rig: &mut Rig, found: &Tables, written: &Written) -> Vec<Op> {
    let outcomes = rig.engine.repair(found, written, &mut rig.store);
    assert_eq!(Tables::read(&rig.store).unwrap(), *rig.engine.tables());
    outcomes.into_iter().map(|(op, outcome)| outcome.map(|()| op).unwrap()).collect()
}

#[test]
fn a_moved_policy_entry_is_put_back_and_connections_are_decided_again() {
    let mut rig = with_a_policy();
    let (pod, epoch) = (rig.engine.tables().policy_pods[&VETH], rig.engine.tables().epoch);
    let elsewhere = tidegate_common::InterfaceIndex { id: 999 };
    rig.store.delete(MapId::PolicyPods, bytes_of(&VETH)).unwrap();
    rig.store.put(MapId::PolicyPods, bytes_of(&elsewhere), bytes_of(&pod)).unwrap();

    let found = Tables::read(&rig.store).unwrap();
    let expected = [Op::PolicyPod(elsewhere, None), Op::PolicyPod(VETH, Some(pod)), Op::Commit(epoch + 1)];
    assert_eq!(repair(&mut rig, &found, &Written::default()), expected);
}

#[test]
fn an_epoch_that_was_set_back_moves_on() {
    let mut rig = with_a_policy();
    let epoch = rig.engine.tables().epoch;
    rig.store.commit(epoch - 1).unwrap();
    let found = Tables::read(&rig.store).unwrap();
    assert_eq!(repair(&mut rig, &found, &Written::default()), [Op::Commit(epoch + 1)]);
}

#[test]
fn what_a_sync_writes_during_the_reading_is_no_damage() {
    let mut rig = with_a_policy();
    let (found, mut written) = (Tables::read(&rig.store).unwrap(), Written::default());
    rig.engine.observe(ingress("open", &[rule(&[], &[])]));
    let report = rig.engine.sync(&mut Noting(&mut rig.store, Some(&mut written)));
    assert!(report.committed);
    assert_eq!(repair(&mut rig, &found, &written), []);
}
