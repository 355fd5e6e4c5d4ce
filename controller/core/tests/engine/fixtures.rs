//! A node to feed with events, and short ways to write them.

use std::net::{IpAddr, Ipv4Addr};

use tidegate_common::{Frontend, InterfaceIndex};
use tidegate_core::model::*;
use tidegate_core::{Config, Decision, Engine, MemoryStore, SyncReport, Tables};

pub const VETH: InterfaceIndex = InterfaceIndex { id: 7 };

pub struct Rig {
    pub engine: Engine,
    pub store: MemoryStore,
    /// The settings that the next restart uses.
    pub config: Config,
    history: Vec<Event>,
}

impl Rig {
    pub fn new(events: impl IntoIterator<Item = Event>) -> Self {
        let engine = Engine::new(config(), Tables::default());
        let mut rig = Self { engine, store: MemoryStore::default(), config: config(), history: Vec::new() };
        assert_eq!(rig.sync(events).failures, []);
        rig
    }

    pub fn sync(&mut self, events: impl IntoIterator<Item = Event>) -> SyncReport {
        for event in events {
            self.history.push(event.clone());
            self.engine.observe(event);
        }
        let report = self.engine.sync(&mut self.store);
        assert_eq!(*self.engine.tables(), Tables::read(&self.store).unwrap());
        report
    }

    /// A new engine on the same store, which has seen the same events and not synced yet.
    pub fn restart(&mut self) {
        self.engine = Engine::new(self.config.clone(), Tables::read(&self.store).unwrap());
        self.history.iter().for_each(|event| self.engine.observe(event.clone()));
    }

    pub fn frontend(&self, address: &str, port: u16) -> Frontend {
        self.engine.tables().frontend(ip(address), port, Protocol::Tcp).unwrap().1
    }

    /// The last bytes of the addresses that an outside client reaches at port 80.
    pub fn backends(&self, address: &str) -> Vec<u8> {
        let backends = self.engine.tables().backends(self.frontend(address, 80).external_set);
        let mut hosts: Vec<_> =
            backends.iter().map(|backend| tidegate_common::Address::from(backend.ip()).octets[15]).collect();
        hosts.sort_unstable();
        hosts
    }

    pub fn decide(&self, direction: Direction, peer: &str, port: u16) -> Decision {
        self.engine.tables().verdict(VETH, direction, ip(peer), Protocol::Tcp as u8, port)
    }

    pub fn lets_in(&self, peer: &str, port: u16) -> bool {
        self.decide(Direction::Ingress, peer, port).allows()
    }

    pub fn lets_out(&self, peer: &str, port: u16) -> bool {
        self.decide(Direction::Egress, peer, port).allows()
    }
}

