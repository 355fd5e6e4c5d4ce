//! Lists one kind, watches it, and starts again when it must.

mod crd;

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde::Deserialize;
use serde::de::Error as _;
use serde_json::value::RawValue;
use tidegate_core::model::Event;
use tokio::sync::mpsc::Sender;
use tokio::time::Instant;

use super::api::{Api, Part};
use super::failure::Failure;
use super::history::{self, Deletion, History, Witness};
use super::item::{Item, Metadata};
use super::jitter::JitteredBackoff;
use super::page::ListMetadata;
use super::peer_nodes::{Demand, has_node_peer};
use crate::object::{self, Fault, Key, Kind, Origin, Rejected, Scope};
use crate::problem::Standing;
use crate::{Problem, Update};

/// Only a watch that lasts this long, or as long as was asked, resets the backoff. A server may accept
/// requests and then drop them.
const HEALTHY_WATCH: Duration = Duration::from_secs(10);
/// How often a page is asked for before the pages so far are given up.
const PAGE_ATTEMPTS: usize = 8;

#[derive(Deserialize)]
struct WatchEvent<'a> {
    r#type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// The object of an `ERROR` event.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    code: u16,
    message: String,
}

/// A list so far.
#[derive(Default)]
struct Listing {
    events: Vec<Event>,
    keys: HashSet<Key>,
    witness: Option<Witness>,
    /// Some item did not say which object it is.
    has_nameless: bool,
}

/// What the watches of one agent share.
pub struct Common<'a> {
    node_name: &'a str,
    state_dir: Option<&'a Path>,
    updates: &'a Sender<Update>,
    /// How many kinds have yet to list.
    unlisted: AtomicUsize,
    peer_nodes: Demand,
}

impl<'a> Common<'a> {
    pub fn new(
        node_name: &'a str,
        state_dir: Option<&'a Path>,
        updates: &'a Sender<Update>,
        kinds: &[Kind],
    ) -> Self {
        Self { node_name, state_dir, updates, unlisted: kinds.len().into(), peer_nodes: Demand::default() }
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
    /// Those of the known that have never been readable.
    unread: HashSet<Key>,
    witness: Option<Witness>,
    /// Unless the watch tells of it, the history is lost.
    due: Option<Deletion>,
    /// The server has not been heard without a break since `version`.
    may_have_missed_restore: bool,
    /// The kind's CRD is not installed.
    is_absent: bool,
    problems: Standing,
    backoff: JitteredBackoff,
}

impl<'a> Watch<'a> {
    pub fn new(api: Api, common: &'a Common<'a>) -> Self {
        Self {
            is_awaited: api.kind != Kind::PeerNode,
            api,
            common,
            version: None,
            known: HashSet::new(),
            unread: HashSet::new(),
            witness: None,
            due: None,
            may_have_missed_restore: false,
            is_absent: false,
            problems: Standing::default(),
            backoff: JitteredBackoff::default(),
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
            (self.version, self.backoff) = (None, JitteredBackoff::default());
            self.api.servers.contact.forget(self.api.kind);
            self.replace_all(Vec::new(), HashSet::new()).await;
            for update in self.problems.replace(Vec::new()) {
                self.send(update).await;
            }
        }
    }

    pub async fn run(&mut self) {
        self.api.servers.contact.follow(self.api.kind);
        loop {
            self.prefer_known_version().await;
            let outcome = match self.version.clone() {
                None if self.is_absent => self.look_for_crd().await,
                None => self.list().await,
                Some(version) if self.may_have_missed_restore => self.check_history(&version).await,
                Some(version) => self.watch(&version).await,
            };
            if let Err(failure) = outcome {
                self.recover(&failure).await;
                self.back_off(failure.retry_after()).await;
            }
        }
    }

    async fn back_off(&mut self, retry_after: Option<Duration>) {
        let to_relist = if self.version.is_none() { self.known.len() } else { 0 };
        tokio::time::sleep(self.backoff.next(retry_after, to_relist)).await;
    }

    async fn recover(&mut self, failure: &Failure) {
        if !failure.allows_resuming() {
            self.version = None;
        }
        // A server that throttles has not been away.
        self.may_have_missed_restore |= !matches!(failure, Failure::Status { code: 429, .. });
        let is_custom = self.api.kind.cluster_policy().is_some();
        match failure {
            Failure::Status { code: 404, .. } if is_custom => self.recover_from_not_found(failure).await,
            // The version is too old to resume from, which is routine.
            Failure::Status { code: 410, .. } => self.api.failed(failure),
            // Before 1.31 a server cannot select Services by clusterIP.
            Failure::Status { code: 400, .. }
                if self.api.kind == Kind::Service && self.api.fields.is_some() =>
            {
                self.api.fields = None;
            }
            _ => {
                self.complain(failure).await;
                if is_custom && matches!(failure, Failure::Status { code: 403, .. }) {
                    self.recover_from_forbidden().await;
                }
            }
        }
    }

    async fn complain(&mut self, failure: &Failure) {
        self.api.failed(failure);
        self.report(&self.connection_key(), Some(self.api.advice(failure))).await;
    }

