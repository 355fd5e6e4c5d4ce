//! Times a new flow at a pod's veth, on two nodes that differ only in their number of policies.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tidegate_common::DropReason;
use tidegate_packets::craft::{SYN, tcp};
use tidegate_packets::{Action, Device, Hook, Rig};

use super::objects::{Objects, PORT, REPLICAS, Workload, local_address, own_policy};
use super::place_local_pods;
use crate::objects::manifest;
use crate::timing::{Comparison, Timing, compare, forget_pending, stay_on_this_cpu};

const FLOWS: u16 = 2000;
/// The pod behind [`Device::Client`], and its peers.
const LOCAL: Workload = Workload { namespace: 0, app: 0 };
const PEERS: Workload = Workload { namespace: 0, app: 1 };

/// A denied flow makes no entry, so nearly all of its time is the verdict's.
const TRAFFIC: [(&str, Hook, Action); 4] = [
    ("from a pod, allowed", Hook::From(Device::Client), Action::Pass),
    ("to a pod, allowed", Hook::To(Device::Client), Action::Pass),
    ("from a pod, denied", Hook::From(Device::Client), Action::Drop),
    ("to a pod, denied", Hook::To(Device::Client), Action::Drop),
];

pub fn measure(objects: Objects) -> Result<Vec<Comparison>> {
    eprintln!("==> Policy: loading 1 policy beside {}", objects.policies().count());
    Rig::with(|small| {
        Rig::with(|large| {
            stay_on_this_cpu()?;
            let pods = manifest(objects.namespaces().chain(objects.pods()));
            let policies = [manifest([own_policy(LOCAL)]), manifest(objects.policies())];
            place_local_pods(small)?;
            place_local_pods(large)?;
            small.apply(&(pods.clone() + &policies[0]))?;
            large.apply(&(pods + &policies[1]))?;
            let both = |(name, hook, action)| {
                compare(name, || time(small, objects, hook, action), || time(large, objects, hook, action))
            };
            TRAFFIC.into_iter().map(both).collect()
        })
    })
}

fn time(rig: &mut Rig, objects: Objects, hook: Hook, action: Action) -> Result<Timing> {
    let port = if action == Action::Pass { PORT } else { PORT + 1 };
    let first_port = fastrand::u16(32768..u16::MAX - FLOWS);
    let syn = |flow| {
        let (local, peer) = (local_address(0), objects.address(PEERS, fastrand::u32(..REPLICAS)));
        let (from, to) = if matches!(hook, Hook::From(_)) { (local, peer) } else { (peer, local) };
        tcp(SocketAddr::from((from, first_port + flow)), SocketAddr::from((to, port)), SYN).frame()
    };
    let frames: Vec<_> = (0..FLOWS).map(syn).collect();
    let denials = |rig: &Rig| rig.dropped(DropReason::PolicyEgress) + rig.dropped(DropReason::PolicyIngress);

    let before = denials(rig);
    let timing = Timing::of(rig, hook, &frames, action)?;
    let (denied, opened) = ((denials(rig) - before) as usize, forget_pending(rig)? / 2);
    let expected = if action == Action::Pass { (0, frames.len()) } else { (frames.len(), 0) };
    ensure!((denied, opened) == expected, "of {FLOWS} new flows, {denied} were denied and {opened} opened");
    Ok(timing)
}
