//! Two clusters with the same addresses on one API server: Tidegate serves one, and kube-proxy the other.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use tidegate_lab::address::{Node, Range, in_family};
use tidegate_lab::{
    Agent, ApiServer, Cluster, Family, Host, KubeProxy, Pod, SILENCE, Transport, Xdp, eventually,
    tidegate_binary,
};

use super::Plan;
use super::load::{Backend, Clients, DNS, PORTS};
use crate::nodes;
use crate::story::from_yaml;
use crate::world::World;

const BACKENDS: [Backend; 2] = [Backend::Local, Backend::Remote];
/// Far more than one turn of the generator sends.
const BACKLOG: i32 = 4096;
const RECEIVE_BUFFER: usize = 8 << 20;

/// The addresses of the outside clients.
pub fn outsiders() -> impl Iterator<Item = Ipv4Addr> {
    (1..=200).map(|number| Range(Ipv4Addr::new(198, 51, 100, 0), 24).host(number))
}

pub struct Sides {
    pub agents: [Agent; 2],
    _proxies: Vec<KubeProxy>,
    _api: ApiServer,
    pub tidegate: Side,
    pub kube_proxy: Side,
}

impl Sides {
    /// Returns once every path works on both.
    pub fn new(plan: &Plan) -> Result<Self> {
        let pods = plan.loads().map(|load| if let Clients::Pods(count) = load.clients { count } else { 1 });
        let world = Arc::new(world(pods.max().unwrap_or(1))?);
        let (mut tidegate, mut kube_proxy) = (Side::new(plan.xdp, &world)?, Side::new(Xdp::Off, &world)?);
        let mut api = ApiServer::new(&tidegate.cluster)?;
        api.start()?;
        api.create(&nodes())?;
        api.apply(&world.objects()?)?;
        api.extend_to(&kube_proxy.cluster)?;

        let binary = tidegate_binary()?;
        let mut agents = Node::ALL.map(|node| Agent::new(&tidegate.cluster, node, &binary, api.source()));
        for agent in &mut agents {
            agent.flags.clone_from(&plan.flags);
            agent.start()?;
        }
        let mut proxies = Vec::new();
        for node in Node::ALL {
            proxies.push_mut(KubeProxy::new(&kube_proxy.cluster, node, &api)?).start()?;
        }
        agents.iter_mut().try_for_each(Agent::wait_ready)?;
        tidegate.warm_up().context("with Tidegate")?;
        kube_proxy.warm_up().context("with kube-proxy")?;
        Ok(Self { agents, _proxies: proxies, _api: api, tidegate, kube_proxy })
    }
}

fn world(client_pods: usize) -> Result<World> {
    let clients =
        (0..client_pods).map(|number| format!("  client-{number}: {{node: a, labels: {{role: client}}}}\n"));
    let ports =
        Vec::from_iter(PORTS.map(|port| format!("{port}:{port}")).chain([format!("{DNS}:{DNS}/udp")]));
    let text = include_str!("cluster.yaml").replace("$CLIENTS", &String::from_iter(clients));
    let mut world = World::new(&Family::ALL);
    world.change(&from_yaml(&text.replace("$PORTS", &format!("{ports:?}")))?);
    Ok(world)
}

pub struct Side {
    world: Arc<World>,
    pods: BTreeMap<String, Pod>,
    pub cluster: Cluster,
}

impl Side {
    fn new(xdp: Xdp, world: &Arc<World>) -> Result<Self> {
        let cluster = Cluster::new(xdp)?;
        let ranges =
            outsiders().flat_map(|address| Family::ALL.map(|family| Range(address, 32).cidr(family)));
        cluster
            .outside
            .netns
            .ip_batch(&Vec::from_iter(ranges.map(|range| format!("address add {range} dev lo"))))?;
        let pods = world
            .veth_pods()
            .map(|(name, node, address)| Ok((name.clone(), cluster.add_pod(name, node, address)?)));
        Ok(Self { world: world.clone(), pods: pods.collect::<Result<_>>()?, cluster })
    }

    pub fn clients(&self, clients: Clients) -> Vec<&Host> {
        match clients {
            Clients::Pods(count) => {
                (0..count).map(|number| &*self.pods[&format!("client-{number}")]).collect()
            }
            Clients::Outside => vec![&self.cluster.outside],
            Clients::Node => vec![self.cluster.node(Node::A)],
        }
    }

    pub fn target(&self, clients: Clients, backend: Backend, port: u16) -> Result<SocketAddrV4> {
        let node_port = if clients == Clients::Outside { "@node-a" } else { "" };
        self.world.target(&format!("{backend}{node_port}"), port)
    }

    /// The backends' TCP and UDP sockets, which do not block.
    pub fn listen(&self) -> Result<(Vec<Socket>, Vec<UdpSocket>)> {
        let (mut listeners, mut sockets) = (Vec::new(), Vec::new());
        for pod in BACKENDS.map(|backend| &self.pods[&format!("{backend}-pod")]) {
            let addresses = Family::ALL.map(|family| pod.ip(family));
            for address in PORTS.chain([DNS]).flat_map(|port| addresses.map(|ip| SocketAddr::new(ip, port))) {
                // The pod's own servers take a moment to let go of port 53.
                let bind = |kind: Type| {
                    let socket = pod
                        .netns
                        .run(|| Socket::new(Domain::for_address(address), kind.nonblocking(), None))?;
                    eventually(|| Ok(socket.bind(&address.into())?)).map(|()| socket)
                };
                listeners.push_mut(bind(Type::STREAM)?).listen(BACKLOG)?;
                setsockopt(
                    sockets.push_mut(bind(Type::DGRAM)?.into()),
                    sockopt::RcvBufForce,
                    &RECEIVE_BUFFER,
                )?;
            }
        }
        Ok((listeners, sockets))
    }

    /// Asks the pods' own servers on each path until they answer, and then frees their ports.
    fn warm_up(&mut self) -> Result<()> {
        for clients in [Clients::Pods(self.pods.len() - BACKENDS.len()), Clients::Outside, Clients::Node] {
            for (backend, family) in
                BACKENDS.into_iter().flat_map(|it| Family::ALL.map(|family| (it, family)))
            {
                let target = self.target(clients, backend, DNS)?;
                let target = SocketAddr::new(in_family(family, *target.ip()), target.port());
                for client in self.clients(clients) {
                    eventually(|| client.ask(Transport::Udp, target, SILENCE)?.answer())
                        .with_context(|| format!("{} does not reach {target}", client.name))?;
                }
            }
        }
        self.pods.values_mut().for_each(Pod::stop_servers);
        Ok(())
    }
}