    async fn check_history(&mut self, version: &str) -> Result<(), Failure> {
        let history = match self.due {
            Some(_) => Ok(History::Lost),
            None => history::check(&mut self.api, version, self.witness.as_ref()).await,
        };
        match history {
            Ok(History::Intact) => {}
            Ok(History::IntactIf(deletion)) => self.due = Some(deletion),
            Ok(History::Lost) => {
                self.note_lost_history();
                self.back_off(None).await;
            }
            // As when etcd is down. That says nothing against the version, and every node would list at once.
            Err(failure @ Failure::Status { code: 500.., .. }) => {
                self.complain(&failure).await;
                self.back_off(failure.retry_after()).await;
                return Ok(());
            }
            Err(failure) => return Err(failure),
        }
        self.may_have_missed_restore = false;
        Ok(())
    }

    fn note_lost_history(&mut self) {
        let resource = self.api.kind.resource();
        tracing::info!("the API server may have lost changes to {resource}, as in a restore: listing anew");
        self.version = None;
        self.api.servers.contact.doubt(self.api.kind);
    }

    fn confirm(&self) {
        self.api.servers.contact.confirm(self.api.kind);
    }

    /// For a command that waits: it tries each address, and one of them twice.
    pub async fn list_or_give_up(&mut self) -> anyhow::Result<()> {
        let mut retries = self.api.servers.count();
        while let Err(failure) = self.list().await {
            anyhow::ensure!(retries > 0, self.api.advice(&failure));
            retries -= 1;
            self.api.failed(&failure);
            self.back_off(failure.retry_after()).await;
        }
        Ok(())
    }

    /// Starting a long list over would add to the load of a server that is throttling, and might never end.
    async fn later_page(&mut self, token: String, listing: &mut Listing) -> Result<ListMetadata, Failure> {
        let mut backoff = JitteredBackoff::default();
        for _ in 1..PAGE_ATTEMPTS {
            match self.page(Part::Next(token.clone()), listing).await {
                Err(failure) if failure.allows_resuming() => {
                    self.complain(&failure).await;
                    tokio::time::sleep(backoff.next(failure.retry_after(), 0)).await;
                }
                outcome => return outcome,
            }
        }
        self.page(Part::Next(token), listing).await
    }

    async fn page(&mut self, part: Part, listing: &mut Listing) -> Result<ListMetadata, Failure> {
        let mut page = self.api.page(part).await?;
        while let Some(text) = page.next().await? {
            let found = Item::new(&text).filter(|item| !item.metadata.name.is_empty());
            listing.has_nameless |= found.is_none();
            if let Some(item) = found
                && let Some(key) = self.key(&item.metadata)
            {
                Witness::update(&mut listing.witness, &key, &item.metadata.resource_version, false);
                listing.events.extend(self.read(&key, &item).await);
                listing.keys.insert(key);
            }
            let_others_read().await;
        }
        page.finish()
    }

    /// A list is one change, however many pages it has: half of one may be a state that never existed.
    async fn list(&mut self) -> Result<(), Failure> {
        let mut listing = Listing::default();
        let may_lag = self.is_awaited && self.api.servers.first_lists_may_lag;
        let mut last =
            self.page(if may_lag { Part::WholeFromCache } else { Part::First }, &mut listing).await?;
        while !last.r#continue.is_empty() {
            last = match self.later_page(last.r#continue, &mut listing).await {
                // Paging outlasted etcd's history, and would do so again.
                Err(expired @ Failure::Status { code: 410, .. }) => {
                    self.api.failed(&expired);
                    listing = Listing::default();
                    self.page(Part::Whole, &mut listing).await?
                }
                outcome => outcome?,
            };
        }
        if listing.has_nameless {
            // It may be an object that the list seems to lack, or one that a policy rests on.
            let bears_on_policy = !matches!(self.api.kind, Kind::Service | Kind::EndpointSlice | Kind::Node);
            if bears_on_policy || !self.known.is_subset(&listing.keys) {
                return Err(nameless());
            }
            tracing::warn!("skipped one of the {} whose name cannot be read", self.api.kind.resource());
        }
        self.report_version().await;
        self.replace_all(listing.events, listing.keys).await;
        (self.version, self.witness) = (Some(last.resource_version), listing.witness);
        (self.may_have_missed_restore, self.due) = (false, None);
        self.confirm();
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
        self.note_progress().await;
    }

