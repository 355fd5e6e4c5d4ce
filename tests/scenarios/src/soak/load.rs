//! What is sent: kinds of flow, their paths and their rates.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use tidegate_lab::{Family, Transport};

pub const DNS: u16 = 53;
/// Both Services have these over TCP and UDP, and lead them to the same port of their backend.
pub const PORTS: RangeInclusive<u16> = 7000..=7008;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Client,
    Backend,
}

/// A step begins when all that the one before has sent has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// This many messages at once. Over UDP none is repeated.
    Send(End, u8),
    Fin(End),
    Wait(Duration),
    /// As long as the flow's own pause.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Two queries at once on a new socket, as for A and AAAA.
    Lookup,
    /// One datagram each way.
    Query,
    SlowQuery,
    /// Which end closes first.
    ShortTcp(End),
    /// Which end speaks first after the pause.
    IdleTcp(End),
    IdleUdp(End),
    OneWay,
}

impl Kind {
    pub fn transport(self) -> Transport {
        if matches!(self, Self::ShortTcp(_) | Self::IdleTcp(_)) { Transport::Tcp } else { Transport::Udp }
    }

    pub fn script(self) -> &'static [Step] {
        use End::{Backend, Client};
        use Step::{Fin, Idle, Send, Wait};
        const ASK: Step = Send(Client, 1);
        const TELL: Step = Send(Backend, 1);
        const THINK: Step = Wait(Duration::from_millis(20));
        // netfilter takes a UDP flow for a stream if it still talks after 2 s.
        const LAST: Step = Wait(Duration::from_millis(2500));
        match self {
            Self::Lookup => &[Send(Client, 2), Send(Backend, 2)],
            Self::Query => &[ASK, TELL],
            Self::SlowQuery => &[ASK, THINK, TELL],
            Self::ShortTcp(Client) => &[ASK, TELL, Fin(Client), Fin(Backend)],
            Self::ShortTcp(Backend) => &[ASK, TELL, Fin(Backend), Fin(Client)],
            Self::IdleTcp(Client) => &[ASK, TELL, Idle, ASK, TELL, Fin(Client), Fin(Backend)],
            Self::IdleTcp(Backend) => &[ASK, TELL, Idle, TELL, ASK, Fin(Client), Fin(Backend)],
            Self::IdleUdp(Client) => &[ASK, TELL, LAST, ASK, TELL, Idle, ASK, TELL],
            Self::IdleUdp(Backend) => &[ASK, TELL, LAST, ASK, TELL, Idle, TELL, ASK],
            Self::OneWay => &[ASK, Idle, ASK, Idle, ASK, Idle, ASK, Idle, ASK],
        }
    }

    /// The longest pause that netfilter's timeouts allow with room to spare, and that lets the flow end in `left`.
    pub fn longest_pause(self, left: Duration) -> Duration {
        match self {
            Self::IdleTcp(_) => left.min(Duration::from_secs(300)),
            Self::IdleUdp(_) => left.min(Duration::from_secs(100)),
            Self::OneWay => (left / 4).min(Duration::from_secs(20)),
            _ => Duration::ZERO,
        }
    }
}

/// All but the outside's are on node `a`, and the outside's use that node's NodePorts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clients {
    Pods(usize),
    Outside,
    Node,
}

/// A Service with one pod: on node `a`, or on node `b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Local,
    Remote,
}

#[derive(Clone, Debug)]
pub struct Load {
    pub kind: Kind,
    pub clients: Clients,
    pub backend: Backend,
    /// New flows a second. They take the families, the clients and the ports in turn.
    pub rate: f64,
    pub families: &'static [Family],
    pub ports: RangeInclusive<u16>,
    /// Source ports are taken in turn too. The kernel's random choice would often meet an earlier flow.
    pub counts_source_ports: bool,
}

impl Load {
    pub fn new(kind: Kind, clients: Clients, backend: Backend, port: u16, rate: f64) -> Self {
        Self {
            kind,
            clients,
            backend,
            rate,
            families: &Family::ALL,
            ports: port..=port,
            counts_source_ports: false,
        }
    }

    pub fn kind_name(&self) -> String {
        let on_dns_port = if self.ports.contains(&DNS) { ", port 53" } else { "" };
        match self.kind {
            Kind::Lookup => format!("lookup{on_dns_port}"),
            Kind::Query => format!("UDP query{on_dns_port}"),
            Kind::SlowQuery => "UDP query, answer in 20 ms".into(),
            Kind::ShortTcp(end) => format!("short TCP, {end} closes"),
            Kind::IdleTcp(end) => format!("idle TCP, {end} resumes"),
            Kind::IdleUdp(end) => format!("idle UDP, {end} resumes"),
            Kind::OneWay => "one-way UDP".into(),
        }
    }

    pub fn path_name(&self) -> String {
        let from = match self.clients {
            Clients::Pods(1) => "pod > ClusterIP".into(),
            Clients::Pods(count) => format!("{count} pods > ClusterIP"),
            Clients::Outside => "outside > NodePort".into(),
            Clients::Node => "node > ClusterIP".into(),
        };
        match self.families {
            [only] => format!("{from} > {}, IPv{}", self.backend, *only as u8),
            _ => format!("{from} > {}", self.backend),
        }
    }
}

/// Loads that run together. With none, it is a rest.
#[derive(Clone, Debug)]
pub struct Phase {
    pub length: Duration,
    pub loads: Vec<Load>,
}

impl Phase {
    /// A machine that is too slow for the rate takes longer, and sends as many.
    pub fn flows_of(&self, load: &Load) -> usize {
        (load.rate * self.length.as_secs_f64()).round() as usize
    }
}

impl fmt::Display for End {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(["client", "backend"][*self as usize])
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(["local", "remote"][*self as usize])
    }
}
