//! Plays stories without a kernel: one engine for each node, and connections traced through its tables.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tidegate::source::manifests;
use tidegate_common::{Backend, Frontend, InterfaceIndex, MemberKey};
use tidegate_core::model::{Direction, Event, Protocol};
use tidegate_core::{Config, Decision, Engine, MemoryStore, Tables};
use tidegate_lab::address::{LOAD_BALANCERS, Node, PODS, in_family};
use tidegate_lab::{Family, PORTS, Transport};

use crate::check::{Expected, HeldKey, Probe, Reply, report};
use crate::objects::{changed, manifest, nodes, removed};
use crate::story::Story;
use crate::world::World;

pub fn tell(story: &Story) -> Result<()> {
    for families in story.stacks() {
        let mut world = World::new(families);
        let mut controllers = [Controller::new(Node::A)?, Controller::new(Node::B)?];
        let mut held = HashMap::new();
        for (number, step) in (1..).zip(&story.steps) {
            world.change(step);
            let tables = [controllers[0].follow(&world)?, controllers[1].follow(&world)?];
            let network = Network { world: &world, tables };
            let probes = Probe::all(&step.expect, &world)?;
            report(probes.iter().map(|probe| (probe, network.try_probe(probe, &mut held))))
                .with_context(|| format!("step {number}"))?;
        }
    }
    Ok(())
}

struct Controller {
    node: Node,
    engine: Engine,
    store: MemoryStore,
    objects: Vec<Value>,
    pods: Vec<Ipv4Addr>,
}

impl Controller {
    fn new(node: Node) -> Result<Self> {
        let cluster_cidrs =
            Family::ALL.iter().map(|&family| PODS.cidr(family).parse()).collect::<Result<_, _>>()?;
        let config = Config { node_name: node.name().into(), cluster_cidrs, ..Config::default() };
        let mut engine = Engine::new(config, Tables::default());
        for family in Family::ALL {
            engine.observe(Event::NodeAddress(in_family(family, node.address()), true));
        }
        Ok(Self { node, engine, store: MemoryStore::default(), objects: Vec::new(), pods: Vec::new() })
    }

    /// Tells the engine only what has changed, and reads back what it wrote.
    fn follow(&mut self, world: &World) -> Result<Tables> {
        let pods: Vec<_> = world.veth_pods().filter(|pod| pod.1 == self.node).map(|pod| pod.2).collect();
        let gone = self.pods.iter().filter(|pod| !pods.contains(pod)).map(|&pod| (pod, None));
        let new = pods.iter().filter(|pod| !self.pods.contains(pod)).map(|&pod| (pod, Some(veth(pod))));
        for (pod, interface) in gone.chain(new) {
            for family in Family::ALL {
                self.engine.observe(Event::PodAddress(in_family(family, pod), interface));
            }
        }
        let objects = [nodes().into(), world.objects()?].concat();
        let removals =
            self.events(&removed(&self.objects, &objects))?.into_iter().map(|event| event.removal());
        for event in removals.chain(self.events(&changed(&self.objects, &objects))?) {
            self.engine.observe(event);
        }
        (self.objects, self.pods) = (objects, pods);

        let failures = self.engine.sync(&mut self.store).failures;
        ensure!(failures.is_empty(), "{failures:?}");
        Ok(Tables::read(&self.store)?)
    }

    fn events(&self, objects: &[Value]) -> Result<Vec<Event>> {
        let loaded = manifests::parse("story", manifest(objects).as_bytes(), self.node.name());
        ensure!(loaded.problems.is_empty(), "{:?}", loaded.problems);
        Ok(loaded.events)
    }
}

fn veth(pod: Ipv4Addr) -> InterfaceIndex {
    InterfaceIndex { id: pod.to_bits() }
}

struct Network<'a> {
    world: &'a World,
    tables: [Tables; 2],
}

/// A connection after Service translation.
#[derive(Clone, Copy)]
struct Route {
    server: SocketAddr,
    masqueraded_by: Option<Node>,
}

