//! The ways by which a connection reaches a target, and the client that the target's policy sees on each.

use std::net::IpAddr;

use tidegate_core::Engine;
use tidegate_core::model::{Direction, Text};

use crate::passage::{Gateway, Passage};
use crate::question::Question;
use crate::route::{Host, Route, Target};

pub struct Way {
    /// As the target's policy sees it.
    pub client: Host,
    /// The node that takes a Service's connection, if that is known.
    pub(crate) via: Option<Text>,
    pub(crate) source: Source,
}

/// Where the address of a way's client comes from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Client,
    /// This node's route to the backend.
    Routed,
    /// A node's first address.
    Guessed,
    MadeUp,
}

impl Gateway {
    fn masquerade(&self, routed: Option<IpAddr>, via: Option<Text>) -> Way {
        let (address, source) = match routed.filter(|_| self.is_here) {
            Some(address) => (address, Source::Routed),
            None if self.is_made_up => (self.address, Source::MadeUp),
            None => (self.address, Source::Guessed),
        };
        Way { client: Host { address, pod: None }, via, source }
    }
}

impl Route {
    /// Takes the running agent's own SNAT source towards each backend.
    pub fn learn_sources(&mut self, towards: impl Fn(IpAddr) -> Option<IpAddr>) {
        if self.passage.masquerades && self.passage.entries.iter().any(|entry| entry.is_here) {
            self.targets.iter_mut().for_each(|target| target.snat_source = towards(target.host.address));
        }
    }

    /// At least one. On the node that takes the connection, SNAT comes after ingress policy.
    pub fn ways<'a>(&'a self, target: &'a Target) -> impl Iterator<Item = Way> + 'a {
        let Passage { entries, is_local, masquerades, is_relayed, exits } = &self.passage;
        let is_hairpin = target.host.address == self.source.address;
        let keeps_source =
            !masquerades || *is_local || target.host.pod.is_none() || is_hairpin && !is_relayed;
        let is_home = |entry: &Gateway| entry.node.is_some() && entry.node == target.node;
        // A running agent knows its own pods.
        let may_be_home = |entry: &Gateway| {
            is_home(entry) || entry.node.is_none() || target.node.is_none() && !entry.is_here
        };
        let is_direct = keeps_source || entries.is_empty() || entries.iter().any(may_be_home);
        let via = match &entries[..] {
            [only] => only.node.clone(),
            _ => target.node.clone().filter(|_| *is_local || !keeps_source),
        };

        let own = Way { client: self.source.clone(), via: via.clone(), source: Source::Client };
        let by_cni = exits.iter().map(move |exit| exit.masquerade(None, via.clone()));
        let others = entries.iter().filter(move |entry| !keeps_source && !is_home(entry));
        (is_direct.then(|| [own].into_iter().chain(by_cni)).into_iter().flatten())
            .chain(others.map(|entry| entry.masquerade(target.snat_source, entry.node.clone())))
    }

    /// The address and port that leave the client's node.
    pub(crate) fn first_hop(&self, target: &Target) -> (IpAddr, u16) {
        if self.passage.is_relayed {
            (self.destination, self.port)
        } else {
            (target.host.address, target.port)
        }
    }

    /// Whether the connection is from the target's own node, which the programs let in before any lookup.
    pub fn is_from_node(&self, target: &Target, way: &Way) -> bool {
        target.is_on_clients_node && way.source == Source::Client && !self.passage.is_relayed
    }

    /// What to ask the tables at the client, or why policy does not apply there.
    pub(crate) fn egress(&self, engine: &Engine, target: &Target) -> Result<Question, &'static str> {
        self.egress_to(engine, self.first_hop(target))
    }

    pub(crate) fn egress_to(&self, engine: &Engine, server: (IpAddr, u16)) -> Result<Question, &'static str> {
        self.question(engine, &self.source, Direction::Egress, server)
    }

    /// The same at the target.
    pub(crate) fn ingress(
        &self,
        engine: &Engine,
        target: &Target,
        way: &Way,
    ) -> Result<Question, &'static str> {
        let asked =
            self.question(engine, &target.host, Direction::Ingress, (way.client.address, target.port))?;
        if self.is_from_node(target, way) { Err("a node can always reach its own pods") } else { Ok(asked) }
    }

    fn question(
        &self,
        engine: &Engine,
        at: &Host,
        direction: Direction,
        (peer, port): (IpAddr, u16),
    ) -> Result<Question, &'static str> {
        let pod = at.pod.as_ref().ok_or("not a pod")?;
        let interface = engine.veth_of(pod).ok_or("a hostNetwork pod is never isolated")?;
        // Only by way of a Service does such a packet leave the pod.
        if at.address == peer && self.service.is_none() {
            return Err("a pod can always reach itself");
        }
        let connection =
            tidegate_core::Question { interface, direction, peer, protocol: self.protocol as u8, port };
        Ok(Question { connection, names: self.domains.names.clone() })
    }
}
