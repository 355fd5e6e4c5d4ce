//! Tries a step's expectations with real sockets.

use std::collections::{BTreeSet, HashMap};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tidegate_lab::{Answer, Connection, Outcome, SILENCE, TIMEOUT, eventually};

use crate::Hosts;
use crate::check::{Check, Expected, HeldKey, Probe, Reply, report};
use crate::world::World;

/// Enough to notice, nearly always, a third backend where two are expected.
const FEWEST_REQUESTS: usize = 12;
/// Enough that chance never hides one backend among a handful.
const MOST_REQUESTS: usize = 300;

/// Each open connection, with its last answer.
pub type Held = HashMap<HeldKey, (Connection, Option<Answer>)>;

impl Hosts<'_> {
    /// New connections are tried all at once, held ones in the order of the story.
    pub(crate) fn try_all(&self, probes: &[Probe], world: &World, held: &mut Held) -> Result<()> {
        thread::scope(|scope| {
            let fresh = probes.iter().filter(|probe| probe.check.held.is_none());
            let fresh: Vec<_> =
                fresh.map(|probe| (probe, scope.spawn(|| self.sample(probe, world)))).collect();
            let in_order = probes.iter().filter_map(|probe| Some((probe, probe.held_key()?)));
            let in_order = in_order.map(|(probe, key)| (probe, self.try_held(probe, key, world, held)));
            let fresh =
                fresh.into_iter().map(|(probe, thread)| (probe, thread.join().expect("a probe panicked")));
            report(in_order.chain(fresh))
        })
    }

    /// Tries each check until it holds.
    pub(crate) fn wait_for(&self, checks: &[Check], world: &World) -> Result<()> {
        Probe::all(checks, world)?.iter().try_for_each(|probe| {
            eventually(|| self.try_once(probe, world, SILENCE / 4)).with_context(|| probe.to_string())
        })
    }

    /// One request on a new connection.
    fn try_once(&self, probe: &Probe, world: &World, wait: Duration) -> Result<()> {
        judge_one(probe, self.open(probe)?.ask(wait)?, world)
    }

    fn sample(&self, probe: &Probe, world: &World) -> Result<()> {
        let servers = match &probe.check.expected {
            Expected::Answered { servers, .. } => servers.len(),
            Expected::Sticky(_) => 1,
            _ => return self.try_once(probe, world, wait_for(probe)),
        };
        let mut replies = BTreeSet::new();
        for request in 1..=MOST_REQUESTS {
            let outcome = self.open(probe)?.ask(TIMEOUT)?;
            replies.insert(reply(outcome.answer().with_context(|| format!("request {request}"))?));
            if request >= FEWEST_REQUESTS && replies.len() >= servers {
                break;
            }
        }
        probe.judge(&Vec::from_iter(replies), world)
    }

    fn try_held(&self, probe: &Probe, key: HeldKey, world: &World, held: &mut Held) -> Result<()> {
        let (connection, mut last) = match held.remove(&key) {
            Some(open) => open,
            None => (self.open(probe)?, None),
        };
        let outcome = if probe.check.server_speaks {
            let last = last.as_ref().context("the connection is not open")?;
            self.get(&last.server)?.repeat(probe.transport, last)?;
            connection.listen(wait_for(probe))?
        } else {
            connection.ask(wait_for(probe))?
        };
        if let Outcome::Answered(answer) = &outcome {
            last = Some(answer.clone());
        }
        held.insert(key, (connection, last));
        judge_one(probe, outcome, world)
    }

    fn open(&self, probe: &Probe) -> Result<Connection> {
        self.get(&probe.check.client)?.open(probe.transport, probe.check.client_port, probe.target)
    }
}

fn wait_for(probe: &Probe) -> Duration {
    if probe.check.expected.is_silence() { SILENCE } else { TIMEOUT }
}

fn reply(answer: Answer) -> Reply {
    Reply { server: answer.server, port: answer.port, client: answer.peer.ip() }
}

fn judge_one(probe: &Probe, outcome: Outcome, world: &World) -> Result<()> {
    match (outcome, &probe.check.expected) {
        (Outcome::Answered(answer), _) => probe.judge(&[reply(answer)], world),
        (Outcome::Refused, Expected::Refused) => Ok(()),
        (Outcome::Silence, expected) if expected.is_silence() => Ok(()),
        (outcome, _) => bail!("{outcome:?}"),
    }
}

/// Silence may be a lost packet, and a refusal may be the node's own: the counters show that it was Tidegate.
pub fn ensure_counted(probes: &[Probe], drops: impl Fn(&str) -> u64) -> Result<()> {
    for (expected, counted) in [
        (Expected::Dropped, drops("policy_ingress") + drops("policy_egress")),
        (Expected::Refused, drops("no_backend")),
        (Expected::Filtered, drops("source_range")),
        (Expected::Stranded, drops("no_local_backend")),
    ] {
        let seen = probes.iter().filter(|probe| probe.check.expected == expected).count() as u64;
        ensure!(counted >= seen, "{seen} connections were {expected:?}, but the agents counted {counted}");
    }
    Ok(())
}
