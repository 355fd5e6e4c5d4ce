//! Which endpoints a backend set gets, by kube-proxy's rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use tidegate_common::{Backend, BackendSet, Member};

use super::frontend::SetKey;
use crate::model::{Endpoint, EndpointSlice, Hints, Text, TrafficPolicy};

/// Where this node is.
#[derive(Clone, Copy)]
pub(super) struct Location<'a> {
    pub node: &'a Text,
    pub zone: Option<&'a Text>,
}

/// What a set should hold. The members that are not draining get the slots.
pub(super) struct Selection {
    pub set: BackendSet,
    pub members: BTreeMap<Backend, Member>,
}

pub(super) fn select<'a>(
    slices: impl Iterator<Item = &'a EndpointSlice>,
    key: &SetKey,
    here: Location,
) -> Selection {
    let mut endpoints = distinct_endpoints(slices, key, here);
    let any_usable = endpoints.values().any(|endpoint| endpoint.ready || is_last_resort(endpoint));
    let hint = match key.scope {
        TrafficPolicy::Cluster => usable_hint(&endpoints, here),
        TrafficPolicy::Local => {
            endpoints.retain(|_, endpoint| here.hosts(endpoint));
            None
        }
    };
    let any_ready = endpoints.values().any(|endpoint| endpoint.ready);
    let gets_slot = |endpoint: &Endpoint| match any_ready {
        true => endpoint.ready && hint.is_none_or(|hint| hint.favours(endpoint)),
        false => is_last_resort(endpoint),
    };

    let members: BTreeMap<_, _> = (endpoints.into_iter())
        .filter(|(_, endpoint)| endpoint.serving || gets_slot(endpoint))
        .map(|(backend, endpoint)| (backend, Member { draining: u32::from(!gets_slot(endpoint)) }))
        .collect();
    let count = members.values().filter(|member| member.draining == 0).count() as u32;
    let drop_when_empty = u8::from(count == 0 && any_usable);
    Selection { set: BackendSet { count, drop_when_empty, family: key.family as u8, _pad: [0; 2] }, members }
}

/// The backends that get a slot on some node, each with its own node. Hints are left out.
pub(super) fn select_anywhere<'a>(
    slices: impl Iterator<Item = &'a EndpointSlice>,
    key: &SetKey,
) -> Vec<(SocketAddr, Text)> {
    let endpoints = distinct_endpoints(slices, key, Location { node: &Text::default(), zone: None });
    let set_of = |endpoint: &'a Endpoint| (key.scope == TrafficPolicy::Local).then_some(&endpoint.node);
    let with_ready = BTreeSet::from_iter(endpoints.values().filter(|it| it.ready).map(|it| set_of(it)));
    let gets_slot = |it: &'a Endpoint| it.ready || is_last_resort(it) && !with_ready.contains(&set_of(it));
    let chosen = endpoints.into_iter().filter(|(_, endpoint)| gets_slot(endpoint));
    chosen
        .map(|(backend, it)| ((backend.address.ip(), backend.port.number).into(), it.node.clone()))
        .collect()
}

impl Location<'_> {
    fn hosts(self, endpoint: &Endpoint) -> bool {
        !endpoint.node.is_empty() && endpoint.node == *self.node
    }
}

fn is_last_resort(endpoint: &Endpoint) -> bool {
    endpoint.serving && endpoint.terminating
}

/// If slices list an endpoint twice, prefers the copy that is not terminating, then the healthier, then the local one,
/// then the first.
fn distinct_endpoints<'a>(
    slices: impl Iterator<Item = &'a EndpointSlice>,
    key: &SetKey,
    here: Location,
) -> BTreeMap<Backend, &'a Endpoint> {
    let merit = |copy: &Endpoint| (!copy.terminating, copy.ready, copy.serving, here.hosts(copy));
    let mut endpoints = BTreeMap::new();
    for slice in slices {
        for port in
            slice.ports.iter().filter(|port| port.name == key.port_name && port.protocol == key.protocol)
        {
            for endpoint in &slice.endpoints {
                let backend = Backend::new(endpoint.address.into(), port.port.into());
                if backend.address.family() == key.family {
                    let best = endpoints.entry(backend).or_insert(endpoint);
                    if merit(endpoint) > merit(best) {
                        *best = endpoint;
                    }
                }
            }
        }
    }
    endpoints
}

/// One kind of hint, and the name that stands for this node in it.
#[derive(Clone, Copy)]
struct Hint<'a> {
    list: fn(&Hints) -> &[Text],
    ours: &'a Text,
}

impl Hint<'_> {
    fn names(self, endpoint: &Endpoint) -> &[Text] {
        endpoint.hints.as_deref().map_or(&[], self.list)
    }

    fn favours(self, endpoint: &Endpoint) -> bool {
        self.names(endpoint).contains(self.ours)
    }
}

/// A kind of hint applies only if every ready endpoint has it and some name this node.
fn usable_hint<'a>(endpoints: &BTreeMap<Backend, &Endpoint>, here: Location<'a>) -> Option<Hint<'a>> {
    let ready = || endpoints.values().filter(|endpoint| endpoint.ready);
    let by_node = Hint { list: |hints| &hints.nodes, ours: here.node };
    let by_zone = here.zone.map(|zone| Hint { list: |hints| &hints.zones, ours: zone });
    [by_node].into_iter().chain(by_zone).find(|hint| {
        ready().all(|endpoint| !hint.names(endpoint).is_empty())
            && ready().any(|endpoint| hint.favours(endpoint))
    })
}
