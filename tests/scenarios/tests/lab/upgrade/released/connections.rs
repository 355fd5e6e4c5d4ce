//! Connections on every path, each of which must keep its backend and the source that this sees.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, TrySendError};
use std::thread::{self, Scope};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_scenarios::{Kept, Lab};

/// `client` and the local backends are isolated both ways, so each of their replies needs its flow.
pub const CLUSTER: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  near: {node: a, labels: {app: web}}
  near-2: {node: a, labels: {app: web}}
  far: {node: b, labels: {side: far}}
  far-2: {node: b, labels: {side: far}}
services:
  local: {type: LoadBalancer, backends: [near, near-2]}
  remote: {type: LoadBalancer, backends: [far, far-2]}
  unmasked: {type: LoadBalancer, backends: [near, near-2], spec: {externalTrafficPolicy: Local}}
  hairpin: {backends: [stranger]}
  sticky-busy: {type: NodePort, backends: [near, near-2, far, far-2], spec: {sessionAffinity: ClientIP}}
  sticky-idle: {type: NodePort, backends: [near, near-2, far, far-2], spec: {sessionAffinity: ClientIP}}
policies:
  client:
    podSelector: {matchLabels: {name: client}}
    policyTypes: [Ingress, Egress]
    egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [stranger]}}]}]
  web:
    podSelector: {matchLabels: {app: web}}
    policyTypes: [Ingress, Egress]
    ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [stranger]}}]}]
";

const PATHS: [&str; 14] = [
    "client -> local:80",
    "client -> remote:80",
    "client -> remote@node-a:80",
    "client -> near:80",
    "client -> far:80",
    "far -> near:80",
    "stranger -> hairpin:80",
    "outside -> local@node-a:80",
    "outside -> remote@node-a:80",
    "outside -> remote@lb:80",
    "outside -> unmasked@lb:80",
    "node-a -> local:80",
    "node-a -> remote:80",
    "node-a -> remote@node-a:80",
];
const STICKY_BUSY: [&str; 3] =
    ["client -> sticky-busy:80", "outside -> sticky-busy@node-a:80", "node-a -> sticky-busy:80"];
const STICKY_IDLE: [&str; 3] =
    ["client -> sticky-idle:80", "outside -> sticky-idle@node-a:80", "node-a -> sticky-idle:80"];

/// A UDP flow that still talks after this long is a lasting one.
const UNTIL_LASTING: Duration = Duration::from_millis(3100);
const PAUSE: Duration = Duration::from_millis(25);
const OPENED_IN_A_ROUND: usize = 4;
/// Some seconds' worth, so that whatever step comes, it finds connections that have had a single exchange.
const YOUNG: usize = 200;

fn expect_affinity(lab: &Lab, first: &Kept) -> Result<()> {
    let new = Kept::open(lab, &first.client, first.transport, first.target)?;
    ensure!(new.answer.server == first.answer.server, "affinity is lost: {first}, and now {new}");
    Ok(())
}

pub struct Idle {
    client_first: Vec<Kept>,
    server_first: Vec<Kept>,
    sticky: Vec<Kept>,
}

impl Idle {
    pub fn open(lab: &Lab) -> Result<Self> {
        let (client_first, server_first) = (Kept::open_all(lab, &PATHS)?, Kept::open_all(lab, &PATHS)?);
        let sticky = Kept::open_all(lab, &STICKY_IDLE)?;
        thread::sleep(UNTIL_LASTING);
        client_first.iter().chain(&server_first).chain(&sticky).try_for_each(Kept::expect_same_answer)?;
        Ok(Self { client_first, server_first, sticky })
    }

    pub fn check(self, lab: &Lab) -> Result<()> {
        self.sticky.iter().try_for_each(|kept| expect_affinity(lab, kept))?;
        self.client_first.iter().chain(&self.sticky).try_for_each(Kept::expect_same_answer)?;
        self.server_first.iter().try_for_each(|kept| kept.expect_same_answer_unasked(lab))
    }
}

/// Lasting connections that talk in every round, and new ones all along. It ends when it is dropped.
pub struct Busy(Receiver<Result<()>>);

impl Busy {
    pub fn start<'scope>(scope: &'scope Scope<'scope, '_>, lab: &'scope Lab) -> Result<Self> {
        let (lasting, sticky) = (Kept::open_all(lab, &PATHS)?, Kept::open_all(lab, &STICKY_BUSY)?);
        let (sender, rounds) = mpsc::sync_channel(0);
        scope.spawn(move || {
            let (mut models, mut sticky_models) = (lasting.iter().cycle(), sticky.iter().cycle());
            let mut young = VecDeque::new();
            let mut round = || {
                lasting.iter().chain(&sticky).try_for_each(Kept::expect_same_answer).context("a busy one")?;
                for model in models.by_ref().take(OPENED_IN_A_ROUND) {
                    young.push_back(Kept::open(lab, &model.client, model.transport, model.target)?);
                }
                let mut grown = young.drain(..young.len().saturating_sub(YOUNG));
                grown.try_for_each(|kept| kept.expect_same_answer()).context("a young one")?;
                sticky_models.by_ref().take(1).try_for_each(|kept| expect_affinity(lab, kept))
            };
            loop {
                match round() {
                    Err(fault) => break drop(sender.send(Err(fault))),
                    Ok(()) if matches!(sender.try_send(Ok(())), Err(TrySendError::Disconnected(_))) => break,
                    Ok(()) => thread::sleep(PAUSE),
                }
            }
        });
        Ok(Self(rounds))
    }

    /// Waits until every connection that is open now has spoken again. Fails with the first fault so far.
    pub fn whole_round(&self) -> Result<()> {
        (0..YOUNG / OPENED_IN_A_ROUND + 2).try_for_each(|_| self.0.recv().context("the traffic has ended")?)
    }
}
