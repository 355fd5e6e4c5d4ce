//! Lists one kind, watches it, and starts again when it must.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use tidegate_core::model::Event;
use tokio::sync::mpsc::Sender;
use tokio::time::Instant;

use super::api::{Api, Failure};
use super::peer_nodes::{Demand, has_node_peer};
use crate::source::object::{self, Key, Kind, Origin, Rejected, Scope};
use crate::source::problem::Standing;
use crate::source::{Problem, Update};

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Between two looks for a CRD that is not installed.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10);
/// Only a watch that lasts this long resets the pause. A server may accept requests and then drop them.
const HEALTHY_WATCH: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Metadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    r#type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// What is read of every object and `Status`, however bad the rest is.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    metadata: Metadata,
    code: u16,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    resource_version: String,
    r#continue: String,
}

/// What the watches of one agent share.
pub struct Common<'a> {
    node_name: &'a str,
    updates: &'a Sender<Update>,
    /// How many kinds have yet to list.
    unlisted: AtomicUsize,
    peer_nodes: Demand,
}

impl<'a> Common<'a> {
    pub fn new(node_name: &'a str, updates: &'a Sender<Update>) -> Self {
        Self { node_name, updates, unlisted: Kind::FOLLOWED.len().into(), peer_nodes: Demand::default() }
    }
}

pub struct Watch<'a> {
    api: Api,
    common: &'a Common<'a>,
    /// It counts in [`Common::unlisted`].
    is_awaited: bool,
    /// Where to resume, or `None` if a list is due.
    version: Option<String>,
    /// A list does not say what was deleted since the last one.
    known: HashSet<Key>,
    problems: Standing,
    pause: Duration,
}

impl<'a> Watch<'a> {
    pub fn new(api: Api, common: &'a Common<'a>) -> Self {
        Self {
            is_awaited: api.kind != Kind::PeerNode,
            api,
            common,
            version: None,
            known: HashSet::new(),
            problems: Standing::default(),
            pause: SHORTEST_PAUSE,
        }
    }

    pub async fn run_on_demand(mut self) {
        let demand = &self.common.peer_nodes;
        loop {
            demand.until_wanted().await;
            tokio::select! {
                () = self.run() => {}
                () = demand.until_unwanted() => {}
            }
            (self.version, self.pause) = (None, SHORTEST_PAUSE);
            self.replace_all(Vec::new(), HashSet::new()).await;
            for update in self.problems.replace(Vec::new()) {
                self.send(update).await;
            }
        }
    }

    pub async fn run(&mut self) {
        loop {
            let outcome = match self.version.clone() {
                None => self.list().await,
                Some(version) => self.watch(&version).await,
            };
            if let Err(failure) = outcome {
                self.recover(failure).await;
                self.back_off().await;
            }
        }
    }

    async fn back_off(&mut self) {
        tokio::time::sleep(self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
    }

    async fn recover(&mut self, failure: Failure) {
        if !matches!(failure, Failure::Connection(_) | Failure::Status { code: 401 | 403 | 429, .. }) {
            self.version = None;
        }
        let is_custom = self.api.kind.cluster_policy().is_some();
        match failure {
            Failure::Status { code: 404, .. } if is_custom => {
                self.report(&self.connection_key(), None).await;
                self.count_as_empty().await;
            }
            // The version is too old to resume from, which is routine.
            Failure::Status { code: 410, .. } => {}
            // Before 1.31 a server cannot select Services by clusterIP.
            Failure::Status { code: 400, .. }
                if self.api.kind == Kind::Service && self.api.fields.is_some() =>
            {
                self.api.fields = None;
            }
            _ => {
                self.report(&self.connection_key(), Some(failure.advice(self.api.kind.resource()))).await;
                // A server checks permissions first, so this answer says nothing of whether the CRD is there.
                let is_forbidden = matches!(failure, Failure::Status { code: 403, .. });
                if is_custom && is_forbidden && self.api.is_undiscovered().await {
                    self.count_as_empty().await;
                }
            }
        }
    }

    async fn count_as_empty(&mut self) {
        (self.version, self.pause) = (None, self.pause.min(LONGEST_ABSENCE));
        if self.is_awaited || !self.known.is_empty() {
            self.replace_all(Vec::new(), HashSet::new()).await;
        }
    }

    /// A list is one change, however many pages it has: half of one may be a state that never existed.
    pub async fn list(&mut self) -> Result<(), Failure> {
        let (mut events, mut listed) = (Vec::new(), HashSet::new());
        let mut continue_token = None;
        let version = loop {
            let body = self.api.page(continue_token).await?;
            let body = String::from_utf8_lossy(&body);
            let page: Page = serde_json::from_str(&body).map_err(Failure::Garbled)?;
            for object in page.items.into_iter().flatten() {
                if let Some(key) = self.key(&header(object).metadata) {
                    events.extend(self.read(&key, object).await);
                    listed.insert(key);
                }
            }
            if page.metadata.r#continue.is_empty() {
                break page.metadata.resource_version;
            }
            continue_token = Some(page.metadata.r#continue);
        };
        self.replace_all(events, listed).await;
        self.version = Some(version);
        if self.api.kind == Kind::PeerNode {
            self.common.peer_nodes.set_listed();
        }
        Ok(())
    }

    async fn replace_all(&mut self, mut events: Vec<Event>, listed: HashSet<Key>) {
        for key in self.known.difference(&listed).cloned().collect::<Vec<_>>() {
            events.push(self.remove(&key).await);
        }
        self.publish(events).await;
        // Only now, since the watch of all Nodes can be stopped at any wait.
        self.known = listed;
        if std::mem::take(&mut self.is_awaited) && self.common.unlisted.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.send(Update::Listed).await;
        }
    }

