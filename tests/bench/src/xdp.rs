//! Times the XDP program on two nodes that differ only in their number of Services.
//!
//! Each packet is a test run of its own, because a repeated run would see the rewritten packet. The
//! clock readings around it would flatter a ratio, so the time of an ignored frame is taken off.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use serde::Serialize;
use tidegate_common::Event;
use tidegate_packets::craft::{ACK, NODE_MAC, ROUTER_MAC, SYN, tcp};
use tidegate_packets::inspect::ends;
use tidegate_packets::{Action, Hook, Rig};

use crate::objects::{Service, manifest, nth_address};
use crate::spread::Spread;

const ROUNDS: usize = 101;
/// Packets in a batch, and confirmed flows on each node. Few enough that one Service's backends seldom
/// clash on a source port, which would slow the small node alone.
const FLOWS: u32 = 5000;
/// No run takes this long unless the thread lost its CPU.
const PREEMPTED: Duration = Duration::from_micros(100);
const KNOWN_CLIENTS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const NEW_CLIENTS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
const ARP: [u8; 2] = [0x08, 0x06];

type Frame = Vec<u8>;

#[derive(Clone, Copy)]
enum Traffic {
    OneKnownFlow,
    AllKnownFlows,
    NewToOneService,
    NewToAllServices,
}

impl Traffic {
    const ALL: [Self; 4] =
        [Self::OneKnownFlow, Self::AllKnownFlows, Self::NewToOneService, Self::NewToAllServices];

    fn name(self) -> &'static str {
        match self {
            Self::OneKnownFlow => "known flow, always the same",
            Self::AllKnownFlows => "known flows, over all Services",
            Self::NewToOneService => "new flows, to one Service",
            Self::NewToAllServices => "new flows, over all Services",
        }
    }
}

/// Times are in ns a packet, and net of the floor. Ratios are taken round by round.
#[derive(Serialize)]
pub struct Comparison {
    pub traffic: &'static str,
    pub floor: Spread,
    pub one_service: Spread,
    pub all_services: Spread,
    pub gross_ratio: Spread,
    pub ratio: Spread,
}

/// The mean ns of one batch, and of the ignored frames just before it.
#[derive(Clone, Copy)]
struct Timing {
    gross: f64,
    floor: f64,
}

impl Timing {
    fn net(self) -> f64 {
        self.gross - self.floor
    }
}

pub fn measure(services: u32) -> Result<Vec<Comparison>> {
    eprintln!("==> XDP: loading 1 Service beside {services}");
    // Both programs run in the inner rig's namespace, and so share its devices and routes.
    Rig::with(|small| {
        Rig::with(|large| {
            stay_on_this_cpu()?;
            let (mut small, mut large) = (Node::new(small, 1)?, Node::new(large, services)?);
            Traffic::ALL.into_iter().map(|traffic| compare(&mut small, &mut large, traffic)).collect()
        })
    })
}

fn stay_on_this_cpu() -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(sched_getcpu()?)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)
}

fn compare(small: &mut Node, large: &mut Node, traffic: Traffic) -> Result<Comparison> {
    eprintln!("    {}", traffic.name());
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        rounds.push(if round % 2 == 0 {
            (small.time(traffic)?, large.time(traffic)?)
        } else {
            let first = large.time(traffic)?;
            (small.time(traffic)?, first)
        });
    }
    let spread = |figure: fn(&(Timing, Timing)) -> f64| Spread::of(rounds.iter().map(figure));
    Ok(Comparison {
        traffic: traffic.name(),
        floor: spread(|(small, large)| small.floor.midpoint(large.floor)),
        one_service: spread(|(small, _)| small.net()),
        all_services: spread(|(_, large)| large.net()),
        gross_ratio: spread(|(small, large)| large.gross / small.gross),
        ratio: spread(|(small, large)| large.net() / small.net()),
    })
}

/// Between batches it has [`FLOWS`] confirmed flows and no pending one.
struct Node<'a, 'netns> {
    rig: &'a mut Rig<'netns>,
    services: u32,
    /// A client's packet for each confirmed flow.
    known: Vec<Frame>,
}

