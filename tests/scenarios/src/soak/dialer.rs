//! Opens the client sockets of one load.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};
use tidegate_lab::Transport;
use tidegate_lab::address::in_family;

use super::load::{Clients, Load};
use super::sides::{Side, outsiders};

const FIRST_SOURCE_PORT: usize = 1024;

pub struct Dialer<'a> {
    pub load: &'a Load,
    /// Each one's network namespace and address.
    clients: Vec<(File, Ipv4Addr)>,
    /// Source addresses to take in turn. With none, the kernel chooses.
    addresses: Vec<Ipv4Addr>,
    targets: Vec<SocketAddrV4>,
}

impl<'a> Dialer<'a> {
    pub fn new(side: &Side, load: &'a Load) -> Result<Self> {
        let hosts = side.clients(load.clients).into_iter();
        let clients = hosts.map(|host| Ok((File::open(host.netns.path())?, host.address)));
        let targets = load.ports.clone().map(|port| side.target(load.clients, load.backend, port));
        Ok(Self {
            load,
            clients: clients.collect::<Result<_>>()?,
            addresses: if load.clients == Clients::Outside { outsiders().collect() } else { Vec::new() },
            targets: targets.collect::<Result<_>>()?,
        })
    }

    /// The socket of the flow with this number, not yet connected, and its target. It leaves the calling
    /// thread in the client's namespace.
    pub fn open(&self, number: usize) -> Result<(Socket, SocketAddr)> {
        let mut rest = number;
        let mut turn = |choices: usize| {
            let choice = rest % choices;
            rest /= choices;
            choice
        };
        let family = self.load.families[turn(self.load.families.len())];
        let (netns, own_address) = &self.clients[turn(self.clients.len())];
        let target = self.targets[turn(self.targets.len())];
        let target = SocketAddr::new(in_family(family, *target.ip()), target.port());

        setns(netns, CloneFlags::CLONE_NEWNET)?;
        let kind = if self.load.kind.transport() == Transport::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(target), kind.nonblocking(), None)?;
        let source = if self.load.counts_source_ports {
            socket.set_reuse_address(true)?;
            Some((*own_address, FIRST_SOURCE_PORT + turn((1 << 16) - FIRST_SOURCE_PORT)))
        } else {
            (!self.addresses.is_empty()).then(|| (self.addresses[turn(self.addresses.len())], 0))
        };
        if let Some((address, port)) = source {
            let source = SocketAddr::new(in_family(family, address), port as u16);
            socket.bind(&source.into()).with_context(|| format!("cannot bind {source}"))?;
        }
        Ok((socket, target))
    }
}
