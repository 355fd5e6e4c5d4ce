//! What `plan` is asked: objects to apply, and objects to delete.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tidegate_core::model::{Event, Name};

use crate::source::manifests::{self, Loaded};
use crate::source::{Key, Kind, Scope};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// The label and the text of each.
    pub files: Vec<(String, String)>,
    pub deletions: Vec<String>,
}

impl Change {
    pub fn read(&self, node_name: &str) -> Result<(Loaded, Vec<Key>)> {
        let files = self.files.iter().map(|(label, text)| (label.as_str(), text.as_bytes()));
        let loaded = manifests::parse_all(files, Scope { node_name, drafts: true });
        let is_empty = loaded.events.is_empty() && loaded.skipped.is_empty() && loaded.problems.is_empty();
        ensure!(
            self.files.is_empty() || !is_empty,
            "the change holds no object of a kind that Tidegate reads"
        );
        Ok((loaded, self.deletions.iter().map(|text| deletion(text)).collect::<Result<_>>()?))
    }
}

fn deletion(text: &str) -> Result<Key> {
    let key = Key::parse(text).with_context(|| {
        format!(
            "--delete {text:?}: expected NAMESPACE/KIND/NAME or KIND/NAME, such as shop/networkpolicy/web"
        )
    })?;
    // The cluster would go on to delete what they hold, in an order that nobody can foresee.
    ensure!(
        !matches!(key.kind, Kind::Namespace | Kind::Node),
        "--delete: name the objects in {key}, not itself"
    );
    Ok(key)
}

/// Which object an event is about, and the event that removes it.
pub fn subject(event: &Event) -> Option<((&'static str, Name), Event)> {
    let bare = |name: &str| Name::new("", name);
    Some(match event {
        Event::Service(name, _) => (("Service", name.clone()), Event::Service(name.clone(), None)),
        Event::EndpointSlice(name, _) => {
            (("EndpointSlice", name.clone()), Event::EndpointSlice(name.clone(), None))
        }
        Event::Pod(name, _) => (("Pod", name.clone()), Event::Pod(name.clone(), None)),
        Event::NetworkPolicy(name, _) => {
            (("NetworkPolicy", name.clone()), Event::NetworkPolicy(name.clone(), None))
        }
        Event::Namespace(name, _) => (("Namespace", bare(name)), Event::Namespace(name.clone(), None)),
        Event::ClusterPolicy(kind, name, _) => {
            ((kind.as_str(), bare(name)), Event::ClusterPolicy(*kind, name.clone(), None))
        }
        Event::PeerNode(name, _) => (("Node", bare(name)), Event::PeerNode(name.clone(), None)),
        Event::Node(_) => (("Node", bare("")), Event::Node(None)),
        Event::Interface(..) | Event::PodAddress(..) | Event::NodeAddress(..) => return None,
    })
}

/// The manifests as they would be after the change.
pub fn overlay(mut base: Loaded, change: Loaded, deletions: &[Key]) -> Result<Loaded> {
    let by_subject = |event: Event| Some((subject(&event)?.0, event));
    let mut events: BTreeMap<_, _> = base.events.into_iter().filter_map(by_subject).collect();
    for (gone, _) in change.skipped.iter().filter_map(subject) {
        events.remove(&gone);
    }
    events.extend(change.events.into_iter().filter_map(by_subject));
    base.placements.extend(change.placements);
    base.wirings.extend(change.wirings);
    for key in deletions {
        let removal = key.removal();
        let existed = subject(&removal).is_some_and(|(gone, _)| events.remove(&gone).is_some());
        ensure!(existed || base.skipped.contains(&removal), "--delete: the manifests have no {key}");
        if let Event::Pod(name, _) = removal {
            base.placements.remove(&name);
        }
    }
    Ok(Loaded { events: events.into_values().collect(), ..base })
}

/// The events that turn one set of objects into another.
pub fn difference(before: &[Event], after: &[Event]) -> Vec<Event> {
    let mut removals: BTreeMap<_, _> = before.iter().filter_map(subject).collect();
    for (stays, _) in after.iter().filter_map(subject) {
        removals.remove(&stays);
    }
    removals.into_values().chain(after.iter().cloned()).collect()
}
