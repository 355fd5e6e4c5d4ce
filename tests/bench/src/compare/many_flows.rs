//! Packets a second through a NodePort, on a node with a million UDP flows and on one with 10,000.

use std::collections::VecDeque;
use std::fs;
use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tidegate::bpf::Counters;
use tidegate_common::Event;
use tidegate_lab::address::Node;
use tidegate_lab::objects::manifest;
use tidegate_lab::{Agent, Cluster, Source, UPLINK, Xdp, tidegate_binary};
use tidegate_packets::conversation::Segment::Data;
use tidegate_packets::conversation::Speaker::{Client, Server};
use tidegate_packets::conversation::{Conversation, Transport};

use super::lane::{Lane, frontend};
use super::{Dataplane, probes};
use crate::objects::nth_address;
use crate::report::{table, verdict};
use crate::spread::Spread;
use crate::timing::LASTING;

const FEW: usize = 10_000;
const MANY: usize = 1_000_000;
/// Two entries for each flow, with a quarter to spare, and room for those that are not lasting yet.
const CAPACITY: &str = "--map-capacity=flows=2500000,flows_pending=1000000";
/// Each needs a source port for a hundredth of the flows.
const BACKENDS: u32 = 100;
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const CLIENTS: usize = 1 << 17;
const ROUNDS: usize = 15;
/// In each round. The larger node goes on where its last round ended.
const PACKETS: usize = 200_000;
const TARGET: f64 = 0.7;

/// Millions a second for each core.
#[derive(Serialize)]
pub struct Rates {
    few: Spread,
    many: Spread,
    ratio: Spread,
}

pub fn measure() -> Result<Rates> {
    let mut many = Balancer::new(MANY, &[CAPACITY])?;
    let mut few = Balancer::new(FEW, &[])?;
    progress!("Timing packets of {FEW} flows and of {MANY}");
    let round = |round| anyhow::Ok([few.millions_a_second(round)?, many.millions_a_second(round)?]);
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let spread = |figure: fn(&[f64; 2]) -> f64| Spread::of(rounds.iter().map(figure));
    Ok(Rates { few: spread(|it| it[0]), many: spread(|it| it[1]), ratio: spread(|it| it[1] / it[0]) })
}

pub fn show(rates: Option<&Rates>) -> String {
    let row = |Rates { few, many, ratio }: &Rates| {
        let target = verdict(format!("at least {TARGET}"), ratio.median >= TARGET);
        let [few, many, ratio] = [few, many, ratio].map(|spread| format!("{spread:.2}"));
        ["NodePort, million packets a second for each core".into(), few, many, ratio, target]
    };
    table(["Measure", "10,000 flows", "1,000,000 flows", "Ratio", "Target"], rates.into_iter().map(row))
}

/// A node whose agent is paused, and its lasting flows.
struct Balancer {
    lane: Lane,
    /// A client's datagram for each flow, in random order. They lie side by side, to spare the caches.
    frames: Vec<[u8; 64]>,
    counters: Counters,
    /// The count of new flows before the first round. While they are young, about one in a million gives way to another.
    opened: u64,
    _agent: Agent,
    _cluster: Cluster,
}

impl Balancer {
    fn new(flows: usize, flags: &[&str]) -> Result<Self> {
        progress!("Opening {flows} flows");
        let cluster = Cluster::new(Xdp::Native)?;
        let file = cluster.folder().join("entrance.yaml");
        fs::write(&file, manifest(probes::entrance(BACKENDS)))?;
        let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(file));
        agent.flags.extend(flags.iter().map(ToString::to_string));
        agent.start()?;
        agent.wait_ready()?;
        agent.wait_for_uplink(UPLINK)?;
        let mut lane = Lane::through(&cluster, Dataplane::Tidegate)?;
        agent.pause()?;
        let frames = open(&mut lane, flows)?;
        let counters = Counters::open(&agent.pin_dir)?;
        let opened = counters.events(Event::FlowOpened)?;
        ensure!(opened.abs_diff(flows as u64) < 10, "{flows} flows were opened {opened} times");
        Ok(Self { lane, frames, counters, opened, _agent: agent, _cluster: cluster })
    }

    fn millions_a_second(&mut self, round: usize) -> Result<f64> {
        let parts = PACKETS / FEW;
        let batches = self.frames.chunks(FEW).cycle().skip(round * parts).take(parts);
        let nanoseconds = batches.map(|frames| self.lane.deliver(frames)).sum::<Result<f64>>()?;
        let again = self.counters.events(Event::FlowOpened)? - self.opened;
        ensure!(again == 0, "{again} lasting flows were opened again");
        Ok(PACKETS as f64 * 1e3 / nanoseconds)
    }
}

/// Each flow has an answer, and talks again once that makes it a lasting one.
fn open(lane: &mut Lane, flows: usize) -> Result<Vec<[u8; 64]>> {
    let (mut frames, mut young) = (Vec::with_capacity(flows), VecDeque::new());
    for first in (0..flows).step_by(FEW) {
        let flow = |number: usize| {
            let client =
                (nth_address(FIRST_CLIENT, (number % CLIENTS) as u32), 40_000 + (number / CLIENTS) as u16);
            Conversation::new(Transport::Udp, client.into(), frontend())
        };
        let mut batch = Vec::from_iter((first..first + FEW).map(flow));
        lane.open(&mut batch, &[(Client, Data), (Server, Data), (Client, Data)])?;
        for flow in &mut batch {
            frames.push(flow.say(Client, Data).try_into().ok().context("a frame is not of 64 bytes")?);
        }
        young.push_back((Instant::now(), first));

        let is_last = frames.len() == flows;
        while let Some((opened, first)) =
            young.pop_front_if(|(opened, _)| is_last || opened.elapsed() > LASTING)
        {
            sleep(LASTING.saturating_sub(opened.elapsed()));
            lane.deliver(&frames[first..first + FEW])?;
        }
    }
    fastrand::shuffle(&mut frames);
    Ok(frames)
}
