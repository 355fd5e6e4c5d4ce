//! Lists one kind, watches it, and starts again when it must.

mod crd;
mod events;
mod keys;
mod list;
mod looks;
mod objects;
mod shared;

use std::collections::HashSet;
use std::time::Duration;

use keys::Keys;
use objects::Objects;
use serde::de::Error as _;
pub(super) use shared::Shared;
use tidegate_core::model::Event;

use super::api::Api;
use super::failure::Failure;
use super::history::{self, Deletion, History, LastChange};
use super::item::{Item, Metadata};
use super::jitter::JitteredBackoff;
use crate::object::{Fault, Key, Kind, Origin, Scope};

pub(super) struct Watch<'a> {
    api: Api,
    shared: &'a Shared<'a>,
    /// `Listed` still waits for this kind.
    is_awaited: bool,
    /// Where to resume, or `None` if a list is due.
    version: Option<String>,
    objects: Objects,
    /// The objects that this watch has raised a problem for.
    faulty: HashSet<Key>,
    last_change: Option<LastChange>,
    /// A deletion that the resumed watch must report. If it does not, the server has lost history.
    expected_deletion: Option<Deletion>,
    /// The connection has been broken since `version`, so etcd may have been restored meanwhile.
    may_have_missed_restore: bool,
    /// The kind's CRD is not installed.
    is_absent: bool,
    backoff: JitteredBackoff,
}

impl<'a> Watch<'a> {
    pub(super) fn new(api: Api, shared: &'a Shared<'a>) -> Self {
        Self {
            is_awaited: api.kind != Kind::PeerNode,
            api,
            shared,
            version: None,
            objects: Objects::default(),
            faulty: HashSet::new(),
            last_change: None,
            expected_deletion: None,
            may_have_missed_restore: false,
            is_absent: false,
            backoff: JitteredBackoff::default(),
        }
    }

    pub(super) async fn run_on_demand(mut self) {
        let demand = &self.shared.peer_nodes;
        loop {
            demand.until_wanted().await;
            tokio::select! {
                () = self.run() => {}
                () = demand.until_unwanted() => {}
            }
            (self.version, self.backoff) = (None, JitteredBackoff::default());
            self.api.servers.contact.forget(self.api.kind);
            self.remove_all().await;
            self.shared.report(&self.connection_key(), None).await;
        }
    }

    pub(super) async fn run(&mut self) {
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
        let to_relist = if self.version.is_none() { self.objects.known().len() } else { 0 };
        tokio::time::sleep(self.backoff.next(retry_after, to_relist)).await;
    }

    async fn recover(&mut self, failure: &Failure) {
        if !failure.allows_resuming() {
            self.version = None;
        }
        // A server that throttles has not restarted.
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
                self.report_failure(failure).await;
                if is_custom && matches!(failure, Failure::Status { code: 403, .. }) {
                    self.recover_from_forbidden().await;
                }
            }
        }
    }

    async fn report_failure(&mut self, failure: &Failure) {
        self.api.failed(failure);
        self.shared.report(&self.connection_key(), Some(self.api.advice(failure))).await;
    }

    async fn check_history(&mut self, version: &str) -> Result<(), Failure> {
        let history = match self.expected_deletion {
            Some(_) => Ok(History::Lost),
            None => history::check(&mut self.api, version, self.last_change.as_ref()).await,
        };
        match history {
            Ok(History::Intact) => {}
            Ok(History::IntactIf(deletion)) => self.expected_deletion = Some(deletion),
            Ok(History::Lost) => {
                self.forget_history();
                self.back_off(None).await;
            }
            // For example, etcd is down. The version may still be good, and a relist by every node is costly.
            Err(failure @ Failure::Status { code: 500.., .. }) => {
                self.report_failure(&failure).await;
                self.back_off(failure.retry_after()).await;
                return Ok(());
            }
            Err(failure) => return Err(failure),
        }
        self.may_have_missed_restore = false;
        Ok(())
    }

    fn forget_history(&mut self) {
        let resource = self.api.kind.resource();
        tracing::info!("the API server may have lost changes to {resource}, as in a restore: listing anew");
        self.version = None;
        self.api.servers.contact.set_stale(self.api.kind);
    }

    fn confirm(&self) {
        self.api.servers.contact.confirm(self.api.kind);
    }

    async fn remove_all(&mut self) {
        self.end_list(Vec::new(), self.objects.known().clone()).await;
    }

    async fn end_list(&mut self, mut events: Vec<Event>, gone: Keys) {
        for key in gone.iter() {
            events.push(self.remove(&key).await);
        }
        self.shared.publish(self.api.kind, events).await;
        // After sending, because the watch of all Nodes can be cancelled at any await.
        gone.iter().for_each(|key| self.objects.remove(&key));
        self.record_progress().await;
    }

    /// The kind does not count as listed while a cluster policy that may be in the maps cannot be read: the first
    /// sync would remove it.
    async fn record_progress(&mut self) {
        self.update_note().await;
        if self.is_awaited && self.objects.unread().iter().any(|key| self.may_be_in_force(key)) {
            return;
        }
        if std::mem::take(&mut self.is_awaited) {
            self.shared.count_listed().await;
        }
    }

    fn key(&self, metadata: &Metadata) -> Option<Key> {
        let wanted = !metadata.name.is_empty()
            && (self.api.kind != Kind::Node || metadata.name == self.shared.node_name);
        wanted.then(|| Key::new(self.api.kind, &metadata.namespace, &metadata.name))
    }

    fn connection_key(&self) -> String {
        let all = if self.api.kind == Kind::PeerNode { "all " } else { "" };
        format!("watch of {all}{}", self.api.kind.resource())
    }

    /// Sends the object's problem, and returns its event.
    async fn read(&mut self, key: &Key, item: &Item<'_>) -> Option<Event> {
        let origin = if self.api.is_version_known() { Origin::Server } else { Origin::OtherVersion };
        let (event, mut fault) = self.objects.read(key, item, origin, Scope::agent(self.shared.node_name));
        if self.is_awaited && self.objects.unread().contains(key) && self.may_be_in_force(key) {
            fault = fault.map(|fault| fault.with_effect("the agent writes nothing until it can read it"));
        }
        self.report_object(key, fault).await;
        event
    }

    async fn remove(&mut self, key: &Key) -> Event {
        self.report_object(key, None).await;
        key.removal()
    }

    async fn report_object(&mut self, key: &Key, fault: Option<Fault>) {
        // Two watches read this node's Node, and neither may clear the other's problem.
        let had_fault =
            if fault.is_some() { !self.faulty.insert(key.clone()) } else { self.faulty.remove(key) };
        if had_fault || fault.is_some() {
            self.shared.report(&key.to_string(), fault.map(|fault| format!("{key}: {fault}"))).await;
        }
    }
}

fn nameless() -> Failure {
    Failure::Garbled(serde_json::Error::custom("an object has no readable name"))
}

/// All watches share a thread, and one with much to read must not hold up the others.
async fn yield_to_other_watches() {
    tokio::task::yield_now().await;
}
