//! Counts what each step of a test costs: datagrams that get no answer, and changes of a card's carrier.

use std::net::UdpSocket;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tidegate_lab::TIMEOUT;
use tidegate_lab::address::{Node, OUTSIDE};

use super::node::{LOCAL, REMOTE, TestNode};
use super::paths::is_linux_6_1;

const PAUSE: Duration = Duration::from_millis(50);
const FEWEST_ROUNDS: u64 = 10;
/// Ten minutes' worth.
const MOST_ROUNDS: u64 = 12_000;
const LOST_TO_A_QDISC: u64 = 3;

/// Ports of node A: its own server's, which is no Service, and that with the NodePorts.
pub const OTHER_TRAFFIC: &[u16] = &[80];
pub const ALL_TRAFFIC: &[u16] = &[80, LOCAL, REMOTE];

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub lost: u64,
    /// A flap is two.
    pub carrier_changes: u64,
}

/// It prints its table when it is dropped, so also after a failure.
pub struct Meter {
    title: String,
    rows: Vec<String>,
    /// Of each datagram.
    pub bytes: usize,
}

impl Meter {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), rows: Vec::new(), bytes: 32 }
    }

    /// As [`Self::count`], for a step that must cost nothing.
    pub fn free(
        &mut self,
        node: &mut TestNode,
        name: &str,
        ports: &[u16],
        step: impl FnOnce(&mut TestNode) -> Result<()>,
    ) -> Result<()> {
        let cost = self.count(node, name, ports, step)?;
        ensure!(cost.lost == 0 && cost.carrier_changes == 0, "{name}: {cost:?}\n{}", node.agent.recent_log());
        Ok(())
    }

    /// For a step that adds or deletes a qdisc on Linux 6.1. The kernel stops the device's queues for that moment.
    pub fn free_but_for_qdisc(
        &mut self,
        node: &mut TestNode,
        name: &str,
        step: impl FnOnce(&mut TestNode) -> Result<()>,
    ) -> Result<()> {
        let most_lost = if is_linux_6_1()? { LOST_TO_A_QDISC } else { 0 };
        let cost = self.count(node, name, OTHER_TRAFFIC, step)?;
        ensure!(
            cost.lost <= most_lost && cost.carrier_changes == 0,
            "{name}: {cost:?}\n{}",
            node.agent.recent_log()
        );
        Ok(())
    }

    /// Sends from outside to each port, from before the step until the link works after it. Nothing is sent twice.
    pub fn count(
        &mut self,
        node: &mut TestNode,
        name: &str,
        ports: &[u16],
        step: impl FnOnce(&mut TestNode) -> Result<()>,
    ) -> Result<Cost> {
        let open = |&port: &u16| {
            let socket = node.cluster.outside.netns.run(|| UdpSocket::bind((OUTSIDE, 0)))?;
            socket.connect((Node::A.address(), port))?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        };
        let (sockets, datagram) = (ports.iter().map(open).collect::<Result<Vec<_>>>()?, vec![0; self.bytes]);
        let (before, started) = (node.carrier_changes()?, Instant::now());
        let (stop, stopped) = mpsc::channel::<()>();
        let (outcome, (sent, answered)) = thread::scope(|scope| {
            let sender = scope.spawn(move || exchange(&sockets, &datagram, &stopped));
            thread::sleep(2 * PAUSE);
            let outcome = step(node).and_then(|()| node.wait_for_link());
            drop(stop);
            (outcome, sender.join().expect("the sender does not panic"))
        });
        outcome.with_context(|| format!("{name}\n{}", node.agent.recent_log()))?;
        let cost =
            Cost { lost: sent.saturating_sub(answered), carrier_changes: node.carrier_changes()? - before };
        let seconds = started.elapsed().as_secs();
        self.rows
            .push(format!("{name:<28} {sent:>6} {:>6} {:>15} {seconds:>7}", cost.lost, cost.carrier_changes));
        Ok(cost)
    }

    pub fn note(&mut self, text: String) {
        self.rows.push(format!("({text})"));
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        println!(
            "\n  {:<28}   SENT   LOST CARRIER CHANGES SECONDS\n  {}",
            self.title,
            self.rows.join("\n  ")
        );
    }
}

/// Returns how many were sent, and how many answered.
fn exchange(sockets: &[UdpSocket], datagram: &[u8], stopped: &mpsc::Receiver<()>) -> (u64, u64) {
    let collect = || {
        let waiting =
            |socket: &UdpSocket| std::iter::from_fn(|| socket.recv(&mut [0; 128]).ok()).count() as u64;
        sockets.iter().map(waiting).sum::<u64>()
    };
    let (mut sent, mut answered) = (0, 0);
    for round in 0..MOST_ROUNDS {
        // One that cannot be sent is lost too.
        sockets.iter().for_each(|socket| _ = socket.send(datagram));
        sent += sockets.len() as u64;
        thread::sleep(PAUSE);
        answered += collect();
        if round >= FEWEST_ROUNDS
            && stopped.recv_timeout(Duration::ZERO) == Err(RecvTimeoutError::Disconnected)
        {
            break;
        }
    }
    let ended = Instant::now();
    while answered < sent && ended.elapsed() < TIMEOUT / 2 {
        thread::sleep(PAUSE);
        answered += collect();
    }
    (sent, answered)
}
