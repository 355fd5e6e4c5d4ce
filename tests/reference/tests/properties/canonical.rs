//! Compares two engines' maps, entry for entry, up to ids and slot order.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tidegate_common::{ClassId, Epoch, Frontend, Staged};
use tidegate_core::{Engine, Tables};

pub fn compare(found: &Engine, fresh: &Engine) -> Result<()> {
    ensure!(!has_staged_values(found.tables()), "a later commit would switch values that were left staged");
    let (found, fresh) = (entries(found)?, entries(fresh)?);
    let only_in = |these: &[String], those: &[String]| -> String {
        these.iter().filter(|entry| !those.contains(entry)).map(|entry| format!("\n    {entry}")).collect()
    };
    ensure!(
        found == fresh,
        "the maps differ from a fresh compile\n  extra:{}\n  missing:{}",
        only_in(&found, &fresh),
        only_in(&fresh, &found)
    );
    Ok(())
}

pub fn has_staged_values(tables: &Tables) -> bool {
    fn any<K, V: Staged>(entries: &BTreeMap<K, V>, epoch: Epoch) -> bool {
        entries.values().any(|value| value.at(epoch) != value.at(epoch + 1))
    }
    let epoch = tables.epoch;
    any(&tables.policy_pods, epoch) || any(&tables.policy_peers, epoch) || any(&tables.policy_rules, epoch)
}

/// Numbers ids in the order in which keys without ids refer to them. 0 stays 0.
struct Renumbering(Vec<u32>);

impl Renumbering {
    fn new() -> Self {
        Self(vec![0])
    }

    fn refer(&mut self, id: u32) -> u32 {
        if !self.0.contains(&id) {
            self.0.push(id);
        }
        self.get(id, "").expect("it is there now")
    }

    fn get(&self, id: u32, map: &str) -> Result<u32> {
        let number = self.0.iter().position(|known| *known == id);
        number
            .map(|number| number as u32)
            .ok_or_else(|| anyhow::anyhow!("{map} leaks entries of the id {id}"))
    }
}

/// One line for each entry of each map.
fn entries(engine: &Engine) -> Result<Vec<String>> {
    let tables = engine.tables();
    let mut lines = service_entries(tables)?;
    lines.extend(policy_entries(engine)?);
    lines.extend(tables.source_ranges.keys().map(|key| format!("{key:?}")));
    lines.extend(tables.node_addresses.keys().map(|address| format!("node address {address:?}")));
    lines.extend(tables.pod_ranges.keys().map(|key| format!("pod range {key:?}")));
    lines.extend(tables.interfaces.iter().map(|entry| format!("{entry:?}")));
    lines.sort();
    Ok(lines)
}

fn service_entries(tables: &Tables) -> Result<Vec<String>> {
    let (mut lines, mut sets) = (Vec::new(), Renumbering::new());
    for (key, &Frontend { external_set, internal_set, affinity_seconds, flags }) in tables.frontends.iter() {
        let sets = [sets.refer(external_set.id), sets.refer(internal_set.id)];
        lines.push(format!("{key:?}: sets {sets:?}, affinity {affinity_seconds}, flags {flags}"));
    }
    for (set, entry) in tables.backend_sets.iter() {
        lines.push(format!("set {}: {entry:?}", sets.get(set.id, "backend_sets")?));
    }
    for (key, backend) in tables.backend_slots.iter() {
        let is_counted = tables.backend_sets.get(&key.set).is_some_and(|set| key.slot < set.count);
        ensure!(is_counted, "backend_slots leaks {key:?}");
        lines.push(format!("set {}: a slot with {backend:?}", sets.get(key.set.id, "backend_slots")?));
    }
    for (key, member) in tables.backend_members.iter() {
        lines.push(format!("set {}: {member:?} {:?}", sets.get(key.set.id, "backend_members")?, key.backend));
    }
    Ok(lines)
}

fn policy_entries(engine: &Engine) -> Result<Vec<String>> {
    let tables = engine.tables();
    let (mut lines, mut subjects, mut classes) = (Vec::new(), Renumbering::new(), Renumbering::new());
    for (veth, pod) in tables.policy_pods.iter() {
        let mut pod = *pod.at(tables.epoch);
        for subject in [&mut pod.ingress, &mut pod.egress, &mut pod.audited_ingress, &mut pod.audited_egress]
        {
            subject.id = subjects.refer(subject.id);
        }
        lines.push(format!("{veth:?}: {pod:?}"));
    }
    for (key, class) in tables.policy_peers.iter() {
        lines.push(format!("{key:?}: {:?}", ClassId { id: classes.refer(class.at(tables.epoch).id) }));
    }
    for (key, verdict) in tables.policy_rules.iter() {
        let (mut key, verdict) = (*key, verdict.at(tables.epoch));
        key.data.subject.id = subjects.get(key.data.subject.id, "policy_rules, by subject,")?;
        key.data.peer.id = classes.get(key.data.peer.id, "policy_rules, by class,")?;
        lines.push(format!("{key:?}: {verdict:?} by {:?}", engine.rule(verdict.rule)));
    }
    Ok(lines)
}
