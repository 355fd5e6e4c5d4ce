//! A small table that two CPUs turn over many times.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::thread;

use anyhow::Result;
use bytemuck::pod_read_unaligned;
use tidegate_common::table::{FlowRecord, Group, State, hash, phase};
use tidegate_common::{FlowKey, Settings, Tuple, protocol, side};
use tidegate_packets::Action::Pass;
use tidegate_packets::Device::Client;
use tidegate_packets::conversation::{Conversation, SHORT_CONNECTION, Transport};
use tidegate_packets::craft::udp;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{PORT, pods, service};
use tidegate_packets::{CLIENT, Family::V4, Hook, REMOTE, Rig, SERVICE, Yardsticks};

const SETTINGS: Settings = Settings { flow_rate: u32::MAX, ..Settings::DEFAULT };
const CAPACITIES: [&str; 2] = ["flows=1024", "flows_pending=1024"];
const FLOWS: u16 = 4096;
const PACKETS: u32 = 100_000;

#[test]
fn two_cpus_leave_the_index_whole_and_evict_no_kept_flow() -> Result<()> {
    Rig::with_capacities(SETTINGS, &CAPACITIES, |rig| {
        rig.apply(&(pods() + &service("", &[REMOTE])))?;
        let frontend = SERVICE.at(V4, PORT);
        for port in 1000..1100 {
            let mut talk = Conversation::new(Transport::Tcp, CLIENT.at(V4, port), frontend);
            let [syn, answer, ack, ..] = SHORT_CONNECTION;
            let syn = talk.say(syn.0, syn.1);
            talk.arrives_as(ends(&rig.expect(Pass, Hook::From(Client), &syn)));
            rig.expect(Pass, Hook::To(Client), &talk.say(answer.0, answer.1));
            rig.expect(Pass, Hook::From(Client), &talk.say(ack.0, ack.1));
        }
        let (kept, program) = (rig.kept_flows(), rig.program(Hook::From(Client))?);
        assert_eq!(kept.len(), 100);

        let mut feeders = [Yardsticks::load()?, Yardsticks::load()?];
        for (feeder, first) in feeders.iter_mut().zip([10_000, 20_000]) {
            let frame = |port| udp(CLIENT.at(V4, port), frontend, 8).frame();
            feeder.set_frames(&Vec::from_iter((first..first + FLOWS).map(frame)))?;
        }
        thread::scope(|scope| {
            for feeder in &mut feeders {
                scope.spawn(|| feeder.feed(&program, Hook::From(Client), PACKETS).unwrap());
            }
        });
        expect_whole_index(rig)?;
        assert_eq!((rig.kept_flows(), rig.drops()), (kept, Vec::new()));
        Ok(())
    })
}

#[test]
fn a_flow_whose_bucket_is_full_takes_the_place_of_another() -> Result<()> {
    Rig::with_capacities(SETTINGS, &CAPACITIES, |rig| {
        rig.apply(&pods())?;
        let state: State = pod_read_unaligned(&rig.map("flow_state").get(&[0; 4])?.unwrap());
        let bucket = |source: SocketAddr, destination: SocketAddr, side| {
            let (source_port, destination_port) = (source.port().into(), destination.port().into());
            let (source, destination) = (source.ip().into(), destination.ip().into());
            let tuple = Tuple { source, destination, source_port, destination_port };
            let hash = hash(&FlowKey { tuple, protocol: protocol::UDP, side, _pad: [0; 2] }, state.seed);
            ((hash >> 32) * u64::from(state.active)) >> 32
        };
        // Whether the request's key falls into the first bucket, and whether the reply's does.
        for wanted in [[true, false], [false, true], [true, true], [false, true], [true, true]] {
            let all = (1..).flat_map(|server| (1..u16::MAX).map(move |port| (port, server)));
            let all = all.map(|(port, server)| (CLIENT.at(V4, port), REMOTE.at(V4, server)));
            let mut crowding = all.filter(|&(client, server)| {
                [bucket(client, server, side::IN) == 0, bucket(server, client, side::OUT) == 0] == wanted
            });
            for (client, server) in crowding.by_ref().take(if wanted == [true; 2] { 2 } else { 40 }) {
                rig.expect(Pass, Hook::From(Client), &udp(client, server, 8).frame());
                let is_its = |flow: &FlowRecord| flow.request.tuple.source_port.number == client.port();
                assert!(rig.flows().iter().any(is_its), "{wanted:?}");
            }
        }
        expect_whole_index(rig)
    })
}

/// Each slot has a key of its record, and each flow has two slots.
fn expect_whole_index(rig: &Rig) -> Result<()> {
    let state: State = pod_read_unaligned(&rig.map("flow_state").get(&[0; 4])?.unwrap());
    let mut groups = Vec::<Group>::new();
    rig.map("flow_table").visit(|_, value| groups.push(pod_read_unaligned(value)))?;
    let records = Vec::from_iter(groups.iter().flat_map(|group| group.flows));
    let (mut slots, mut strays) = (vec![0; records.len()], 0);
    for group in &groups {
        let mut tags = BTreeSet::new();
        for slot in group.index.iter().filter(|slot| slot.tag != 0) {
            let record = &records[slot.record as usize];
            let is_own =
                [record.request, record.reply].iter().any(|key| hash(key, state.seed) as u32 | 1 == slot.tag);
            slots[slot.record as usize] += usize::from(is_own);
            strays += usize::from(!is_own || !tags.insert(slot.tag));
        }
    }
    let lost =
        records.iter().zip(slots).filter(|(record, slots)| record.life.phase != phase::FREE && *slots != 2);
    assert_eq!((strays, lost.count()), (0, 0), "stray slots, and flows that lack one");
    Ok(())
}