impl<'a, 'netns> Node<'a, 'netns> {
    fn new(rig: &'a mut Rig<'netns>, services: u32) -> Result<Self> {
        rig.apply(&manifest(Service::first(services).flat_map(Service::load_balancer_objects)))?;
        let mut node = Self { rig, services, known: Vec::new() };
        for flow in 0..FLOWS {
            node.connect(client(KNOWN_CLIENTS, flow), Service(flow % services).load_balancer_address())?;
        }
        node.forget_pending()?;
        let entries = node.rig.flows("flows").len();
        ensure!(entries == 2 * node.known.len(), "{FLOWS} handshakes left {entries} confirmed entries");
        Ok(node)
    }

    fn connect(&mut self, client: SocketAddr, frontend: SocketAddr) -> Result<()> {
        let (source, backend) = ends(&self.rig.run(Hook::Xdp, &tcp(client, frontend, SYN).frame())?.frame);
        let ack = tcp(client, frontend, ACK).frame();
        self.run(&[tcp(backend, source, SYN | ACK).frame(), ack.clone()], Action::Sent)?;
        self.known.push(ack);
        Ok(())
    }

    fn time(&mut self, traffic: Traffic) -> Result<Timing> {
        let syn = |flow, service: Service| {
            tcp(client(NEW_CLIENTS, flow), service.load_balancer_address(), SYN).frame()
        };
        let frame = |flow| match traffic {
            Traffic::OneKnownFlow => self.known[0].clone(),
            Traffic::AllKnownFlows => self.known[fastrand::usize(..self.known.len())].clone(),
            Traffic::NewToOneService => syn(flow, Service(0)),
            Traffic::NewToAllServices => syn(flow, Service(fastrand::u32(..self.services))),
        };
        let frames: Vec<_> = (0..FLOWS).map(frame).collect();
        let opens = matches!(traffic, Traffic::NewToOneService | Traffic::NewToAllServices);

        let ignored = [&NODE_MAC[..], &ROUTER_MAC, &ARP, &[0; 40]].concat();
        let floor = self.run(&vec![ignored; frames.len()], Action::Pass)?;
        let before = self.counts();
        let gross = self.run(&frames, Action::Sent)?;
        let after = self.counts();

        let (forwarded, opened) = (after[0] - before[0], after[1] - before[1]);
        ensure!(
            forwarded == u64::from(FLOWS) && opened == if opens { forwarded } else { 0 },
            "{}: of {FLOWS} packets, {forwarded} were forwarded and {opened} opened a flow",
            traffic.name()
        );
        if opens {
            self.forget_pending()?;
        }
        Ok(Timing { gross, floor })
    }

    /// The mean ns a frame, by the kernel's clock.
    fn run(&mut self, frames: &[Frame], expected: Action) -> Result<f64> {
        let (mut total, mut timed) = (Duration::ZERO, 0_u32);
        for frame in frames {
            let run = self.rig.run(Hook::Xdp, frame)?;
            ensure!(
                run.action == expected,
                "{:?} in place of {expected:?}, with drops {:?}",
                run.action,
                self.rig.drops()
            );
            if run.duration < PREEMPTED {
                total += run.duration;
                timed += 1;
            }
        }
        Ok(total.as_nanos() as f64 / f64::from(timed))
    }

    fn counts(&self) -> [u64; 2] {
        [Event::ForwardedXdp, Event::FlowOpened].map(|event| self.rig.counted(event))
    }

    fn forget_pending(&self) -> Result<()> {
        let pending = self.rig.map("flows_pending");
        for (key, _) in self.rig.flows("flows_pending") {
            pending.delete(bytemuck::bytes_of(&key))?;
        }
        Ok(())
    }
}

/// A fresh port spreads each batch over other hash buckets.
fn client(first: Ipv4Addr, number: u32) -> SocketAddr {
    (nth_address(first, number), fastrand::u16(32768..)).into()
}
