//! Reads the change that `plan` is asked about, and applies it to manifests.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use tidegate_api::plan::Change;
use tidegate_core::model::Event;
use tidegate_kube::manifests::{self, Loaded};
use tidegate_kube::{Key, Kind, Scope};

/// The objects to apply, and those to delete. `namespace` is for those that name none, and may be empty.
pub fn read(change: &Change, node_name: &str, namespace: &str) -> Result<(Loaded, Vec<Key>)> {
    let files = change.files.iter().map(|(label, text)| (label.as_str(), text.as_bytes()));
    let loaded = manifests::parse_all_in(files, Scope { node_name, drafts: true }, namespace);
    let is_empty = loaded.events.is_empty() && loaded.skipped.is_empty() && loaded.problems.is_empty();
    ensure!(change.files.is_empty() || !is_empty, "the change holds no object of a kind that Tidegate reads");
    Ok((loaded, change.deletions.iter().map(|text| deletion(text, namespace)).collect::<Result<_>>()?))
}

fn deletion(text: &str, namespace: &str) -> Result<Key> {
    let key = Key::parse(text).with_context(|| {
        format!(
            "--delete {text:?}: expected NAMESPACE/KIND/NAME or KIND/NAME, such as shop/networkpolicy/web"
        )
    })?;
    let key = if text.split('/').count() == 2 { Key::new(key.kind, namespace, &key.name.name) } else { key };
    // The cluster would go on to delete what they hold, in an order that nobody can foresee.
    ensure!(
        !matches!(key.kind, Kind::Namespace | Kind::Node),
        "--delete: name the objects in {key}, not itself"
    );
    Ok(key)
}

/// The manifests as they would be after the change.
pub(crate) fn overlay(mut base: Loaded, change: Loaded, deletions: &[Key]) -> Result<Loaded> {
    let by_object = |event: Event| (event.object(), event);
    let mut events: BTreeMap<_, _> = base.events.into_iter().map(by_object).collect();
    for gone in &change.skipped {
        events.remove(&gone.object());
    }
    events.extend(change.events.into_iter().map(by_object));
    base.placements.extend(change.placements);
    base.wirings.extend(change.wirings);
    for key in deletions {
        let removal = key.removal();
        let existed = events.remove(&removal.object()).is_some();
        ensure!(existed || base.skipped.contains(&removal), "--delete: the manifests have no {key}");
        if let Event::Pod(name, _) = removal {
            base.placements.remove(&name);
        }
    }
    Ok(Loaded { events: events.into_values().collect(), ..base })
}

/// The events that turn one set of objects into another.
pub(crate) fn difference(before: &[Event], after: &[Event]) -> Vec<Event> {
    let mut removals: BTreeMap<_, _> = before.iter().map(|event| (event.object(), event.removal())).collect();
    for stays in after {
        removals.remove(&stays.object());
    }
    removals.into_values().chain(after.iter().cloned()).collect()
}
