//! Continuous traffic, allowed and denied, that counts what a fault loses and leaks.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};
use tidegate_lab::{Connection, Family, Host, Outcome, SILENCE, TIMEOUT, Transport};

use crate::Lab;

const PAUSE: Duration = Duration::from_millis(25);
/// An answer that comes later is found in the next round.
const GLANCE: Duration = Duration::from_micros(10);
/// Half an hour's worth.
const MOST_ROUNDS: usize = 72_000;
/// Enough to show what is wrong. Each takes [`TIMEOUT`].
const MOST_FAULTS: usize = 3;

/// Each round asks on a lasting TCP connection and a lasting UDP flow of every allowed path, in both
/// families, and on new ones of one path. Datagrams are never repeated, so one lost packet shows.
pub struct Traffic {
    between_rounds: SyncSender<()>,
    thread: JoinHandle<Result<Vec<String>>>,
}

struct Path {
    client: Host,
    target: SocketAddr,
    lasting: Vec<Connection>,
}

impl Traffic {
    /// A path is `CLIENT -> TARGET:PORT`, named as under `expect`. Returns after the first round.
    pub fn start(lab: &Lab, allowed: &[&str], denied: &[&str]) -> Result<Self> {
        let paths = |lines: &[&str], transports: &[Transport]| {
            let each = lines
                .iter()
                .flat_map(|line| Family::ALL.map(|family| Path::new(lab, line, family, transports)));
            each.collect::<Result<Vec<_>>>()
        };
        let (allowed, denied) =
            (paths(allowed, &[Transport::Tcp, Transport::Udp])?, paths(denied, &[Transport::Udp])?);
        ensure!(!allowed.is_empty() && !denied.is_empty(), "traffic needs an allowed and a denied path");
        let (between_rounds, waiting) = mpsc::sync_channel(0);
        let traffic =
            Self { between_rounds, thread: thread::spawn(move || run(&allowed, &denied, &waiting)) };
        traffic.whole_round();
        Ok(traffic)
    }

    /// Waits until a round has both begun and ended.
    pub fn whole_round(&self) {
        // If the traffic has ended, `finish` says why.
        let _ = (0..2).try_for_each(|_| self.between_rounds.send(()));
    }

    /// Fails unless nothing was lost and nothing leaked.
    pub fn finish(self) -> Result<()> {
        self.whole_round();
        drop(self.between_rounds);
        let faults = self.thread.join().expect("the traffic does not panic")?;
        ensure!(faults.is_empty(), "{}", faults.join("\n"));
        Ok(())
    }
}

impl Path {
    fn new(lab: &Lab, line: &str, family: Family, transports: &[Transport]) -> Result<Self> {
        // Below the ports of other connections, which come round again in a long test.
        static NEXT_PORT: AtomicU16 = AtomicU16::new(10_300);
        let (client, target) = lab.path(line, family)?;
        let client = lab.host(client)?.as_client();
        let open =
            |&transport| client.open(transport, Some(NEXT_PORT.fetch_add(1, Ordering::Relaxed)), target);
        let lasting = transports.iter().map(open).collect::<Result<_>>()?;
        Ok(Self { client, target, lasting })
    }

    fn fault(&self, what: &str, outcome: &Outcome) -> String {
        format!("{what}: {} -> {}: {outcome:?}", self.client.name, self.target)
    }

    fn lost(&self, kind: &str, outcome: Outcome) -> Option<String> {
        (!matches!(outcome, Outcome::Answered(_))).then(|| self.fault(&format!("lost on a {kind}"), &outcome))
    }

    fn leaked(&self, outcome: Outcome) -> Option<String> {
        matches!(outcome, Outcome::Answered(_)).then(|| self.fault("leaked", &outcome))
    }
}

fn run(allowed: &[Path], denied: &[Path], waiting: &Receiver<()>) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for round in 0..MOST_ROUNDS {
        for path in allowed {
            for (kind, connection) in ["lasting connection", "lasting flow"].into_iter().zip(&path.lasting) {
                faults.extend(path.lost(kind, connection.ask(TIMEOUT)?));
            }
        }
        let path = &allowed[round % allowed.len()];
        for (kind, transport) in [("new connection", Transport::Tcp), ("new flow", Transport::Udp)] {
            faults.extend(path.lost(kind, path.client.ask(transport, path.target, TIMEOUT)?));
        }
        for path in denied {
            faults.extend(path.leaked(path.lasting[0].ask(GLANCE)?));
        }
        if faults.len() >= MOST_FAULTS || waiting.recv_timeout(PAUSE) == Err(RecvTimeoutError::Disconnected) {
            for (path, wait) in denied.iter().zip([SILENCE].into_iter().chain(std::iter::repeat(GLANCE))) {
                faults.extend(path.leaked(path.lasting[0].listen(wait)?));
            }
            return Ok(faults);
        }
    }
    anyhow::bail!("the test did not end")
}
