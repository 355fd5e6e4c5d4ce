//! Times the XDP program on two nodes that differ only in their number of Services.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use tidegate_common::Event;
use tidegate_packets::craft::{ACK, SYN, tcp};
use tidegate_packets::inspect::ends;
use tidegate_packets::{Action, Hook, Rig};

use crate::objects::{Service, manifest, nth_address};
use crate::timing::{Comparison, Frame, Timing, compare, forget_pending, run, stay_on_this_cpu};

/// Packets in a batch, and confirmed flows on each node. Few enough that one Service's backends seldom
/// clash on a source port, which would slow the small node alone.
const FLOWS: u32 = 5000;
const KNOWN_CLIENTS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const NEW_CLIENTS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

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

pub fn measure(services: u32) -> Result<Vec<Comparison>> {
    eprintln!("==> XDP: loading 1 Service beside {services}");
    // Both programs run in the inner rig's namespace, and so share its devices and routes.
    Rig::with(|small| {
        Rig::with(|large| {
            stay_on_this_cpu()?;
            let (mut small, mut large) = (Node::new(small, 1)?, Node::new(large, services)?);
            let both = |it: Traffic| compare(it.name(), || small.time(it), || large.time(it));
            Traffic::ALL.into_iter().map(both).collect()
        })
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
        forget_pending(node.rig)?;
        let entries = node.rig.flows("flows").len();
        ensure!(entries == 2 * node.known.len(), "{FLOWS} handshakes left {entries} confirmed entries");
        Ok(node)
    }

    fn connect(&mut self, client: SocketAddr, frontend: SocketAddr) -> Result<()> {
        let (source, backend) = ends(&self.rig.run(Hook::Xdp, &tcp(client, frontend, SYN).frame())?.frame);
        let ack = tcp(client, frontend, ACK).frame();
        run(self.rig, Hook::Xdp, &[tcp(backend, source, SYN | ACK).frame(), ack.clone()], Action::Sent)?;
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

        let before = self.counts();
        let timing = Timing::of(self.rig, Hook::Xdp, &frames, Action::Sent)?;
        let after = self.counts();

        let (forwarded, opened) = (after[0] - before[0], after[1] - before[1]);
        ensure!(
            forwarded == u64::from(FLOWS) && opened == if opens { forwarded } else { 0 },
            "{}: of {FLOWS} packets, {forwarded} were forwarded and {opened} opened a flow",
            traffic.name()
        );
        if opens {
            forget_pending(self.rig)?;
        }
        Ok(timing)
    }

    fn counts(&self) -> [u64; 2] {
        [Event::ForwardedXdp, Event::FlowOpened].map(|event| self.rig.counted(event))
    }
}

/// A fresh port spreads each batch over other hash buckets.
fn client(first: Ipv4Addr, number: u32) -> SocketAddr {
    (nth_address(first, number), fastrand::u16(32768..)).into()
}
