//! Limits on what one tenant may take of a node, and the messages for objects that exceed them.

use std::fmt;

use tidegate_common::maps;

use crate::model::Name;
use crate::{MapId, Tables};

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quotas {
    /// Map entries for one Service.
    pub service_entries: usize,
    /// Map entries for the Services of one namespace.
    pub namespace_service_entries: usize,
    /// Map entries for the NetworkPolicies of one namespace.
    pub namespace_policy_entries: usize,
    /// Steps to compile the NetworkPolicies of one namespace.
    pub namespace_policy_work: usize,
    capacities: [usize; MapId::ALL.len()],
    /// The entries that the maps held when the quotas were set.
    found: [usize; MapId::ALL.len()],
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            service_entries: 1 << 17,
            namespace_service_entries: maps::BACKEND_SLOTS.capacity + maps::FRONTENDS.capacity,
            namespace_policy_entries: 1 << 17,
            namespace_policy_work: 1 << 22,
            capacities: MapId::ALL.map(MapId::default_capacity),
            found: Default::default(),
        }
    }
}

impl Quotas {
    pub fn capacity(&self, map: MapId) -> usize {
        self.capacities[map as usize]
    }

    /// Sets the size of a map, which all namespaces share.
    pub fn set_capacity(&mut self, map: MapId, entries: usize) {
        self.capacities[map as usize] = entries;
    }

    pub(crate) fn beside(self, tables: &Tables) -> Self {
        Self { found: MapId::ALL.map(|map| tables.len(map)), ..self }
    }

    /// How many entries tenants may fill. The rest is a reserve, because a change is written before what it replaces is
    /// deleted. If the map is already fuller at the start, nothing is evicted to regain the reserve.
    pub(crate) fn room(&self, map: MapId) -> usize {
        let (capacity, found) = (self.capacity(map), self.found[map as usize]);
        match map {
            // One commit may replace every rule, and pods are peers too.
            MapId::PolicyRules | MapId::PolicyPeers => found.clamp(capacity / 2, capacity),
            // No reserve is needed: a Service is served at random until its table is written.
            MapId::MaglevRows => capacity,
            _ if found > capacity - capacity / 8 => capacity,
            _ => capacity - capacity / 8,
        }
    }
}

/// The kind of thing that a quota refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Refused {
    /// The Service has no frontend on this node.
    Service,
    /// The Service is served at random.
    MaglevTable,
    /// The policy isolates its pods, and allows nothing.
    NetworkPolicy,
}

impl Refused {
    pub const ALL: &[Self] = &[Self::Service, Self::MaglevTable, Self::NetworkPolicy];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Service => "service",
            Self::MaglevTable => "maglev_table",
            Self::NetworkPolicy => "network_policy",
        }
    }
}

/// A refused object. It displays as a sentence that ends with the flag that raises the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal<'a> {
    pub(crate) what: Refused,
    pub object: &'a Name,
    pub(crate) cause: &'a Cause,
}

/// The limit that an object exceeds. [`Refusal`]'s message explains each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    ServiceEntries { needed: usize, quota: usize },
    ServiceWork { needed: usize, quota: usize },
    NamespaceServices { quota: usize },
    PolicyEntries { needed: usize, quota: usize },
    PolicyWork { needed: usize, quota: usize },
    SplitPeers { entries: usize, limit: usize },
    NoRoom(MapId),
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, namespace) = (self.object, &self.object.namespace);
        match self.what {
            Refused::Service => write!(f, "Service {name} is not served on this node: "),
            Refused::MaglevTable => write!(f, "Service {name} is served at random, with no Maglev table: "),
            Refused::NetworkPolicy => write!(f, "NetworkPolicy {name} allows nothing on this node: "),
        }?;
        match *self.cause {
            Cause::ServiceEntries { needed, quota } => write!(
                f,
                "it needs up to {needed} map entries, and one Service may take {quota}; list fewer ports or \
                 endpoints, or raise --service-quota"
            ),
            Cause::ServiceWork { needed, quota } => write!(
                f,
                "matching its ports with its slices takes {needed} steps, and one Service may take {quota}; \
                 list fewer ports or endpoints, or raise --service-quota"
            ),
            Cause::NamespaceServices { quota } => write!(
                f,
                "the Services of namespace {namespace} may take {quota} map entries, and the oldest come first; \
                 delete some, or raise --namespace-service-quota"
            ),
            Cause::PolicyEntries { needed, quota } => write!(
                f,
                "the policies of namespace {namespace} need up to {needed} map entries, and may take {quota}; \
                 list fewer ports or peers, or raise --namespace-policy-quota"
            ),
            Cause::PolicyWork { needed, quota } => write!(
                f,
                "the policies of namespace {namespace} take {needed} steps to compile, and may take {quota}; \
                 list fewer rules or selectors, or raise --namespace-policy-work"
            ),
            Cause::SplitPeers { entries, limit } => write!(
                f,
                "the policies of namespace {namespace} and others multiply to {entries} map entries, and may \
                 cause {limit}; merge rules that have the same ports, or raise --namespace-policy-quota"
            ),
            Cause::NoRoom(map) => write!(
                f,
                "{map} is short of room, and namespace {namespace} takes the most of it; raise --map-capacity \
                 {map}=ENTRIES"
            ),
        }
    }
}
