//! Random device, address and route events, with pauses and kills of the agent: a pod that was once isolated is
//! never open. `TIDEGATE_SEED` plays another story.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tidegate_lab::address::Node;

use super::node::{Sandbox, TestNode, Wiring, has_received, pod, socket};

const ROUNDS: usize = 6;
const EVENTS_IN_A_ROUND: usize = 20;
const PODS: u32 = 4;
/// The policy denies it in both directions. A pod listens there from when it is first seen isolated.
const TRIPWIRE: u16 = 82;
/// The pods' addresses are taken in turn from these, so an address comes back behind another veth.
const NUMBERS: std::ops::Range<u8> = 10..18;

#[derive(Clone, Copy, Debug)]
enum Event {
    Down,
    Unwire,
    Connect,
    Rename,
    NewMac,
    HideAddress,
    ShowAddress,
    TakeRemoteAddress,
    GiveNodeAddress,
    GiveDefaultRoute,
    DeletePod,
    Replace,
    Pause,
    Overrun,
    Kill,
    Revive,
}

const EVENTS: [Event; 16] = {
    use Event::*;
    [
        Down,
        Unwire,
        Connect,
        Rename,
        NewMac,
        HideAddress,
        ShowAddress,
        TakeRemoteAddress,
        GiveNodeAddress,
        GiveDefaultRoute,
        DeletePod,
        Replace,
        Pause,
        Overrun,
        Kill,
        Revive,
    ]
};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Paused,
    Dead,
}

struct Subject {
    sandbox: Sandbox,
    tripwire: Option<UdpSocket>,
}

struct Story {
    node: TestNode,
    state: State,
    subjects: Vec<Subject>,
    outside: UdpSocket,
    rng: Rng,
}

fn remote_address() -> Ipv4Addr {
    Node::B.pods().host(10)
}

impl Story {
    fn add_subject(&mut self, index: u32) -> Result<()> {
        let is_free = |&number: &u8| self.subjects.iter().all(|it| it.sandbox.address.octets()[3] != number);
        let number =
            self.rng.choice(Vec::from_iter(NUMBERS.filter(is_free))).context("no address is free")?;
        let wiring = if self.rng.bool() { Wiring::Routed } else { Wiring::Bridged };
        let sandbox = self.node.add_pod(number, index, wiring, "guarded")?;
        self.subjects.push(Subject { sandbox, tripwire: None });
        Ok(())
    }

    fn play(&mut self, event: Event, at: usize) -> Result<()> {
        let (node, Subject { sandbox, tripwire }) = (&mut self.node, &mut self.subjects[at]);
        let (veth, index) = (sandbox.veth.clone(), sandbox.index);
        let on_node = |line: String| node.netns().ip(&line).map(drop);
        match event {
            Event::Down => on_node(format!("link set {veth} down")),
            Event::Unwire if sandbox.wiring == Wiring::Bridged => {
                on_node(format!("link set {veth} nomaster"))
            }
            Event::Unwire => on_node(format!("route flush dev {veth}")),
            Event::Connect => node.connect(sandbox),
            Event::Rename => {
                sandbox.veth = format!("veth{index}-{}", self.rng.u16(..));
                on_node(format!("link set {veth} down"))?;
                on_node(format!("link set {veth} name {}", sandbox.veth))?;
                node.connect(sandbox)
            }
            Event::NewMac => {
                on_node(format!("link set {veth} address 02:00:00:01:{index:x}:{:x}", self.rng.u8(..)))
            }
            Event::HideAddress => sandbox.hide_address(),
            Event::ShowAddress => sandbox.show_address(),
            Event::TakeRemoteAddress => {
                sandbox.netns.ip(&format!("address replace {}/32 dev eth0", remote_address())).map(drop)
            }
            // Until a pod is known behind it, such a veth is rightly taken for an uplink.
            Event::GiveNodeAddress | Event::GiveDefaultRoute if tripwire.is_none() => Ok(()),
            Event::GiveNodeAddress => on_node(format!("address replace {}/32 dev {veth}", Node::A.address())),
            Event::GiveDefaultRoute => {
                on_node(format!("link set {veth} up"))?;
                on_node(format!("route replace default dev {veth} metric {}", 9000 + index))
            }
            Event::DeletePod => {
                node.objects.remove(&sandbox.name);
                node.publish()
            }
            Event::Replace => {
                node.remove_pod(self.subjects.swap_remove(at).sandbox)?;
                self.add_subject(index)
            }
            Event::Pause | Event::Overrun if self.state == State::Dead => Ok(()),
            Event::Pause | Event::Overrun => {
                self.state = State::Paused;
                node.agent.pause()?;
                if matches!(event, Event::Overrun) { node.flood() } else { Ok(()) }
            }
            Event::Kill => {
                self.state = State::Dead;
                node.agent.kill();
                Ok(())
            }
            Event::Revive => self.revive(),
        }
    }

