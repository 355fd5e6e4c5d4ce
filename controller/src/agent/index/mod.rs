//! The one way into the engine: an event is amended, shown to the followers, and observed.

mod amend;
mod followers;
mod node_ports;
mod router;
mod sandboxes;

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::{io, mem};

use anyhow::Result;
use tidegate_api::sandbox::Sandbox;
use tidegate_common::InterfaceIndex;
use tidegate_core::model::{Event, Node};
use tidegate_core::queue::Turn;
use tidegate_core::{Engine, Forwarding, SyncReport};
use tidegate_datapath::host::{Past, Topology};

use self::amend::Amender;
pub use self::amend::narrow;
use self::followers::Followers;
use self::node_ports::NodePortFilter;
pub use self::sandboxes::{is_sandbox_of, remove_notes as remove_sandbox_notes};
use super::shared::Shared;
use crate::config::Options;

pub struct Index<'a> {
    engine: Engine,
    amender: Amender<'a>,
    pub followers: Followers,
    /// The rest of a Service change. Half of one is never planned: it may be a state that never existed.
    unobserved: VecDeque<Event>,
    /// From the Node's status.
    node_addresses: Vec<IpAddr>,
    has_listed: bool,
    is_dirty: bool,
    is_node_changed: bool,
    is_policy_changed: bool,
    are_peer_nodes_changed: bool,
    wants_direct_return: bool,
}

impl<'a> Index<'a> {
    pub fn new(options: &'a Options, mut engine: Engine, shared: &Shared) -> Result<Self> {
        engine.observe(NodePortFilter::localhost(&options.proxy));
        Ok(Self {
            engine,
            amender: Amender::adopt(options)?,
            followers: Followers::start(options, shared.clone())?,
            unobserved: VecDeque::new(),
            node_addresses: Vec::new(),
            has_listed: false,
            is_dirty: true,
            is_node_changed: false,
            is_policy_changed: false,
            are_peer_nodes_changed: false,
            wants_direct_return: false,
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Not for events: those go through [`Self::observe`].
    pub fn engine_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// Policy is observed at once. After the first lists, Services wait for [`Self::observe_waiting`].
    pub fn take(&mut self, Turn { policy, services, completes_lists, .. }: Turn) {
        self.is_dirty = true;
        self.followers.queued();
        policy.into_iter().for_each(|event| self.observe(event));
        if !self.has_listed {
            services.into_iter().for_each(|event| self.observe(event));
        } else if !services.is_empty() {
            self.unobserved = services.into();
        }
        self.has_listed |= completes_lists;
    }

    pub fn observe_waiting(&mut self, most: usize) {
        for _ in 0..most {
            let Some(event) = self.unobserved.pop_front() else { break };
            self.observe(event);
        }
        if self.unobserved.is_empty() {
            // Frees the memory of a large list.
            self.unobserved = VecDeque::new();
        }
    }

    pub fn observe(&mut self, mut event: Event) {
        self.amender.amend(&mut event);
        self.is_policy_changed |= self.bears_on_local_policy(&event);
        match &event {
            Event::Node(node) => self.follow_node(node.as_ref()),
            Event::PeerNode(..) => self.are_peer_nodes_changed = true,
            Event::Service(_, Some(it)) => {
                self.wants_direct_return |= it.balancing().forwarding == Some(Forwarding::Dsr)
            }
            _ => {}
        }
        self.followers.observe(event, &mut self.engine);
    }

    fn bears_on_local_policy(&self, event: &Event) -> bool {
        match event {
            Event::Pod(name, pod) => pod.iter().chain(self.engine.pod(name)).any(|pod| pod.uid.is_some()),
            _ => matches!(event, Event::Namespace(..) | Event::NetworkPolicy(..) | Event::ClusterPolicy(..)),
        }
    }

    fn follow_node(&mut self, node: Option<&Node>) {
        self.node_addresses = node.map(|node| node.addresses.clone()).unwrap_or_default();
        self.is_node_changed = true;
        // Losing the Node must not open NodePorts on every address.
        if node.is_some() {
            let again = self.amender.node_ports.set_node_addresses(&self.node_addresses);
            self.observe_all(again);
        }
    }

    /// For events that come from the node, and not through the queue.
    pub fn observe_all(&mut self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            self.is_dirty = true;
            self.observe(event);
        }
    }

    /// Gives a starting pod the addresses of its sandbox.
    pub fn admit(&mut self, veth: InterfaceIndex, sandbox: &Sandbox) -> io::Result<()> {
        if self.amender.sandboxes.has(veth, sandbox) {
            return Ok(());
        }
        self.is_dirty = true;
        let restored = self.amender.sandboxes.forget(&sandbox.pod(), &self.engine);
        self.observe_all(restored);
        self.amender.sandboxes.admit(veth, sandbox)?;
        let again = self.engine.pod(&sandbox.pod()).map(|pod| Event::Pod(sandbox.pod(), Some(pod.clone())));
        self.observe_all(again);
        Ok(())
    }

    /// Forgets the sandboxes whose veths have gone.
    pub fn prune_sandboxes(&mut self, topology: &Topology, past: &Past) {
        for pod in self.amender.sandboxes.prune(topology, past) {
            self.is_dirty = true;
            let restored = self.amender.sandboxes.forget(&pod, &self.engine);
            self.observe_all(restored);
        }
    }

    /// Follows each part of a sync.
    pub fn planned(&mut self) {
        self.followers.planned(&mut self.engine);
    }

    /// Follows the last part.
    pub fn synced(&mut self, report: &SyncReport, topology: &Topology, has_succeeded: bool) {
        self.followers.synced(&mut self.engine, report, topology, has_succeeded);
    }

    pub fn sandbox_problems(&self) -> impl Iterator<Item = String> {
        self.amender.sandboxes.problems()
    }

    /// The addresses that NodePorts answer on. A family that is not restricted has its wildcard address here.
    pub fn node_port_addresses(&self) -> BTreeSet<IpAddr> {
        self.amender.node_ports.listen_addresses()
    }

    pub fn node_addresses(&self) -> &[IpAddr] {
        &self.node_addresses
    }

    pub fn has_listed(&self) -> bool {
        self.has_listed
    }

    pub fn has_unobserved(&self) -> bool {
        !self.unobserved.is_empty()
    }

    /// Whether there are changes that no sync has begun on.
    pub fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    pub fn set_dirty(&mut self) {
        self.is_dirty = true;
    }

    pub fn take_dirty(&mut self) -> bool {
        mem::take(&mut self.is_dirty)
    }

    pub fn take_node_change(&mut self) -> bool {
        mem::take(&mut self.is_node_changed)
    }

    pub fn take_peer_node_change(&mut self) -> bool {
        mem::take(&mut self.are_peer_nodes_changed)
    }

    /// Whether any Service has asked for it.
    pub fn wants_direct_return(&self) -> bool {
        self.wants_direct_return
    }

    /// Whether anything that bears on a local pod's policy has been observed since the last call.
    pub fn take_policy_change(&mut self) -> bool {
        mem::take(&mut self.is_policy_changed)
    }
}
