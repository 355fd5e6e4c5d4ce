//! `round-robin` and `least-connection`, and the counts behind them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use bytemuck::{bytes_of, pod_read_unaligned};
use tidegate::bpf::{DryRun, Loads};
use tidegate_common::{Load, MemberKey, Settings};
use tidegate_core::Config;
use tidegate_core::model::{Direction, Protocol};
use tidegate_lab::objects::Edit;
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::conversation::Segment::Syn;
use tidegate_packets::conversation::Speaker::Client;
use tidegate_packets::conversation::{Conversation, SHORT_CONNECTION, Transport};
use tidegate_packets::craft::{RST, SYN, tcp, udp};
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{NODE_PORT, PORT, edited_service, pods};
use tidegate_packets::{CLIENT, Device, Family, Hook, Host, NODE, OUTSIDE, Rig, SERVICE};

use crate::from_scratch;

const FROM_POD: Hook = Hook::From(Device::Client);

pub fn backends(count: u8) -> Vec<Host> {
    Vec::from_iter((1..=count).map(|last| Host(Ipv4Addr::new(10, 2, 0, last))))
}

fn balanced(algorithm: &str, spec: &str, count: u8) -> String {
    pods() + &edited_service(spec, &backends(count), |it| it.annotation("tidegate.io/algorithm", algorithm))
}

/// The backend of a pod's SYN.
fn connect(rig: &mut Rig, family: Family, port: u16) -> IpAddr {
    ends(&rig.expect(Pass, FROM_POD, &tcp(CLIENT.at(family, port), SERVICE.at(family, PORT), SYN).frame()))
        .1
        .ip()
}

/// What the programs pick by, which must be what the agent finds in the tables.
#[track_caller]
pub fn counts(rig: &Rig) -> BTreeMap<IpAddr, u64> {
    let mut counts = BTreeMap::new();
    let note = |key: &[u8], load: &[u8]| {
        counts.insert(pod_read_unaligned::<MemberKey>(key), pod_read_unaligned::<Load>(load).connections());
    };
    rig.map("backend_loads").visit(note).unwrap();
    counts.retain(|_, open| *open > 0);
    assert_eq!(counts, Loads::of(&rig.pin_dir).connections().unwrap());
    counts.into_iter().map(|(key, open)| (key.backend.address.ip(), open)).collect()
}

pub fn total(rig: &Rig) -> u64 {
    counts(rig).values().sum()
}

#[test]
fn round_robin_takes_turns_whichever_hook_asks() {
    from_scratch(&Config::default(), &[balanced("round-robin", "", 5)], |rig, family| {
        let mut picked = Vec::new();
        for port in 40_000..40_030 {
            let syn = tcp(OUTSIDE.at(family, port), NODE.at(family, NODE_PORT), SYN).frame();
            picked.push(match port % 3 {
                0 => connect(rig, family, port),
                1 => ends(&rig.expect(Sent, Hook::Xdp, &syn)).1.ip(),
                _ => ends(&rig.expect(Sent, Hook::UplinkIngress, &syn)).1.ip(),
            });
            // Neither a repeated SYN nor a question takes a turn.
            connect(rig, family, 40_002);
            let (source, destination) = (CLIENT.ip(family), SERVICE.at(family, PORT));
            let (veth, direction, protocol) = (Device::Client.index(), Direction::Egress, Protocol::Tcp);
            rig.programs
                .dry_run(&DryRun { veth, direction, source, destination, protocol, from_node: false })
                .unwrap();
        }
        // The first repetition came before its original.
        picked.remove(2);
        let lap = Vec::from_iter(backends(5).iter().map(|it| it.ip(family)));
        assert_eq!(picked[1..], Vec::from_iter(lap.into_iter().cycle().skip(2).take(28)));
    });
}

#[test]
fn affinity_comes_first_and_counts() {
    from_scratch(
        &Config::default(),
        &[balanced("least-connection", "sessionAffinity: ClientIP,", 4)],
        |rig, family| {
            let first = connect(rig, family, 40_000);
            assert!((40_001..40_010).all(|port| connect(rig, family, port) == first));
            assert_eq!(counts(rig), [(first, 10)].into());
        },
    );
}

