//! Which backend the programs pick under Maglev. Each rig is another node.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use tidegate_lab::objects::Edit;
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{NODE_PORT, PORT, edited_service, pods};
use tidegate_packets::{CLIENT, Device, Family, Hook, Host, NODE, OUTSIDE, Rig, SERVICE};

const FLOWS: u16 = 60;

fn hashed(spec: &str, hosts: impl IntoIterator<Item = u8>) -> String {
    let backends = Vec::from_iter(hosts.into_iter().map(|last| Host(Ipv4Addr::new(10, 2, 0, last))));
    pods() + &edited_service(spec, &backends, |service| service.annotation("tidegate.io/maglev", "true"))
}

/// On a new node that has seen these versions of the Service: the backends of outside flows, and of a pod's.
fn choices(history: &[String], hook: Hook) -> Result<[Vec<IpAddr>; 2]> {
    Rig::with(|rig| {
        history.iter().try_for_each(|version| rig.apply(version).map(drop))?;
        let [mut outside, mut inside] = [Vec::new(), Vec::new()];
        for (family, port) in Family::ALL.into_iter().flat_map(|it| (0..FLOWS).map(move |n| (it, 40000 + n)))
        {
            let (client, frontend) = (OUTSIDE.at(family, port), NODE.at(family, NODE_PORT));
            let first = if port % 2 == 0 { udp(client, frontend, 8) } else { tcp(client, frontend, SYN) };
            outside.push(ends(&rig.expect(Sent, hook, &first.frame())).1.ip());
            let syn = tcp(CLIENT.at(family, port), SERVICE.at(family, PORT), SYN).frame();
            inside.push(ends(&rig.expect(Pass, Hook::From(Device::Client), &syn)).1.ip());
        }
        Ok([outside, inside])
    })
}

fn distinct(backends: &[IpAddr]) -> usize {
    BTreeSet::from_iter(backends).len()
}

#[test]
fn every_node_picks_the_same_backend_for_an_outside_flow() -> Result<()> {
    let [long, _] = choices(&[hashed("", 1..=20)], Hook::Xdp)?;
    assert_eq!(long, choices(&[hashed("", 3..=9), hashed("", 1..=20)], Hook::UplinkIngress)?[0]);
    let [outside, inside] = choices(&[hashed("", 1..=4)], Hook::Xdp)?;
    let [other_outside, other_inside] =
        choices(&[hashed("", 3..=9), hashed("", 1..=4)], Hook::UplinkIngress)?;
    assert_eq!((distinct(&outside), &outside), (8, &other_outside));
    assert_ne!(inside, other_inside, "pods are balanced at random");
    Ok(())
}

#[test]
fn under_affinity_every_node_picks_the_same_backend_for_a_client() -> Result<()> {
    let sticky = [hashed("sessionAffinity: ClientIP,", 1..=50)];
    let ([outside, _], [other, _]) = (choices(&sticky, Hook::Xdp)?, choices(&sticky, Hook::Xdp)?);
    // Each family and protocol has a set of its own, with the same backends.
    assert_eq!((distinct(&outside), outside), (2, other));
    Ok(())
}

#[test]
fn a_flow_whose_row_is_missing_gets_some_backend() -> Result<()> {
    Rig::with(|rig| {
        rig.apply(&hashed("", 1..=2))?;
        let rows = rig.map("maglev_rows");
        rig.snapshot()["maglev_rows"].keys().try_for_each(|key| rows.delete(key))?;
        let choose = |port| {
            let syn = tcp(OUTSIDE.at(Family::V4, port), NODE.at(Family::V4, NODE_PORT), SYN);
            ends(&rig.expect(Sent, Hook::Xdp, &syn.frame())).1.ip()
        };
        assert_eq!(distinct(&Vec::from_iter((40000..40000 + FLOWS).map(choose))), 2);
        Ok(())
    })
}
