//! Services, their slices, and the node.

use tidegate_common::{Interface, InterfaceIndex};
use tidegate_core::model::*;

use super::{Generator, NODE, OTHER_ADDRESSES, POD_ADDRESSES, SERVICE_ADDRESSES, ZONES};

const NAMESPACES: [&str; 6] = ["a", "a", "a", "a", "a", "b"];
const SERVICES: [&str; 2] = ["web", "db"];
const NODES: [&str; 4] = [NODE, NODE, "there", ""];

impl Generator {
    pub(super) fn service_event(&mut self) -> Event {
        match self.rng.u8(..100) {
            0..30 => {
                let name = self.name(&NAMESPACES, &SERVICES);
                Event::Service(name.clone(), self.maybe(88, |it| it.service(&name)))
            }
            30..85 => {
                let name = self.name(&NAMESPACES, &["s1", "s2", "s3", "s4"]);
                Event::EndpointSlice(name.clone(), self.maybe(90, |it| it.slice(&name)))
            }
            85..94 => Event::Node(self.maybe(85, |it| Node {
                zone: it.maybe(85, |it| it.text(&ZONES)),
                pod_ranges: it.list(&[0, 1, 2], Self::block),
                ..Node::default()
            })),
            94..97 => Event::NodeAddress(self.any_address(&OTHER_ADDRESSES[..2]), self.chance(70)),
            _ => {
                let interface = Interface { mac: [self.rng.u8(..2); 6], ..Interface::default() };
                Event::Interface(InterfaceIndex { id: self.rng.u32(..3) }, self.maybe(70, |_| interface))
            }
        }
    }

    fn service(&mut self, name: &Name) -> Service {
        let families = self.families();
        let policies = [TrafficPolicy::Cluster, TrafficPolicy::Cluster, TrafficPolicy::Local];
        let new = Service {
            created: self.rng.i64(0..3),
            cluster_ips: families
                .iter()
                .map(|family| self.address(&SERVICE_ADDRESSES[..3], *family))
                .collect(),
            families,
            external_ips: self.list(&[0, 0, 1, 2], |it| it.any_address(&SERVICE_ADDRESSES)),
            load_balancer_ips: self.list(&[0, 1, 2], |it| it.any_address(&SERVICE_ADDRESSES[2..])),
            source_ranges: self.list(&[0, 1, 2, 3], Self::block),
            ports: self.service_ports(),
            internal_policy: self.pick(&policies),
            external_policy: self.pick(&policies[1..]),
            affinity_seconds: self.pick(&[None, None, Some(60), Some(10_800)]),
            health_check_node_port: None,
            maglev: None,
        };
        match (self.cluster.services.get(name).cloned(), self.rng.u8(..7)) {
            (Some(old), 0) => Service { internal_policy: new.internal_policy, ..old },
            (Some(old), 1) => Service { external_policy: new.external_policy, ..old },
            (Some(old), 2) => Service { source_ranges: new.source_ranges, ..old },
            (Some(old), 3) => Service { ports: new.ports, ..old },
            _ => new,
        }
    }

    /// The API server lets no two ports of a Service share a number and a protocol.
    fn service_ports(&mut self) -> Vec<ServicePort> {
        let mut ports: Vec<ServicePort> = Vec::new();
        for NamedPort { name, protocol, .. } in self.named_ports() {
            let port = self.pick(&[80, 80, 53]);
            let node_port = self.maybe(50, |_| 30_000 + port);
            if !ports.iter().any(|other| other.protocol == protocol && other.port == port) {
                ports.push(ServicePort { name, protocol, port, node_port });
            }
        }
        ports
    }

    fn slice(&mut self, name: &Name) -> EndpointSlice {
        let hinted = self.chance(50);
        if let Some(mut slice) = self.cluster.slices.get(name).cloned()
            && let Some(first) = slice.endpoints.first()
            && self.chance(60)
        {
            let (family, hinted) = (Family::of(first.address), first.hints.is_some());
            slice.endpoints.retain(|_| self.chance(75));
            slice.endpoints.extend(self.list(&[0, 1, 1, 2], |it| it.endpoint(family, hinted)));
            return slice;
        }
        let service = self.text(&SERVICES);
        let mut ports = self.named_ports();
        // Most slices have their Service's protocols, or few ports would have backends.
        if let Some(owner) = self.cluster.services.get(&Name::new(&name.namespace, &service)).cloned() {
            for port in &mut ports {
                let declared = owner.ports.iter().find(|declared| declared.name == port.name);
                port.protocol = declared.filter(|_| self.chance(90)).map_or(port.protocol, |it| it.protocol);
            }
        }
        let family = self.pick(&Family::ALL);
        EndpointSlice {
            service,
            ports,
            endpoints: self.list(&[0, 1, 2, 3, 4, 6], |it| it.endpoint(family, hinted)),
            trigger: None,
        }
    }

    fn endpoint(&mut self, family: Family, hinted: bool) -> Endpoint {
        let terminating = self.chance(25);
        let serving = self.chance(85);
        let hints = self.maybe(if hinted { 95 } else { 5 }, |it| Hints {
            zones: it.list(&[0, 1, 1, 1, 1, 1, 2], |it| it.text(&ZONES)),
            nodes: it.list(&[0, 1, 1], |it| it.text(&NODES[1..3])),
        });
        Endpoint {
            address: self.address(&[POD_ADDRESSES, OTHER_ADDRESSES].concat(), family),
            // `publishNotReadyAddresses` makes an endpoint ready whatever else it is.
            ready: (serving && !terminating) || self.chance(8),
            serving,
            terminating,
            node: self.text(&NODES),
            hints: hints.map(Box::new),
        }
    }
}
