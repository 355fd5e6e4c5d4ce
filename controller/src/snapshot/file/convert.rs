//! Between the model and the snapshot's records. Every field is named, so that one which the model gains
//! is a compile error here.

use tidegate_core::model::{self, Event, Name, Text, TrafficPolicy};
use tidegate_core::{Algorithm, Balancing, Forwarding};

use super::format::{Endpoint, Family, Node, Port, Protocol, Record, Service, Slice};

impl Record {
    /// `None` for a removal, and for the kinds that a snapshot leaves out. `node` is this node's name.
    pub fn of(event: Event, node: &str) -> Option<Self> {
        match event {
            Event::Node(Some(model::Node { zone, addresses, pod_ranges, leaving: _ })) => {
                Some(Self::Node(Node { zone: zone.map(Into::into), addresses, pod_ranges }))
            }
            Event::Service(name, Some(service)) => Some(Self::Service(Service::of(name, service))),
            Event::EndpointSlice(name, Some(slice)) => Some(Self::Slice(Slice::of(name, slice, node))),
            _ => None,
        }
    }

    pub fn line(&self) -> Box<str> {
        serde_json::to_string(self).expect("a record has no map, so it always encodes").into()
    }

    pub(super) fn into_event(self, node: &str) -> Event {
        match self {
            Self::Node(Node { zone, addresses, pod_ranges }) => {
                let zone = zone.map(Into::into);
                Event::Node(Some(model::Node { zone, addresses, pod_ranges, leaving: false }))
            }
            Self::Service(service) => service.into_event(),
            Self::Slice(slice) => slice.into_event(&node.into()),
        }
    }
}

impl Service {
    fn of(name: Name, mut service: model::Service) -> Self {
        let balancing = service.balancing();
        service.set_balancing(Balancing::default());
        let model::Service {
            created,
            families,
            cluster_ips,
            external_ips,
            load_balancer_ips,
            source_ranges,
            ports,
            internal_policy,
            external_policy,
            affinity_seconds,
            maglev,
            // Only a running agent answers there.
            health_check_node_port: _,
        } = service;
        let family = |family| if family == model::Family::V4 { Family::IPv4 } else { Family::IPv6 };
        let port = |model::ServicePort { name, protocol, port, node_port }| Port {
            name: name.into(),
            protocol: protocol.into(),
            port,
            node_port,
        };
        Self {
            namespace: name.namespace.into(),
            name: name.name.into(),
            created,
            families: families.into_iter().map(family).collect(),
            cluster_ips,
            ports: ports.into_iter().map(port).collect(),
            external_ips,
            load_balancer_ips,
            source_ranges,
            internal_local: internal_policy == TrafficPolicy::Local,
            external_local: external_policy == TrafficPolicy::Local,
            affinity_seconds,
            maglev,
            algorithm: balancing.algorithm.map_or("", Algorithm::as_str).into(),
            forwarding: balancing.forwarding.map_or("", Forwarding::as_str).into(),
        }
    }

    fn into_event(self) -> Event {
        let family = |family| match family {
            Family::IPv4 => model::Family::V4,
            Family::IPv6 => model::Family::V6,
        };
        let port = |Port { name, protocol, port, node_port }| model::ServicePort {
            name: name.into(),
            protocol: protocol.into(),
            port,
            node_port,
        };
        let policy = |is_local| if is_local { TrafficPolicy::Local } else { TrafficPolicy::Cluster };
        let mut service = model::Service {
            created: self.created,
            families: self.families.into_iter().map(family).collect(),
            cluster_ips: self.cluster_ips,
            external_ips: self.external_ips,
            load_balancer_ips: self.load_balancer_ips,
            source_ranges: self.source_ranges,
            ports: self.ports.into_iter().map(port).collect(),
            internal_policy: policy(self.internal_local),
            external_policy: policy(self.external_local),
            affinity_seconds: self.affinity_seconds,
            health_check_node_port: None,
            maglev: self.maglev,
        };
        service.set_balancing(Balancing::new(
            Algorithm::ALL.iter().copied().find(|it| it.as_str() == self.algorithm),
            Forwarding::ALL.iter().copied().find(|it| it.as_str() == self.forwarding),
        ));
        Event::Service(Name::new(&self.namespace, &self.name), Some(service))
    }
}

impl Slice {
    fn of(name: Name, slice: model::EndpointSlice, own_node: &str) -> Self {
        let model::EndpointSlice { service, ports, endpoints, trigger: _ } = slice;
        let port = |model::NamedPort { name, protocol, port }| Port {
            name: name.into(),
            protocol: protocol.into(),
            port,
            node_port: None,
        };
        let endpoint = |model::Endpoint { address, ready, serving, terminating, node, hints }| {
            let model::Hints { zones, nodes } = hints.map(|hints| *hints).unwrap_or_default();
            Endpoint {
                ip: address,
                local: node == own_node,
                unready: !ready,
                not_serving: !serving,
                terminating,
                for_zones: each_into(zones),
                for_nodes: each_into(nodes),
            }
        };
        Self {
            namespace: name.namespace.into(),
            name: name.name.into(),
            service: service.into(),
            ports: ports.into_iter().map(port).collect(),
            endpoints: endpoints.into_iter().map(endpoint).collect(),
        }
    }

    fn into_event(self, own_node: &Text) -> Event {
        let port = |Port { name, protocol, port, .. }| model::NamedPort {
            name: name.into(),
            protocol: protocol.into(),
            port,
        };
        let endpoint = |endpoint: Endpoint| {
            let hints =
                model::Hints { zones: each_into(endpoint.for_zones), nodes: each_into(endpoint.for_nodes) };
            model::Endpoint {
                address: endpoint.ip,
                ready: !endpoint.unready,
                serving: !endpoint.not_serving,
                terminating: endpoint.terminating,
                node: if endpoint.local { own_node.clone() } else { Text::default() },
                hints: (hints != model::Hints::default()).then(|| Box::new(hints)),
            }
        };
        let slice = model::EndpointSlice {
            service: self.service.into(),
            ports: self.ports.into_iter().map(port).collect(),
            endpoints: self.endpoints.into_iter().map(endpoint).collect(),
            trigger: None,
        };
        Event::EndpointSlice(Name::new(&self.namespace, &self.name), Some(slice))
    }
}

fn each_into<T>(texts: Vec<impl Into<T>>) -> Vec<T> {
    texts.into_iter().map(Into::into).collect()
}

impl From<model::Protocol> for Protocol {
    fn from(protocol: model::Protocol) -> Self {
        match protocol {
            model::Protocol::Tcp => Self::Tcp,
            model::Protocol::Udp => Self::Udp,
            model::Protocol::Sctp => Self::Sctp,
        }
    }
}

impl From<Protocol> for model::Protocol {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::Tcp,
            Protocol::Udp => Self::Udp,
            Protocol::Sctp => Self::Sctp,
        }
    }
}
