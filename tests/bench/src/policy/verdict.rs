//! Times a new flow at a pod's veth, on two nodes that differ only in their number of policies.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_common::{DropReason, Event};
use tidegate_lab::objects::manifest;
use tidegate_packets::craft::{SYN, tcp};
use tidegate_packets::{Action, Device, Hook, Rig, Yardsticks};

use super::objects::{Objects, PORT, REPLICAS, Workload, local_address, own_policy};
use super::place_local_pods;
use crate::objects::nth_address;
use crate::timing::{Comparison, Timing, compare, stay_on_this_cpu};

const FLOWS: u16 = 5000;
pub const RULES: u32 = 10_000;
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
    progress!("Timing new flows under 1 policy and under {}", objects.policies().count());
    Rig::with(|small| {
        Rig::with(|large| {
            stay_on_this_cpu()?;
            let pods = manifest(objects.namespaces().chain(objects.pods()));
            let policies = [manifest([own_policy(LOCAL)]), manifest(objects.policies())];
            place_local_pods(small)?;
            place_local_pods(large)?;
            small.apply(&(pods.clone() + &policies[0]))?;
            large.apply(&(pods + &policies[1]))?;
            let feeder = RefCell::new(Yardsticks::load()?);
            let both = |(name, hook, action)| {
                let port = if action == Action::Pass { PORT } else { PORT + 1 };
                let peer = || (objects.address(PEERS, fastrand::u32(..REPLICAS)), port);
                let time = |rig: &mut Rig| time(rig, &mut feeder.borrow_mut(), hook, action, peer);
                compare(name, || time(small), || time(large))
            };
            TRAFFIC.into_iter().map(both).collect()
        })
    })
}

/// One pod under one egress rule beside [`RULES`] of them, each for an address and a port of its own.
pub fn with_many_rules(objects: Objects) -> Result<Vec<Comparison>> {
    progress!("Timing new flows under 1 rule and under {RULES}");
    let peer = |rule: u32| (nth_address(Ipv4Addr::new(100, 64, 0, 1), rule * 7), 1024 + rule as u16);
    let policy = |rules: &[u32]| {
        let rule = |&rule: &u32| {
            let (address, port) = peer(rule);
            json!({"to": [{"ipBlock": {"cidr": format!("{address}/32")}}], "ports": [{"port": port}]})
        };
        let mut policy = own_policy(LOCAL);
        policy["metadata"]["name"] = json!(format!("from-{}", rules[0]));
        policy["spec"]["egress"] = rules.iter().map(rule).collect::<Value>();
        policy
    };
    let load = |rig: &mut Rig, rules| {
        place_local_pods(rig)?;
        let rules: Vec<_> = (0..rules).collect();
        rig.apply(&manifest(rules.chunks(100).map(policy).chain([objects.pod(LOCAL, 0)])))
    };
    Rig::with(|small| {
        Rig::with(|large| {
            stay_on_this_cpu()?;
            load(small, 1)?;
            load(large, RULES)?;
            let feeder = RefCell::new(Yardsticks::load()?);
            let time = |rig: &mut Rig, rules| {
                let (hook, peer) = (Hook::From(Device::Client), || peer(fastrand::u32(..rules)));
                time(rig, &mut feeder.borrow_mut(), hook, Action::Pass, peer)
            };
            let both = |(name, rules)| compare(name, || time(small, 1), || time(large, rules));
            [("new flows, by one rule", 1), ("new flows, over all rules", RULES)]
                .into_iter()
                .map(both)
                .collect()
        })
    })
}

/// Times new flows with peers, and the servers' ports, that `peer` picks.
fn time(
    rig: &mut Rig,
    feeder: &mut Yardsticks,
    hook: Hook,
    action: Action,
    peer: impl Fn() -> (Ipv4Addr, u16),
) -> Result<Timing> {
    let first_port = fastrand::u16(32768..u16::MAX - FLOWS);
    let syn = |flow| {
        let (local, (peer, port)) = (local_address(0), peer());
        let (from, to) = if matches!(hook, Hook::From(_)) { (local, peer) } else { (peer, local) };
        tcp(SocketAddr::from((from, first_port + flow)), SocketAddr::from((to, port)), SYN).frame()
    };
    feeder.set_frames(&(0..FLOWS).map(syn).collect::<Vec<_>>())?;
    let denials = |rig: &Rig| rig.dropped(DropReason::PolicyEgress) + rig.dropped(DropReason::PolicyIngress);

    let before = (denials(rig), rig.counted(Event::FlowOpened));
    let timing = Timing::of(feeder, &rig.program(hook)?, hook, FLOWS.into(), action)?;
    let (denied, opened) = (denials(rig) - before.0, rig.counted(Event::FlowOpened) - before.1);
    rig.end_unkept_flows();
    let expected = if action == Action::Pass { (0, FLOWS.into()) } else { (FLOWS.into(), 0) };
    ensure!((denied, opened) == expected, "of {FLOWS} new flows, {denied} were denied and {opened} opened");
    Ok(timing)
}
