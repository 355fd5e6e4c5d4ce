//! Times the XDP program: against its floor, and on two nodes that differ only in their number of Services.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::sleep;

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate::bpf::FlowTable;
use tidegate_common::Event;
use tidegate_lab::objects::manifest;
use tidegate_packets::conversation::Speaker::{Client, Server};
use tidegate_packets::conversation::{Conversation, Segment, Transport};
use tidegate_packets::inspect::ends;
use tidegate_packets::{Action, Hook, Rig, Yardsticks};

use crate::objects::{Service, nth_address};
use crate::timing::{Comparison, Frame, LASTING, Timing, compare, stay_on_this_cpu};

/// Confirmed flows on each node.
const FLOWS: u32 = 10_000;
/// Packets in a batch. The new flows are few enough that one Service's backends seldom clash on a source
/// port, which would slow the small node alone.
const KNOWN_PACKETS: u32 = 20 * FLOWS;
const NEW_FLOWS: u32 = 5000;
const KNOWN_CLIENTS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const NEW_CLIENTS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

#[derive(Clone, Copy)]
pub enum Traffic {
    OneKnownFlow,
    AllKnownFlows,
    NewToOneService,
    NewToAllServices,
}

impl Traffic {
    const ALL: [Self; 4] =
        [Self::OneKnownFlow, Self::AllKnownFlows, Self::NewToOneService, Self::NewToAllServices];

    pub fn opens(self) -> bool {
        matches!(self, Self::NewToOneService | Self::NewToAllServices)
    }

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
    beside_one_service(services, &Traffic::ALL)
}

pub fn new_flows(services: u32) -> Result<Vec<Comparison>> {
    beside_one_service(services, &[Traffic::NewToOneService, Traffic::NewToAllServices])
}

fn beside_one_service(services: u32, traffic: &[Traffic]) -> Result<Vec<Comparison>> {
    progress!("Timing XDP with 1 Service and with {services}");
    // Both programs run in the inner rig's namespace, and so share its devices and routes.
    Rig::with(|small| {
        Rig::with(|large| {
            stay_on_this_cpu()?;
            let mut small = Node::new(small, 1, Transport::Tcp)?;
            let mut large = Node::new(large, services, Transport::Tcp)?;
            let both = |it: Traffic| compare(it.name(), || small.time(it), || large.time(it));
            traffic.iter().copied().map(both).collect()
        })
    })
}

