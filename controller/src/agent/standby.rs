//! A second agent lists and waits, so that it can take over at once.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tidegate_core::model::{Event, Name};
use tokio::sync::mpsc;

use super::WriterLock;
use crate::source::Update;

const LOCK_RETRY: Duration = Duration::from_millis(100);

/// Also returns the sum of the updates that came in the meantime.
pub async fn wait_for_lock(
    pin_dir: &Path,
    updates: &mut mpsc::Receiver<Update>,
) -> Result<(WriterLock, Vec<Update>)> {
    if let Some(lock) = WriterLock::try_take(pin_dir)? {
        return Ok((lock, Vec::new()));
    }
    tracing::info!("another agent writes to {}: waiting as a standby", pin_dir.display());
    let (mut events, mut problems, mut listed) = (BTreeMap::new(), BTreeMap::new(), None);
    let mut retry = tokio::time::interval(LOCK_RETRY);
    let lock = loop {
        tokio::select! {
            _ = retry.tick() => if let Some(lock) = WriterLock::try_take(pin_dir)? {
                break lock;
            },
            Some(update) = updates.recv() => match update {
                Update::Changes(changes) => changes.into_iter().for_each(|event| keep_latest(&mut events, event)),
                Update::Problem { key, message } => drop(problems.insert(key, message)),
                Update::Listed => listed = Some(Update::Listed),
            },
        }
    };
    let mut backlog = vec![Update::Changes(events.into_values().collect())];
    backlog.extend(problems.into_iter().map(|(key, message)| Update::Problem { key, message }).chain(listed));
    Ok((lock, backlog))
}

fn keep_latest(events: &mut BTreeMap<(&'static str, Name), Event>, event: Event) {
    let (kind, name, exists) = match &event {
        Event::Service(name, object) => ("Service", name.clone(), object.is_some()),
        Event::EndpointSlice(name, object) => ("EndpointSlice", name.clone(), object.is_some()),
        Event::Pod(name, object) => ("Pod", name.clone(), object.is_some()),
        Event::NetworkPolicy(name, object) => ("NetworkPolicy", name.clone(), object.is_some()),
        Event::Namespace(name, object) => ("Namespace", Name::new("", name), object.is_some()),
        Event::ClusterPolicy(kind, name, object) => (kind.as_str(), Name::new("", name), object.is_some()),
        Event::PeerNode(name, object) => ("Node", Name::new("", name), object.is_some()),
        Event::Node(object) => ("Node", Name::new("", ""), object.is_some()),
        // These come from netlink, never from a source.
        Event::Interface(..) | Event::PodAddress(..) | Event::NodeAddress(..) => return,
    };
    if exists {
        events.insert((kind, name), event);
    } else {
        events.remove(&(kind, name));
    }
}
