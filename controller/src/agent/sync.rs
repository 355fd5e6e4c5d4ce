//! The path of a change: index, hooks, plan, apply. Each step's state belongs to its own part, and this orders them.

use std::collections::BTreeSet;

use anyhow::Result;
use tidegate_api::status::Unenforced;
use tidegate_datapath::bpf::{Programs, return_freed_memory};
use tidegate_datapath::host::{Network, Role};
use tokio::sync::watch;

use super::devices::Devices;
use super::direct_return::DirectReturn;
use super::enforcement::Enforcement;
use super::index::Index;
use super::resolvers::Resolvers;
use super::shared::Shared;
use super::writer::{Reading, Writer};
use crate::config::Options;

pub struct Syncer<'a> {
    pub options: &'a Options,
    pub shared: Shared,
    pub index: Index<'a>,
    pub devices: Devices<'a>,
    pub writer: Writer,
    pub resolvers: Resolvers,
    pub direct_return: DirectReturn,
    pub enforcement: Enforcement,
}

impl<'a> Syncer<'a> {
    /// Goes on from what an earlier agent left in the kernel.
    pub fn adopt(
        options: &'a Options,
        programs: Programs,
        network: watch::Receiver<Network>,
        shared: Shared,
    ) -> Result<Self> {
        let (writer, engine) = Writer::adopt(options, shared.clone())?;
        let mut index = Index::new(options, engine, &shared)?;
        let devices = Devices::adopt(options, programs, network, &mut index, shared.clone())?;
        let enforcement = Enforcement::new(shared.metrics.clone());
        Ok(Self {
            options,
            shared,
            index,
            devices,
            writer,
            resolvers: Resolvers::open(options)?,
            direct_return: DirectReturn::open(options)?,
            enforcement,
        })
    }

    /// Whether [`Self::reconcile`] has work. Until every source has listed, the maps are more complete than the index.
    pub fn is_due(&self) -> bool {
        self.index.has_listed()
            && (self.index.is_dirty() || self.devices.is_dirty() || self.writer.is_running())
    }

    /// Writes all policy and one part of the Services. So new policy, a new veth or a starting pod waits for one
    /// part at most.
    pub fn reconcile(&mut self) -> Result<()> {
        let is_node_changed = self.index.take_node_change();
        if is_node_changed || self.devices.is_dirty() || self.index.is_dirty() && self.devices.is_deferring()
        {
            self.follow_network()?;
        }
        if self.devices.note_pods(&mut self.index) | self.index.take_policy_change() {
            self.enforcement.soon();
        }
        if self.index.is_dirty() || self.writer.is_running() {
            self.write();
        }
        if self.devices.release_held(self.index.engine(), self.writer.has_synced()) {
            self.follow_network()?;
            self.write();
        }
        self.follow_direct_return();
        if !self.index.has_unobserved() {
            self.index.followers.router.send();
        }
        if !self.shared.health.is_ready() && self.is_node_programmed() {
            self.index.followers.router.flush();
            tracing::info!(
                "ready: the first sync wrote {} entries",
                self.writer.last_report().written.total()
            );
            self.shared.health.set_ready();
            // The first lists and their plans have left much of it.
            return_freed_memory();
        }
        Ok(())
    }

    fn follow_network(&mut self) -> Result<()> {
        self.enforcement.soon();
        self.direct_return.doubt();
        self.devices.follow(&mut self.index, self.writer.has_synced())
    }

    fn write(&mut self) {
        // Before, so that a rule finds its resolver. After, since the part may have observed that Service or the rule.
        self.follow_resolvers();
        self.follow_direct_return();
        self.writer.write_part(&mut self.index, self.devices.topology());
        self.follow_resolvers();
    }

    fn follow_direct_return(&mut self) {
        if self.index.wants_direct_return() {
            self.direct_return.want();
        }
        if self.index.take_peer_node_change() {
            self.direct_return.doubt();
        }
        self.direct_return.follow(self.options, self.index.engine(), &mut self.devices, &self.shared);
    }

    fn follow_resolvers(&mut self) {
        self.resolvers.follow(self.options, self.index.engine(), &self.shared);
    }

    /// Whether nothing is left to do or to retry.
    pub fn is_complete(&self) -> bool {
        self.is_node_programmed() && !self.writer.has_service_failures() && self.devices.are_hooked(|_| true)
    }

    /// As [`Self::is_complete`], apart from single Services and pods.
    fn is_node_programmed(&self) -> bool {
        !self.writer.is_running()
            && !self.writer.has_node_failures()
            && self.devices.are_hooked(|device| device.role != Role::Pod)
    }

    pub fn retry(&mut self) {
        self.writer.retry(&mut self.index);
        self.devices.set_dirty();
    }

    /// A sync with no change. It shows kube-proxy's alerts that the loop turns.
    pub fn sync_periodically(&mut self) {
        if self.index.has_listed() && !self.writer.has_node_failures() {
            self.write();
        }
    }

    /// Ends a drift check: puts back the entries, hooks and routes that something else has changed.
    pub fn repair(&mut self, reading: Reading) {
        let entries = self.writer.repair(self.index.engine_mut(), reading);
        let hooks = self.devices.restore_hooks();
        if entries + hooks > 0 {
            tracing::warn!(
                "repaired {entries} map entries and {hooks} hooks that something else had changed"
            );
        }
        self.shared.metrics.drift.checked(hooks);
        self.index.followers.router.check();
        self.resolvers.doubt();
        self.follow_resolvers();
    }

    pub fn unenforced_pods(&self) -> BTreeSet<Unenforced> {
        self.enforcement.check(self.index.engine(), &self.devices, self.writer.policy_failure())
    }

    pub fn check_enforcement(&mut self) {
        self.enforcement.log_new(self.unenforced_pods());
        self.devices.review_deferred();
    }
}