    /// Nodes are sent before the first policy that needs them, and withdrawn after the last.
    async fn publish(&self, events: Vec<Event>) {
        let Common { peer_nodes, unlisted, .. } = self.common;
        let (mut needs_nodes, mut released) = (false, Vec::new());
        for event in &events {
            let Event::ClusterPolicy(_, name, _) = event else { continue };
            let key = Key::new(self.api.kind, "", name);
            if has_node_peer(event) {
                peer_nodes.add(key);
                needs_nodes = true;
            } else {
                released.push(key);
            }
        }
        if needs_nodes {
            peer_nodes.until_listed(unlisted.load(Ordering::Relaxed) > 0).await;
        }
        self.send(Update::Changes(events)).await;
        released.iter().for_each(|key| peer_nodes.remove(key));
    }

    async fn watch(&mut self, version: &str) -> Result<(), Failure> {
        let mut lines = self.api.watch(version).await?;
        self.report(&self.connection_key(), None).await;
        let started = Instant::now();
        let outcome = async {
            while let Some(line) = lines.next().await? {
                if !line.trim_ascii().is_empty() {
                    self.handle(&String::from_utf8_lossy(&line)).await?;
                }
            }
            Ok(())
        };
        let outcome = outcome.await;
        if started.elapsed() >= HEALTHY_WATCH {
            self.pause = SHORTEST_PAUSE;
        } else if outcome.is_ok() {
            self.back_off().await;
        }
        outcome
    }

    async fn handle(&mut self, line: &str) -> Result<(), Failure> {
        let WatchEvent { r#type, object } = serde_json::from_str(line).map_err(Failure::Garbled)?;
        let Header { metadata, code, message } = header(object);
        match (r#type.as_str(), self.key(&metadata)) {
            ("ERROR", _) => return Err(Failure::Status { code, message }),
            ("ADDED" | "MODIFIED", Some(key)) => {
                let event = self.read(&key, object).await;
                self.publish(event.into_iter().collect()).await;
            }
            ("DELETED", Some(key)) => {
                let event = self.remove(&key).await;
                self.publish(vec![event]).await;
                self.known.remove(&key);
            }
            _ => {}
        }
        if !metadata.resource_version.is_empty() {
            self.version = Some(metadata.resource_version);
        }
        Ok(())
    }

    fn key(&self, metadata: &Metadata) -> Option<Key> {
        let wanted = !metadata.name.is_empty()
            && (self.api.kind != Kind::Node || metadata.name == self.common.node_name);
        wanted.then(|| Key::new(self.api.kind, &metadata.namespace, &metadata.name))
    }

    /// No event leaves the last good version in force. What can be read of a policy replaces it, though:
    /// the cluster has accepted the new version, which may have taken permissions away.
    async fn read(&mut self, key: &Key, object: &RawValue) -> Option<Event> {
        let converted = serde_json::from_str(object.get())
            .map_err(|error| Rejected::field("the object", error))
            .and_then(|object| {
                object::convert(key, &object, Origin::Server, Scope::agent(self.common.node_name))
            });
        let (event, fault) = match converted {
            Ok(accepted) => (Some(accepted.event), accepted.warning),
            Err(rejected) => (rejected.salvage.map(|event| *event), Some(rejected.fault)),
        };
        self.known.insert(key.clone());
        self.report(&key.to_string(), fault.map(|fault| format!("{key}: {fault}"))).await;
        event
    }

    async fn remove(&mut self, key: &Key) -> Event {
        self.report(&key.to_string(), None).await;
        key.removal()
    }

    fn connection_key(&self) -> String {
        let all = if self.api.kind == Kind::PeerNode { "all " } else { "" };
        format!("watch of {all}{}", self.api.kind.resource())
    }

    async fn report(&mut self, key: &str, message: Option<String>) {
        let update = match message {
            Some(message) => self.problems.raise(Problem::new(key, &message)),
            None => self.problems.clear(key),
        };
        if let Some(update) = update {
            self.send(update).await;
        }
    }

    async fn send(&self, update: Update) {
        // It fails only once the receiver is gone, and `follow` then drops this watch.
        let _ = self.common.updates.send(update).await;
    }
}

fn header(object: &RawValue) -> Header {
    serde_json::from_str(object.get()).unwrap_or_else(|error| {
        tracing::warn!(
            "skipped an object with unreadable metadata: {}",
            crate::source::printable(&error.to_string())
        );
        Header::default()
    })
}
