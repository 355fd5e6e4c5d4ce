//! Anything with an address: a node, a pod or an outside client.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tidegate_common::Family;

use crate::address::in_family;
use crate::server::{PORTS, Server};
use crate::{Answer, Connection, Netns, Outcome, Transport};

/// It serves [`PORTS`] in both families, and makes connections from its own address.
pub struct Host {
    pub name: String,
    pub netns: Arc<Netns>,
    pub address: Ipv4Addr,
    servers: Vec<Server>,
}

impl Host {
    pub(crate) fn start(name: &str, netns: Arc<Netns>, address: Ipv4Addr) -> Result<Self> {
        let sockets = Family::ALL.into_iter().flat_map(|family| PORTS.map(|port| (family, port)));
        let servers = netns.run(|| {
            sockets
                .map(|(family, port)| Server::start(name, (in_family(family, address), port).into()))
                .collect::<Result<_, _>>()
        });
        let servers = servers.with_context(|| format!("{name} cannot listen"))?;
        Ok(Self { name: name.into(), netns, address, servers })
    }

    pub fn ip(&self, family: Family) -> IpAddr {
        in_family(family, self.address)
    }

    /// The same host without its servers, for a thread to take along.
    pub fn as_client(&self) -> Self {
        Self {
            name: self.name.clone(),
            netns: self.netns.clone(),
            address: self.address,
            servers: Vec::new(),
        }
    }

    pub(crate) fn stop_servers(&mut self) {
        self.servers.clear();
    }

    /// A connection to hold on to, from `port` or else from one that no other has used.
    pub fn open(&self, transport: Transport, port: Option<u16>, server: SocketAddr) -> Result<Connection> {
        self.netns.run(|| Connection::new(transport, self.ip(Family::of(server.ip())), port, server))
    }

    /// One request on a new connection.
    pub fn ask(&self, transport: Transport, server: SocketAddr, wait: Duration) -> Result<Outcome> {
        self.open(transport, None, server)?.ask(wait)
    }

    /// Makes the server speak first on the open TCP connection from `peer`.
    pub fn speak_to(&self, peer: SocketAddr) -> Result<()> {
        let sent = self.servers.iter().find_map(|server| server.speak_to(peer));
        Ok(sent.with_context(|| format!("{} has no connection from {peer}", self.name))??)
    }

    /// Makes the server that gave this answer give it again, unasked.
    pub fn repeat(&self, transport: Transport, answer: &Answer) -> Result<()> {
        let &Answer { port, peer, .. } = answer;
        let sent =
            self.servers.iter().filter(|server| server.serves(port, peer)).find_map(
                |server| match transport {
                    Transport::Tcp => server.speak_to(peer),
                    _ => Some(server.send_to(peer)),
                },
            );
        Ok(sent.with_context(|| format!("{} has not served {peer} on port {port}", self.name))??)
    }
}
