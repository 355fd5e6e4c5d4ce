//! Entries that change behind the controller's back.

use bytemuck::bytes_of;
use tidegate_core::{Fingerprints, MapId, MapStore, Noting, Op, Tables, Written};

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

#[test]
fn fingerprints_show_every_kind_of_damage() {
    let mut rig = with_a_policy();
    let (desired, intact) = (rig.engine.tables().clone(), rig.store.clone());
    let agrees = |store: &_| Fingerprints::read(store).unwrap().agree_with(&desired, &Written::default());
    assert!(agrees(&intact));

    let mut entries = Vec::new();
    for map in MapId::ALL {
        intact.visit(map, &mut |key, value| entries.push((map, key.to_vec(), value.to_vec()))).unwrap();
    }
    assert!(entries.len() > 1);
    let flips = |bytes: &[u8]| {
        let flip =
            |place| Vec::from_iter(bytes.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == place)));
        Vec::from_iter((0..bytes.len()).map(flip))
    };
    for (map, key, value) in entries {
        let changed = flips(&value).into_iter().map(|value| (key.clone(), Some(value)));
        let foreign = flips(&key).into_iter().map(|key| (key, Some(value.clone())));
        for (key, value) in changed.chain(foreign).chain([(key.clone(), None)]) {
            let mut store = intact.clone();
            match &value {
                Some(value) => store.put(map, &key, value).unwrap(),
                None => store.delete(map, &key).unwrap(),
            }
            assert_eq!(agrees(&store), store == intact, "{map} {key:?} {value:?}");
        }
    }
    rig.store.commit(desired.epoch - 1).unwrap();
    assert!(!agrees(&rig.store));
}

#[test]
fn fingerprints_leave_out_only_what_a_sync_writes_during_the_reading() {
    let mut rig = with_a_policy();
    let (intact, mut written) = (Fingerprints::read(&rig.store).unwrap(), Written::default());
    let (mut store, pod) = (rig.store.clone(), rig.engine.tables().policy_pods[&VETH]);
    store.put(MapId::PolicyPods, bytes_of(&999_u32), bytes_of(&pod)).unwrap();
    let damaged = Fingerprints::read(&store).unwrap();

    rig.engine.observe(ingress("open", &[rule(&[], &[])]));
    assert!(rig.engine.sync(&mut Noting(&mut rig.store, Some(&mut written))).committed);
    let desired = rig.engine.tables();
    assert!(intact.agree_with(desired, &written) && !intact.agree_with(desired, &Written::default()));
    assert!(!damaged.agree_with(desired, &written));
}
