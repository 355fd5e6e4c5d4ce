//! Copies the pods and policies that a question or a change involves into another index.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::NetworkKey;

use super::Index;
use crate::model::{Direction, Event, Name, Peer, Pod, PolicyKind, Rule, Selector, Text};
use crate::policy::pods::addresses;
use crate::policy::policies::{Spec, Stored};
use crate::policy::rule::{port_names, resolve_port_names, selects};
use crate::trie::host_key;

type Chosen<'a> = BTreeMap<(PolicyKind, &'a Name), &'a Spec>;

impl Index {
    /// Copies the pods and the policies that select them, but not those policies' other peers.
    pub(crate) fn copy_pods<'a>(&self, names: impl IntoIterator<Item = &'a Name>, to: &mut Self) {
        let pods =
            self.with_rivals(names.into_iter().filter_map(|name| self.pods.get(name)).flat_map(addresses));
        let policies = pods.iter().flat_map(|name| self.policies_of(name)).map(chosen).collect();
        self.copy(&pods, policies, to);
    }

    pub(crate) fn copy_namespaces<'a>(&self, names: impl IntoIterator<Item = &'a Text>, to: &mut Self) {
        let mut policies = Chosen::new();
        for name in names {
            self.copy_namespace(name, to);
            policies.extend(self.policies.reaching(name).map(chosen));
        }
        self.copy(&BTreeSet::new(), policies, to);
        self.copy_nodes(to);
    }

    /// Copies the local pods, each policy that selects one before or after the change, and those policies' peers.
    pub(crate) fn copy_for_change(&self, change: &[Event], to: &mut Self) {
        let (mut policies, mut new_specs) = (Chosen::new(), Vec::new());
        let (mut changed_addresses, mut pods, mut namespaces) =
            (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for event in change {
            match event {
                Event::Pod(name, new) => {
                    changed_addresses.extend(self.pods.get(name).into_iter().chain(new).flat_map(addresses));
                    pods.insert(name.clone());
                }
                Event::PodAddress(address, _) => changed_addresses.push(host_key(*address)),
                Event::Namespace(name, _) => {
                    changed_addresses.extend(self.pods.in_namespace(name).flat_map(addresses));
                    namespaces.insert(name.clone());
                }
                Event::NetworkPolicy(name, new) => {
                    policies.extend(self.policies.get(PolicyKind::NetworkPolicy, name).map(chosen));
                    new_specs.extend(new.clone().map(|new| (name.namespace.clone(), Spec::from(new))));
                }
                Event::ClusterPolicy(kind, name, new) => {
                    policies.extend(self.policies.get(*kind, &Name::new("", name)).map(chosen));
                    new_specs.extend(new.clone().map(|new| (Text::default(), Spec::from(new))));
                }
                _ => {}
            }
        }
        pods.extend(self.with_rivals(changed_addresses));
        // Any policy that reaches these namespaces may come to select a local pod.
        namespaces.extend(pods.iter().map(|pod| pod.namespace.clone()));
        policies
            .extend(namespaces.iter().flat_map(|namespace| self.policies.reaching(namespace)).map(chosen));
        namespaces.iter().for_each(|namespace| self.copy_namespace(namespace, to));
        let local = self.with_rivals(self.routes.keys().copied());
        policies.extend(local.iter().flat_map(|name| self.policies_of(name)).map(chosen));

        let specs = policies.iter().map(|((_, name), spec)| (&name.namespace, *spec));
        let mut peers =
            self.peers_of(specs.chain(new_specs.iter().map(|(namespace, spec)| (namespace, spec))));
        peers.extend(pods.iter().filter_map(|name| self.pods.get(name)).flat_map(addresses));
        pods.extend(self.with_rivals(peers).into_iter().chain(local));
        self.copy(&pods, policies, to);
        self.copy_nodes(to);
        for (address, &veth) in &self.routes {
            to.set_route(address.data.address.ip(), Some(veth));
        }
    }

    fn copy(&self, pods: &BTreeSet<Name>, policies: Chosen, to: &mut Self) {
        for namespace in BTreeSet::from_iter(pods.iter().map(|pod| &pod.namespace)) {
            self.copy_namespace(namespace, to);
        }
        pods.iter().for_each(|name| to.set_pod(name.clone(), self.pods.get(name).cloned()));
        // The order of their creation decides which of two rules a verdict names.
        let mut policies = Vec::from_iter(policies);
        policies.sort_by_key(|((kind, name), _)| self.policies.get(*kind, name).map(|policy| policy.serial));
        let has_node_peer = |(_, spec): &(_, &Spec)| {
            rules(spec).flat_map(|(_, rule)| rule.peers.iter().flatten()).any(|it| it.nodes().is_some())
        };
        if policies.iter().any(has_node_peer) {
            self.copy_nodes(to);
        }
        for ((kind, name), spec) in policies {
            to.set_policy(kind, name.clone(), Some(spec.clone()));
        }
    }

    fn copy_nodes(&self, to: &mut Self) {
        self.nodes.all().for_each(|(name, node)| to.set_node(name.clone(), Some(node.clone())));
    }

    fn copy_namespace(&self, name: &Text, to: &mut Self) {
        to.set_namespace(name.clone(), self.namespaces.get(name).cloned());
    }

    /// The pods that claim these addresses and, transitively, the pods that claim those pods' other addresses.
    fn with_rivals(&self, start: impl IntoIterator<Item = NetworkKey>) -> BTreeSet<Name> {
        let (mut pending, mut found) = (Vec::from_iter(start), BTreeSet::new());
        while let Some(address) = pending.pop() {
            for claim in self.pods.claims(&address) {
                if found.insert(claim.name.clone()) {
                    pending.extend(addresses(&claim.pod));
                }
            }
        }
        found
    }

    fn policies_of(&self, name: &Name) -> impl Iterator<Item = &Stored> {
        self.pods.get(name).into_iter().flat_map(|pod| self.selecting(name, pod, |_| true))
    }

    /// The addresses of the pods that a rule matches by a selector or a port name.
    fn peers_of<'a>(&self, specs: impl Iterator<Item = (&'a Text, &'a Spec)>) -> Vec<NetworkKey> {
        let (mut at_home, mut across, mut naming) =
            (BTreeMap::<_, Vec<&Selector>>::new(), Vec::new(), Vec::new());
        for (home, (direction, rule)) in specs.flat_map(|(home, spec)| rules(spec).map(move |it| (home, it)))
        {
            if direction == Direction::Egress && port_names(rule).next().is_some() {
                naming.push(rule);
            }
            for peer in rule.peers.iter().flatten() {
                match peer {
                    Peer::Pods { namespaces: None, pods } => at_home.entry(home).or_default().push(pods),
                    Peer::Pods { namespaces: Some(namespaces), pods } => across.push((namespaces, pods)),
                    _ => {}
                }
            }
        }
        let mut found = Vec::new();
        for namespace in self.pods.namespaces() {
            let (labels, mut selectors) =
                (self.namespace_labels(namespace), at_home.remove(namespace).unwrap_or_default());
            selectors
                .extend(across.iter().filter(|(namespaces, _)| selects(namespaces, &labels)).map(|it| it.1));
            let is_peer = |pod: &&Pod| {
                selectors.iter().any(|selector| selects(selector, &pod.labels))
                    || naming.iter().any(|rule| !resolve_port_names(rule, pod).is_empty())
            };
            let pods = self.pods.in_namespace(namespace).take_while(|_| selectors.len() + naming.len() > 0);
            found.extend(pods.filter(is_peer).flat_map(addresses));
        }
        found
    }
}

fn chosen(policy: &Stored) -> ((PolicyKind, &Name), &Spec) {
    ((policy.kind, &policy.name), &policy.spec)
}

fn rules(spec: &Spec) -> impl Iterator<Item = (Direction, &Rule)> {
    Direction::ALL
        .into_iter()
        .flat_map(|direction| spec.matchers(direction).map(move |rule| (direction, rule)))
}