/// A program that only parses, and looks the flow up in a hash map, beside Tidegate's.
pub fn against_floor(services: u32) -> Result<Vec<Comparison>> {
    progress!("Timing a known flow in XDP beside one lookup");
    let rows = [
        (Transport::Tcp, ["TCP, 10,000 flows", "TCP, one flow"]),
        (Transport::Udp, ["UDP, 10,000 flows", "UDP, one flow"]),
    ];
    let measure = |(transport, names): (Transport, [&'static str; 2])| {
        Rig::with(|rig| {
            stay_on_this_cpu()?;
            let mut floor = Yardsticks::load()?;
            let (mut node, look_up) = (Node::new(rig, services, transport)?, floor.look_up()?);
            let both = |(name, traffic)| {
                floor.set_frames(&node.frames(traffic))?;
                let least = || Timing::of(&mut floor, &look_up, Hook::Xdp, KNOWN_PACKETS, Action::Sent);
                compare(name, least, || node.time(traffic))
            };
            names.into_iter().zip([Traffic::AllKnownFlows, Traffic::OneKnownFlow]).map(both).collect()
        })
    };
    Ok(rows.into_iter().map(measure).collect::<Result<Vec<Vec<_>>>>()?.into_iter().flatten().collect())
}

/// Between batches it has [`FLOWS`] confirmed flows and no pending one.
pub struct Node<'a, 'netns> {
    pub rig: &'a mut Rig<'netns>,
    feeder: Yardsticks,
    services: u32,
    transport: Transport,
    /// A client's packet for each confirmed flow, in random order.
    known: Vec<Frame>,
}

impl<'a, 'netns> Node<'a, 'netns> {
    pub fn new(rig: &'a mut Rig<'netns>, services: u32, transport: Transport) -> Result<Self> {
        let objects = |service: Service| {
            let [mut service, mut slice] = service.load_balancer_objects();
            if transport == Transport::Udp {
                service["spec"]["ports"][0]["protocol"] = json!("UDP");
                slice["ports"][0]["protocol"] = json!("UDP");
            }
            [service, slice]
        };
        for some in Service::first(services).collect::<Vec<_>>().chunks(1000) {
            rig.apply(&manifest(some.iter().copied().flat_map(objects)))?;
        }
        let mut node = Self { rig, feeder: Yardsticks::load()?, services, transport, known: Vec::new() };
        for flow in 0..FLOWS {
            node.connect(client(KNOWN_CLIENTS, flow), node.any_service().load_balancer_address())?;
        }
        if transport == Transport::Udp {
            sleep(LASTING);
            node.known.iter().for_each(|frame| drop(node.rig.expect(Action::Sent, Hook::Xdp, frame)));
        }
        fastrand::shuffle(&mut node.known);
        node.rig.end_unkept_flows();
        let mut tracked = 0;
        FlowTable::open(&node.rig.pin_dir)?.visit(|_| tracked += 1)?;
        ensure!(tracked == FLOWS, "{FLOWS} handshakes left {tracked} connections");
        Ok(node)
    }

    fn any_service(&self) -> Service {
        Service(fastrand::u32(..self.services))
    }

    fn connect(&mut self, client: SocketAddr, frontend: SocketAddr) -> Result<()> {
        let mut connection = Conversation::new(self.transport, client, frontend);
        let mut send = |frame: &[u8]| self.rig.expect(Action::Sent, Hook::Xdp, frame);
        let translated = ends(&send(&connection.say(Client, Segment::Syn)));
        connection.arrives_as(translated);
        send(&connection.say(Server, Segment::Syn));
        // With no data, it is as right the next time.
        let acknowledgement = connection.say(Client, Segment::Ack);
        send(&acknowledgement);
        self.known.push(acknowledgement);
        Ok(())
    }

    pub fn frames(&self, traffic: Traffic) -> Vec<Frame> {
        let first = |flow, service: Service| {
            Conversation::new(self.transport, client(NEW_CLIENTS, flow), service.load_balancer_address())
                .say(Client, Segment::Syn)
        };
        match traffic {
            Traffic::OneKnownFlow => self.known[..1].into(),
            Traffic::AllKnownFlows => self.known.clone(),
            Traffic::NewToOneService => (0..NEW_FLOWS).map(|flow| first(flow, Service(0))).collect(),
            Traffic::NewToAllServices => (0..NEW_FLOWS).map(|flow| first(flow, self.any_service())).collect(),
        }
    }

    fn time(&mut self, traffic: Traffic) -> Result<Timing> {
        let count = if traffic.opens() { NEW_FLOWS } else { KNOWN_PACKETS };
        self.feeder.set_frames(&self.frames(traffic))?;
        let (program, before) = (self.rig.program(Hook::Xdp)?, self.counts());
        let timing = Timing::of(&mut self.feeder, &program, Hook::Xdp, count, Action::Sent)?;
        self.end_batch(traffic, count, before).map(|()| timing)
    }

    /// Packets forwarded, and flows opened.
    pub fn counts(&self) -> [u64; 2] {
        [Event::ForwardedXdp, Event::FlowOpened].map(|event| self.rig.counted(event))
    }

    /// Checks what became of `count` packets since the counts were `before`, and forgets their new flows.
    pub fn end_batch(&self, traffic: Traffic, count: u32, before: [u64; 2]) -> Result<()> {
        let after = self.counts();
        let (forwarded, opened) = (after[0] - before[0], after[1] - before[1]);
        ensure!(
            forwarded == u64::from(count) && opened == if traffic.opens() { forwarded } else { 0 },
            "{}: of {count} packets, {forwarded} were forwarded and {opened} opened a flow; drops {:?}",
            traffic.name(),
            self.rig.drops()
        );
        if opened > 0 {
            self.rig.end_unkept_flows();
        }
        Ok(())
    }
}

/// A fresh port spreads each batch over other hash buckets.
fn client(first: Ipv4Addr, number: u32) -> SocketAddr {
    (nth_address(first, number), fastrand::u16(32768..)).into()
}