pub fn config() -> Config {
    Config {
        node_name: "here".into(),
        cluster_cidrs: vec!["10.244.0.0/16".parse().unwrap()],
        ..Config::default()
    }
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn at(base: u32, host: u32) -> String {
    Ipv4Addr::from_bits(base + host).to_string()
}

pub fn name(name: &str) -> Name {
    Name::new("default", name)
}

/// Port 80 at one ClusterIP.
pub fn cluster_ip(address: &str) -> Service {
    Service {
        families: vec![Family::of(ip(address))],
        cluster_ips: vec![ip(address)],
        ports: vec![ServicePort { name: "http".into(), protocol: Protocol::Tcp, port: 80, node_port: None }],
        ..Service::default()
    }
}

pub fn service(service_name: &str, service: Service) -> Event {
    Event::Service(name(service_name), Some(service))
}

/// Ready, on another node.
pub fn endpoint(host: u8) -> Endpoint {
    let address = [10, 244, 1, host].into();
    Endpoint { address, ready: true, serving: true, terminating: false, node: "there".into(), hints: None }
}

pub fn terminating(endpoint: Endpoint) -> Endpoint {
    Endpoint { ready: false, terminating: true, ..endpoint }
}

pub fn http(port: u16) -> NamedPort {
    NamedPort { name: "http".into(), protocol: Protocol::Tcp, port }
}

/// The slice `web-1` belongs to the Service `web`.
pub fn slice(slice_name: &str, endpoints: impl IntoIterator<Item = Endpoint>) -> Event {
    let service = slice_name.rsplit_once('-').unwrap().0.into();
    let slice = EndpointSlice {
        service,
        ports: vec![http(8080)],
        endpoints: endpoints.into_iter().collect(),
        trigger: None,
    };
    Event::EndpointSlice(name(slice_name), Some(slice))
}

/// Ports 1 to `ports`. A higher `number` is a newer Service.
pub fn numbered_spec(number: u32, ports: u16) -> Service {
    let port = |port| ServicePort { name: port_name(port), protocol: Protocol::Tcp, port, node_port: None };
    let ports = (1..=ports).map(port).collect();
    Service { created: number.into(), ports, ..cluster_ip(&at(0x0a61_0000, number)) }
}

pub fn numbered_service(namespace: &str, number: u32, spec: Service) -> Event {
    Event::Service(Name::new(namespace, &format!("s{number}")), Some(spec))
}

pub fn numbered_slice(namespace: &str, number: u32, ports: u16, endpoints: u32) -> Event {
    let name = Name::new(namespace, &format!("s{number}"));
    let one = |host| Endpoint { address: Ipv4Addr::from_bits(0x0a4d_0000 + host).into(), ..endpoint(0) };
    let slice = EndpointSlice {
        service: name.name.clone(),
        ports: (1..=ports).map(|port| NamedPort { name: port_name(port), ..http(port) }).collect(),
        endpoints: (0..endpoints).map(one).collect(),
        trigger: None,
    };
    Event::EndpointSlice(name, Some(slice))
}

fn port_name(port: u16) -> Text {
    format!("p{port}").into()
}

pub fn app_pod(app: &str, address: &str) -> Pod {
    Pod { labels: [("app", app)].into_iter().collect(), addresses: vec![ip(address)], ..Pod::default() }
}

pub fn pod(pod_name: &str, pod: Pod) -> Event {
    Event::Pod(name(pod_name), Some(pod))
}

/// A node with the pod `server` behind [`VETH`].
pub fn with_server(events: impl IntoIterator<Item = Event>) -> Rig {
    let server = Pod { ports: vec![http(8080)], ..app_pod("server", "10.244.0.2") };
    Rig::new(
        [pod("server", server), Event::PodAddress(ip("10.244.0.2"), Some(VETH))].into_iter().chain(events),
    )
}

pub fn app(app: &str) -> Selector {
    Selector(vec![Requirement { key: "app".into(), operator: Operator::In(vec![app.into()]) }])
}

pub fn pods_of(app_name: &str) -> Peer {
    Peer::Pods { namespaces: None, pods: app(app_name) }
}

pub fn block(network: &str, except: &[&str]) -> Peer {
    Peer::Block {
        network: network.parse().unwrap(),
        except: except.iter().map(|net| net.parse().unwrap()).collect(),
    }
}

pub fn tcp(port: u16) -> RulePort {
    RulePort::Range(Protocol::Tcp, port..=port)
}

/// An empty list matches everything, as in a manifest.
pub fn rule(peers: &[Peer], ports: &[RulePort]) -> Rule {
    Rule {
        peers: (!peers.is_empty()).then(|| peers.to_vec()),
        ports: (!ports.is_empty()).then(|| ports.to_vec()),
    }
}

pub fn ingress(policy_name: &str, rules: &[Rule]) -> Event {
    let policy =
        NetworkPolicy { pods: app("server"), ingress: Some(rules.to_vec()), egress: None, audited: false };
    Event::NetworkPolicy(name(policy_name), Some(policy))
}

pub fn egress(policy_name: &str, rules: &[Rule]) -> Event {
    let policy =
        NetworkPolicy { pods: app("server"), ingress: None, egress: Some(rules.to_vec()), audited: false };
    Event::NetworkPolicy(name(policy_name), Some(policy))
}

/// Egress rules for the server.
pub fn tiered(policy_name: &str, tier: Tier, priority: i32, rules: &[(Action, Rule)]) -> Event {
    let ordered = |(action, rule)| OrderedRule { name: format!("{action:?}").into(), action, rule };
    let egress = rules.iter().cloned().map(ordered).collect();
    let policy = ClusterPolicy { tier, priority, pods: app("server"), egress, ..ClusterPolicy::default() };
    Event::ClusterPolicy(PolicyKind::ClusterNetworkPolicy, policy_name.into(), Some(policy))
}

pub fn anywhere(app_name: &str) -> Peer {
    Peer::Pods { namespaces: Some(Selector::default()), pods: app(app_name) }
}

pub fn audited(mut event: Event) -> Event {
    match &mut event {
        Event::NetworkPolicy(_, Some(NetworkPolicy { audited, .. }))
        | Event::ClusterPolicy(_, _, Some(ClusterPolicy { audited, .. })) => *audited = true,
        _ => panic!("only a policy can be audited"),
    }
    event
}