#[test]
fn least_connection_is_exact_up_to_16_backends_and_even_above() {
    for (count, most_apart) in [(16, 0), (40, 10)] {
        from_scratch(&Config::default(), &[balanced("least-connection", "", count)], |rig, family| {
            let ports = 40_000..40_000 + 20 * u16::from(count);
            let picked = Vec::from_iter(ports.map(|port| connect(rig, family, port)));
            let open = counts(rig);
            let (least, most) = (open.values().min().unwrap(), open.values().max().unwrap());
            assert!(open.len() == usize::from(count) && most - least <= most_apart, "{open:?}");
            if most_apart == 0 {
                for (port, &backend) in (40_000..).zip(&picked[..20]) {
                    rig.expect(
                        Pass,
                        FROM_POD,
                        &tcp(CLIENT.at(family, port), SERVICE.at(family, PORT), RST).frame(),
                    );
                    assert_eq!(connect(rig, family, port + 10_000), backend);
                }
            }
        });
    }
}

#[test]
fn a_count_follows_closes_reuse_timeouts_and_restarts() {
    from_scratch(&Config::default(), &[balanced("least-connection", "", 3)], |rig, family| {
        // The second takes the first's ports.
        for _ in 0..2 {
            let mut talk =
                Conversation::new(Transport::Tcp, CLIENT.at(family, 40_000), SERVICE.at(family, PORT));
            let open = SHORT_CONNECTION.map(|(speaker, segment)| {
                let hook = [FROM_POD, Hook::To(Device::Client)][speaker as usize];
                let left_as = ends(&rig.expect(Pass, hook, &talk.say(speaker, segment)));
                if (speaker, segment) == (Client, Syn) {
                    talk.arrives_as(left_as);
                }
                total(rig)
            });
            assert_eq!(open, [1, 1, 1, 1, 1, 1, 0, 0]);
        }

        connect(rig, family, 40_001);
        rig.expect(Pass, FROM_POD, &udp(CLIENT.at(family, 40_001), SERVICE.at(family, PORT), 8).frame());
        let successor = rig.successor(&[]).unwrap();
        let old = std::mem::replace(&mut rig.programs, successor);
        connect(rig, family, 40_002);
        rig.programs = old;
        for (seconds, open) in [(0, 3), (31, 2), (121, 0)] {
            rig.age_flows(seconds);
            Loads::of(&rig.pin_dir).settle().unwrap();
            assert_eq!(rig.flows().iter().filter(|it| it.life.is_open()).count(), open);
            assert_eq!(Loads::of(&rig.pin_dir).connections().unwrap().values().sum::<u64>(), open as u64);
            counts(rig);
        }
    });
}

#[test]
fn a_count_follows_evictions_and_the_agent_mends_any_error() -> Result<()> {
    Rig::with_capacities(Settings::DEFAULT, &["flows=3072", "flows_pending=1024"], |rig| {
        rig.apply(&balanced("least-connection", "", 3))?;
        (30_000..36_000).for_each(|port| _ = connect(rig, Family::V4, port));
        let before = counts(rig);
        assert!((1500..=2048).contains(&total(rig)), "{before:?}");

        let map = rig.map("backend_loads");
        for ((key, value), error) in rig.snapshot()["backend_loads"].iter().zip([0, 100, 200]) {
            let mut load: Load = pod_read_unaligned(value);
            load.opened = load.opened + error - 100;
            map.put(key, bytes_of(&load))?;
        }
        Loads::of(&rig.pin_dir).settle()?;
        assert_eq!(counts(rig), before);

        rig.apply(&balanced("least-connection", "", 0))?;
        rig.age_flows(121);
        Loads::of(&rig.pin_dir).settle()?;
        assert_eq!(map.count()?, 0);
        Ok(())
    })
}
