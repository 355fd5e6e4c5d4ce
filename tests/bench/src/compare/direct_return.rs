//! Packets a second of open TCP connections through a NodePort, with SNAT and with direct server return.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use serde::Serialize;
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self, manifest};
use tidegate_lab::{Agent, Cluster, Source, UPLINK, Xdp, tidegate_binary};
use tidegate_packets::conversation::Segment::{Ack, Data, Syn};
use tidegate_packets::conversation::Speaker::Client;
use tidegate_packets::conversation::{Conversation, SHORT_CONNECTION, Transport};

use super::lane::{Lane, frontend};
use super::{Dataplane, probes};
use crate::objects::nth_address;
use crate::report::table;
use crate::spread::Spread;

const CONNECTIONS: u32 = 10_000;
const BACKENDS: u32 = 10;
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const ROUNDS: usize = 15;
const PASSES: usize = 8;

/// Millions a second for each core.
#[derive(Serialize)]
pub struct Rates {
    snat: Spread,
    dsr: Spread,
    ratio: Spread,
}

pub fn measure() -> Result<Rates> {
    progress!("Timing packets with SNAT and with direct server return");
    let (mut snat, mut dsr) = (Balancer::new("snat")?, Balancer::new("dsr")?);
    let rounds = (0..ROUNDS)
        .map(|_| Ok([snat.millions_a_second()?, dsr.millions_a_second()?]))
        .collect::<Result<Vec<_>>>()?;
    let spread = |figure: fn(&[f64; 2]) -> f64| Spread::of(rounds.iter().map(figure));
    Ok(Rates { snat: spread(|it| it[0]), dsr: spread(|it| it[1]), ratio: spread(|it| it[1] / it[0]) })
}

pub fn show(rates: Option<&Rates>) -> String {
    let row = |Rates { snat, dsr, ratio }: &Rates| {
        let [snat, dsr, ratio] = [snat, dsr, ratio].map(|spread| format!("{spread:.2}"));
        ["Clients' packets, million a second for each core".into(), snat, dsr, ratio]
    };
    table(["Measure", "SNAT", "Direct server return", "Ratio"], rates.into_iter().map(row))
}

/// A node whose agent is paused, and a segment of each of its connections.
struct Balancer {
    lane: Lane,
    frames: Vec<Vec<u8>>,
    _agent: Agent,
    _cluster: Cluster,
}

impl Balancer {
    fn new(forwarding: &str) -> Result<Self> {
        let cluster = Cluster::new(Xdp::Native)?;
        let (file, node) =
            (cluster.folder().join("entrance.yaml"), objects::node(Node::A.name(), [Node::A.address()], &[]));
        fs::write(&file, manifest(probes::entrance(BACKENDS).into_iter().chain([node])))?;
        let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(file));
        agent.flags.extend(["--algorithm=maglev".into(), format!("--forwarding={forwarding}")]);
        agent.start()?;
        agent.wait_ready()?;
        agent.wait_for_uplink(UPLINK)?;
        let mut lane = Lane::through(&cluster, Dataplane::Tidegate)?;

        let connect = |number| {
            Conversation::new(Transport::Tcp, (nth_address(FIRST_CLIENT, number), 40_000).into(), frontend())
        };
        let mut connections = Vec::from_iter((0..CONNECTIONS).map(connect));
        let say = |connections: &mut [Conversation], segment| {
            Vec::from_iter(connections.iter_mut().map(|it| it.say(Client, segment)))
        };
        if forwarding == "dsr" {
            [Syn, Ack]
                .into_iter()
                .try_for_each(|segment| lane.send_unwatched(&say(&mut connections, segment)))?;
            let wrapped = agent.metrics()?.by("event", "tidegate_dsr_packets_total")?["wrapped"];
            ensure!(wrapped >= u64::from(CONNECTIONS), "{wrapped} packets were wrapped");
        } else {
            lane.open(&mut connections, &SHORT_CONNECTION[..3])?;
        }
        agent.pause()?;
        let mut frames = say(&mut connections, Data);
        fastrand::shuffle(&mut frames);
        Ok(Self { lane, frames, _agent: agent, _cluster: cluster })
    }

    fn millions_a_second(&mut self) -> Result<f64> {
        self.lane.deliver(&self.frames)?;
        let nanoseconds = (0..PASSES).map(|_| self.lane.deliver(&self.frames)).sum::<Result<f64>>()?;
        Ok((PASSES * self.frames.len()) as f64 * 1e3 / nanoseconds)
    }
}
