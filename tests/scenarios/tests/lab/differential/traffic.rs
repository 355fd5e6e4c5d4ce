//! Sends the same requests on both sides, and compares what comes back.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, ensure};
use tidegate_lab::{Answer, Outcome, SILENCE};
use tidegate_scenarios::{Hosts, Request, Twins};

/// Most of their time goes to waiting out silence.
const WORKERS: usize = 48;
const TRIES_A_ROUND: usize = 8;
/// Chance hides one backend of five from 200 tries once in 10^19 times.
const MOST_ROUNDS: usize = 25;
/// A busy machine can make an answer miss [`SILENCE`], but not this.
const LONG_SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seen {
    Answer { server: String, port: u16, source: IpAddr },
    Refusal,
    Silence,
    Error(io::ErrorKind),
}

pub type Outcomes = BTreeSet<Seen>;

/// The same backends must answer and see the same source, and both sides refuse or stay silent alike.
pub fn compare(twins: &Twins, requests: &[Request]) -> Result<()> {
    compare_by(twins, requests, super::exceptions::alike)
}

/// `alike` is given kube-proxy's outcomes, then Tidegate's.
pub fn compare_by(
    twins: &Twins,
    requests: &[Request],
    alike: impl Fn(&Request, &Outcomes, &Outcomes) -> bool + Sync,
) -> Result<()> {
    let (sides, queue) = (twins.sides(), Mutex::new(requests.iter()));
    let next = || queue.lock().expect("nothing panics under the lock").next();
    let work = || {
        let mut differences = Vec::new();
        while let Some(request) = next() {
            let alike = |[proxy, ours]: &[Outcomes; 2]| alike(request, proxy, ours);
            if alike(&observe(sides, request, SILENCE, alike)?) {
                continue;
            }
            let second_look = observe(sides, request, LONG_SILENCE, alike)?;
            if !alike(&second_look) {
                let (Request { client, transport, target }, [proxy, ours]) = (request, second_look);
                differences.push(format!(
                    "\n{client} -> {target} {transport:?}\n  kube-proxy: {proxy:?}\n  Tidegate:   {ours:?}"
                ));
            }
        }
        Ok(differences)
    };
    let differences: Result<Vec<_>> = thread::scope(|scope| {
        let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().expect("a worker panicked")).collect()
    });
    let mut differences = differences?.concat();
    differences.sort();
    ensure!(
        differences.is_empty(),
        "{} of {} differ:{}",
        differences.len(),
        requests.len(),
        differences.concat()
    );
    Ok(())
}

/// Tries until both sides are alike, or chance can no longer be why they are not.
fn observe(
    sides: [Hosts; 2],
    request: &Request,
    wait: Duration,
    alike: impl Fn(&[Outcomes; 2]) -> bool,
) -> Result<[Outcomes; 2]> {
    let mut outcomes = [Outcomes::new(), Outcomes::new()];
    for _ in 0..MOST_ROUNDS {
        for (hosts, seen) in sides.into_iter().zip(&mut outcomes) {
            for _ in 0..TRIES_A_ROUND {
                if !seen.contains(&Seen::Silence) {
                    seen.insert(ask(hosts, request, wait)?);
                }
            }
        }
        if alike(&outcomes) {
            break;
        }
    }
    Ok(outcomes)
}

fn ask(hosts: Hosts, request: &Request, wait: Duration) -> Result<Seen> {
    let connection = hosts.get(&request.client)?.open(request.transport, None, request.target)?;
    Ok(match connection.ask(wait) {
        Ok(Outcome::Answered(Answer { server, port, peer })) => {
            Seen::Answer { server, port, source: peer.ip() }
        }
        Ok(Outcome::Refused) => Seen::Refusal,
        Ok(Outcome::Silence) => Seen::Silence,
        Err(error) => Seen::Error(error.downcast::<io::Error>()?.kind()),
    })
}
