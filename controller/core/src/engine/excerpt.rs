//! Partial copies of an engine, which answer one question without the cost of a full copy.

use super::Engine;
use crate::model::{Event, Name, Node, Text};
use crate::{LocalDetection, Tables};

impl Engine {
    /// An engine with these pods and the policies that select them. No pod is local, and nothing is compiled yet.
    pub fn excerpt_for_pods<'a>(&self, pods: impl IntoIterator<Item = &'a Name>) -> Self {
        let mut excerpt = self.blank(Tables::default());
        self.policy.index.copy_pods(pods, &mut excerpt.policy.index);
        excerpt
    }

    /// An engine with these namespaces, every policy that reaches one, and no pod.
    pub fn excerpt_for_namespaces<'a>(&self, namespaces: impl IntoIterator<Item = &'a Text>) -> Self {
        let mut excerpt = self.blank(Tables::default());
        self.policy.index.copy_namespaces(namespaces, &mut excerpt.policy.index);
        excerpt
    }

    /// An engine with all that `change` can affect. Once that is synced, the change causes the same writes there as
    /// here. If the change affects policy, it also has `peers`, as in [`Self::excerpt_for_pods`].
    pub fn excerpt_for_change<'a>(
        &self,
        change: &[Event],
        peers: impl IntoIterator<Item = &'a Name>,
    ) -> Self {
        let index = &self.services.index;
        let services = index.touched_by(change, change.iter().any(|event| self.touches_every_service(event)));
        // What a change writes depends on the slots and ids that are in use.
        let mut tables = index.entries_of(&services, &self.tables);
        let bears_on_policy = change.iter().any(bears_on_policy);
        if bears_on_policy {
            tables.policy_pods = self.tables.policy_pods.clone();
            tables.policy_peers = self.tables.policy_peers.clone();
            tables.policy_rules = self.tables.policy_rules.clone();
            tables.epoch = self.tables.epoch;
        }
        let mut excerpt = self.blank(tables);
        index.events_of(&services).for_each(|event| excerpt.observe(event));
        for (&index, &interface) in self.tables.interfaces.iter() {
            excerpt.observe(Event::Interface(index, Some(interface)));
        }
        for address in self.tables.node_addresses.keys() {
            excerpt.observe(Event::NodeAddress(address.ip(), true));
        }
        if bears_on_policy {
            self.policy.index.copy_pods(peers, &mut excerpt.policy.index);
            self.policy.index.copy_for_change(change, &mut excerpt.policy.index);
        }
        excerpt
    }

    /// An engine with the same settings and Node, and no other object.
    fn blank(&self, tables: Tables) -> Self {
        let config = self.services.config();
        let mut blank = Self::new(config.clone(), tables);
        blank.set_quotas(self.quotas().clone());
        let (zone, pod_ranges) = (self.services.index.zone().cloned(), config.cluster_cidrs.clone());
        blank.observe(Event::Node(Some(Node { zone, pod_ranges, ..Node::default() })));
        blank
    }

    fn touches_every_service(&self, event: &Event) -> bool {
        let (Event::Node(node), config) = (event, self.services.config()) else { return false };
        let follows_ranges = config.local_detection == LocalDetection::NodeCidr;
        node.as_ref().and_then(|node| node.zone.as_ref()) != self.services.index.zone()
            || node.as_ref().is_some_and(|node| follows_ranges && node.pod_ranges != config.cluster_cidrs)
    }
}

fn bears_on_policy(event: &Event) -> bool {
    use Event::{EndpointSlice, Interface, Node, NodeAddress, Service};
    !matches!(event, Service(..) | EndpointSlice(..) | Node(_) | Interface(..) | NodeAddress(..))
}