    /// A cluster policy that cannot be read may be in force in the maps, and the first sync would remove it.
    async fn note_progress(&mut self) {
        self.update_note().await;
        if self.is_awaited && self.unread.iter().any(|key| self.may_be_in_force(key)) {
            return;
        }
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
        let (started, length) = (Instant::now(), self.api.watch_length());
        let mut lines = self.api.watch(version, length).await?;
        let accepted = Instant::now();
        self.api.servers.contact.watching(self.api.kind);
        self.report(&self.connection_key(), None).await;
        let mut has_heard = false;
        let outcome = async {
            while let Some(line) = lines.next().await? {
                if !line.trim_ascii().is_empty() {
                    self.handle(&String::from_utf8_lossy(&line)).await?;
                    has_heard = true;
                    self.confirm();
                    let_others_read().await;
                }
            }
            Ok(())
        };
        let outcome = outcome.await;
        let ran_its_course = outcome.is_ok() && started.elapsed() >= length;
        self.may_have_missed_restore = !(ran_its_course && has_heard) || self.due.is_some();
        if ran_its_course || accepted.elapsed() >= HEALTHY_WATCH {
            self.backoff = JitteredBackoff::default();
        }
        if ran_its_course {
            self.confirm();
        } else if outcome.is_ok() {
            // A server that shuts down ends the watches of all nodes at once.
            self.back_off(None).await;
        }
        outcome
    }

    async fn handle(&mut self, line: &str) -> Result<(), Failure> {
        let WatchEvent { r#type, object } = serde_json::from_str(line).map_err(Failure::Garbled)?;
        if r#type == "ERROR" {
            let Status { code, message } = serde_json::from_str(object.get()).unwrap_or_default();
            return Err(Failure::Status { code, message, retry_after: None });
        }
        let is_named = |item: &Item| !item.metadata.name.is_empty() || r#type == "BOOKMARK";
        let item = Item::new(object.get()).filter(is_named).ok_or_else(nameless)?;
        let metadata = &item.metadata;
        match (r#type.as_str(), self.key(metadata)) {
            ("ADDED" | "MODIFIED", Some(key)) => {
                Witness::update(&mut self.witness, &key, &metadata.resource_version, false);
                let event = self.read(&key, &item).await;
                self.publish(event.into_iter().collect()).await;
            }
            ("DELETED", Some(key)) => {
                Witness::update(&mut self.witness, &key, &metadata.resource_version, true);
                self.due.take_if(|due| due.key == key);
                let event = self.remove(&key).await;
                self.publish(vec![event]).await;
                self.known.remove(&key);
            }
            _ => {}
        }
        if self.due.as_ref().is_some_and(|due| due.is_overdue_at(&metadata.resource_version)) {
            self.note_lost_history();
            return Err(Failure::Status { code: 410, message: String::new(), retry_after: None });
        }
        self.note_progress().await;
        if !metadata.resource_version.is_empty() {
            self.version = Some(item.metadata.resource_version);
        }
        Ok(())
    }

    fn key(&self, metadata: &Metadata) -> Option<Key> {
        let wanted = !metadata.name.is_empty()
            && (self.api.kind != Kind::Node || metadata.name == self.common.node_name);
        wanted.then(|| Key::new(self.api.kind, &metadata.namespace, &metadata.name))
    }

    /// No event leaves the last good version in force. What can be read of a policy replaces it, though:
    /// the cluster has accepted the new version, which may have taken permissions away. Not so in a version of
    /// the API that we do not know, where what cannot be read may be the rules.
    async fn read(&mut self, key: &Key, item: &Item<'_>) -> Option<Event> {
        let origin = if self.api.is_version_known() { Origin::Server } else { Origin::OtherVersion };
        let has_last_version = self.known.contains(key) && !self.unread.contains(key);
        let tree = item.tree().map_err(|error| Fault::new("the object", error).into());
        let scope = Scope::agent(self.common.node_name);
        let (event, is_read, mut fault) =
            match tree.and_then(|tree| object::convert(key, &tree, origin, scope)) {
                Ok(accepted) => (Some(accepted.event), true, accepted.warning),
                Err(Rejected { fault, salvage: Some(event) }) if origin == Origin::Server => {
                    (Some(*event), true, Some(fault))
                }
                Err(Rejected { fault, .. }) if has_last_version => {
                    (None, true, Some(fault.with_effect("its last version stays in force")))
                }
                Err(Rejected { fault, .. }) if key.kind == Kind::NetworkPolicy => {
                    let fault = fault.with_effect("it isolates every pod of its namespace");
                    (Some(object::isolate_all(key)), false, Some(fault))
                }
                Err(Rejected { fault, salvage }) => (salvage.map(|event| *event), false, Some(fault)),
            };
        self.known.insert(key.clone());
        if is_read {
            self.unread.remove(key);
        } else {
            self.unread.insert(key.clone());
            if self.is_awaited && self.may_be_in_force(key) {
                fault = fault.map(|fault| fault.with_effect("the agent writes nothing until it can read it"));
            }
        }
        self.report(&key.to_string(), fault.map(|fault| format!("{key}: {fault}"))).await;
        event
    }

    async fn remove(&mut self, key: &Key) -> Event {
        self.unread.remove(key);
        self.report(&key.to_string(), None).await;
        key.removal()
    }

    fn effect_of_doubt(&self) -> &'static str {
        if self.is_awaited { "Until then the agent writes nothing" } else { "The last ones stay in force" }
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

fn nameless() -> Failure {
    Failure::Garbled(serde_json::Error::custom("an object has no readable name"))
}

/// All watches share a thread, and one with much to read must not hold up the others.
async fn let_others_read() {
    tokio::task::yield_now().await;
}