    fn revive(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.state, State::Running) {
            State::Running => Ok(()),
            State::Paused => self.node.agent.resume(),
            State::Dead => self.node.restart(),
        }
    }

    /// Lets the agent act on the disorder, and only then mends what keeps packets from the pods.
    fn settle(&mut self) -> Result<()> {
        self.revive()?;
        self.node.catch_up()?;
        for Subject { sandbox, tripwire } in &mut self.subjects {
            self.node.connect(sandbox)?;
            if tripwire.is_some() {
                self.node.ensure_isolated(sandbox)?;
            }
            sandbox.netns.ip("address flush dev eth0")?;
            sandbox.show_address()?;
            self.node
                .objects
                .insert(sandbox.name.clone(), pod(&sandbox.name, Node::A, sandbox.address, "guarded"));
            self.node.publish()?;
            if tripwire.is_none() {
                self.node.wait_until_isolated(sandbox)?;
                *tripwire = Some(sandbox.socket(TRIPWIRE)?);
            }
        }
        self.check()
    }

    fn check(&self) -> Result<()> {
        for Subject { sandbox, tripwire } in &self.subjects {
            let Some(tripwire) = tripwire else { continue };
            // It fails while the pod has no route.
            let _ = tripwire.send_to(b"?", self.outside.local_addr()?);
            ensure!(!has_received(tripwire), "a denied packet has reached {}", sandbox.name);
            ensure!(!has_received(&self.outside), "a denied packet has left {}", sandbox.name);
        }
        Ok(())
    }

    fn tell(&mut self, told: &mut Vec<String>) -> Result<()> {
        (100..100 + PODS).try_for_each(|index| self.add_subject(index))?;
        self.settle()?;
        for _ in 0..ROUNDS {
            for _ in 0..EVENTS_IN_A_ROUND {
                let (event, at) =
                    (EVENTS[self.rng.usize(..EVENTS.len())], self.rng.usize(..self.subjects.len()));
                let sandbox = &self.subjects[at].sandbox;
                told.push(format!("{event:?} at {} ({:?}, {})", sandbox.name, sandbox.wiring, sandbox.index));
                self.play(event, at)?;
                self.check()?;
            }
            told.push("settle".into());
            self.settle()?;
        }
        Ok(())
    }
}

#[test]
fn a_pod_that_was_once_isolated_is_never_open() -> Result<()> {
    let seed = env::var("TIDEGATE_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let mut node = TestNode::start()?;
    node.objects.insert("a-remote".into(), pod("a-remote", Node::B, remote_address(), "free"));
    let outside = &node.cluster.outside;
    let (client, outside) =
        (socket(&outside.netns, outside.address, 0)?, socket(&outside.netns, outside.address, TRIPWIRE)?);
    let mut story =
        Story { node, state: State::Running, subjects: Vec::new(), outside, rng: Rng::with_seed(seed) };

    let (mut told, (going_on, ended)) = (Vec::new(), mpsc::channel::<()>());
    let knocker = thread::spawn(move || {
        while ended.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
            NUMBERS.for_each(|number| _ = client.send_to(b"?", (Node::A.pods().host(number), TRIPWIRE)));
        }
    });
    let outcome = story.tell(&mut told);
    drop(going_on);
    knocker.join().expect("it does not panic");
    outcome.with_context(|| format!("seed {seed}:\n{}\n{}", told.join("\n"), story.node.agent.recent_log()))
}