impl Network<'_> {
    fn try_probe(&self, probe: &Probe, held: &mut HashMap<HeldKey, Route>) -> Result<()> {
        let client = in_family(probe.family, self.world.address(&probe.check.client)?);
        let routes = self.routes(probe, client, probe.held_key().and_then(|key| held.get(&key).copied()));
        let routes = match routes {
            Ok(routes) => routes,
            Err(failure) if failure == probe.check.expected => return Ok(()),
            Err(failure) => bail!("{failure:?}"),
        };
        held.extend(probe.held_key().map(|key| (key, routes[0])));
        let (mut replies, mut failures) = (Vec::new(), Vec::new());
        for route in &routes {
            match self.deliver(probe, client, route) {
                Ok(reply) => replies.push(reply),
                Err(failure) => failures.push(failure),
            }
        }
        match (replies.is_empty(), failures.is_empty()) {
            (false, true) => probe.judge(&replies, self.world),
            (true, _) if failures.iter().all(|failure| *failure == probe.check.expected) => Ok(()),
            _ => bail!("{failures:?}, and answered: {replies:?}"),
        }
    }

    /// One for each slot, or the one that an open connection keeps.
    fn routes(&self, probe: &Probe, client: IpAddr, open: Option<Route>) -> Result<Vec<Route>, Expected> {
        let (ip, port) = (probe.target.ip(), probe.target.port());
        let sender = Node::ALL.into_iter().find(|node| in_family(probe.family, node.address()) == client);
        let pod = self.pod_at(client);
        let home = pod.map(|(node, _)| node).or(sender);
        let balancers = (0..=u8::MAX).map(|number| (LOAD_BALANCERS.host(number), Node::A));
        let mut entrances = Node::ALL.map(|node| (node.address(), node)).into_iter().chain(balancers);
        let entrance =
            entrances.find(|(address, _)| in_family(probe.family, *address) == ip).map(|found| found.1);

        for node in home.into_iter().chain(entrance) {
            let tables = &self.tables[node as usize];
            let Some((key, frontend)) = tables.frontend(ip, port, protocol(probe)) else { continue };
            if !tables.admits(&key, client) {
                let set = tables.backend_sets.get(&frontend.internal_set);
                let refuses = set.is_some_and(|set| set.count == 0 && set.drop_when_empty == 0);
                return Err(if refuses { Expected::Refused } else { Expected::Filtered });
            }
            let is_inside = pod.is_some() || sender == Some(node);
            let set = if is_inside { frontend.internal_set } else { frontend.external_set };
            let keeps_backend = |open: &Route| {
                let backend = Backend::new(open.server.ip().into(), open.server.port().into());
                probe.transport == Transport::Tcp
                    || tables.backend_members.get(&MemberKey { set, backend }).is_some()
            };
            if let Some(open) = open.filter(keeps_backend) {
                return Ok(vec![open]);
            }
            let masquerade = Frontend::MASQUERADE_ALL
                | if pod.is_none() { Frontend::MASQUERADE_OUTSIDE } else { 0 }
                | if sender == Some(node) { Frontend::MASQUERADE_NODE } else { 0 };
            let route = |server: SocketAddr| {
                let masqueraded = frontend.flags & masquerade != 0 || server.ip() == client;
                let leaves = server.ip() != in_family(probe.family, node.address());
                Route { server, masqueraded_by: (masqueraded && leaves).then_some(node) }
            };
            let mut backends = tables.backends(set);
            if backends.is_empty() {
                let drops = tables.backend_sets.get(&set).is_some_and(|set| set.drop_when_empty != 0);
                return Err(if drops { Expected::Stranded } else { Expected::Refused });
            }
            if frontend.affinity_seconds != 0 {
                backends.truncate(1);
            }
            return Ok(backends.into_iter().map(route).collect());
        }
        Ok(vec![Route { server: probe.target, masqueraded_by: None }])
    }

    fn deliver(&self, probe: &Probe, client: IpAddr, route: &Route) -> Result<Reply, Expected> {
        let (server, port) = (route.server.ip(), route.server.port());
        let server_node = self.pod_at(server).map(|(node, _)| node);
        let masqueraded_here = route.masqueraded_by == server_node;
        let source = route.masqueraded_by.map_or(client, |node| {
            in_family(probe.family, if masqueraded_here { node.gateway() } else { node.address() })
        });
        let denies = |pod, direction, peer| {
            self.pod_at(pod).is_some_and(|(node, veth)| {
                let tables = &self.tables[node as usize];
                tables.verdict(veth, direction, peer, protocol(probe) as u8, port) == Decision::Denied
            })
        };
        let from_own_node = server_node.is_some_and(|node| in_family(probe.family, node.address()) == client);
        let peer = if masqueraded_here { client } else { source };
        let exempt = client == server || from_own_node;
        if !exempt && (denies(client, Direction::Egress, server) || denies(server, Direction::Ingress, peer))
        {
            return Err(Expected::Dropped);
        }
        match self.world.hosts().find(|host| in_family(probe.family, host.1) == server) {
            Some((name, _)) if PORTS.contains(&port) => {
                Ok(Reply { server: name.into(), port, client: source })
            }
            Some(_) => Err(Expected::Refused),
            None => Err(Expected::Ignored),
        }
    }

    fn pod_at(&self, ip: IpAddr) -> Option<(Node, InterfaceIndex)> {
        let found = self.world.veth_pods().find(|pod| in_family(Family::of(ip), pod.2) == ip);
        found.map(|(_, node, address)| (node, veth(address)))
    }
}

fn protocol(probe: &Probe) -> Protocol {
    if probe.transport == Transport::Tcp { Protocol::Tcp } else { Protocol::Udp }
}
