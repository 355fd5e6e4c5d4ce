//! Connections that were opened under kube-proxy, when policy comes into force.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_lab::{Family, Outcome, SILENCE, TIMEOUT, Transport, Xdp, eventually};
use tidegate_scenarios::{Kept, Lab};

use super::moving::{clear_for_kube_proxy, start_tidegate};

/// `client` and `near` are isolated both ways, and no rule covers a Service's address or a node's.
const CLUSTER: &str = "
outside: {intruder: 198.51.100.7}
pods:
  client: {node: a}
  near: {node: a, labels: {app: web}}
  far: {node: b, labels: {app: web}}
  near-banned: {node: a}
  far-banned: {node: b}
services:
  local: {type: LoadBalancer, backends: [near]}
  remote: {type: LoadBalancer, backends: [far]}
  local-pair: {backends: [near, near-banned]}
  remote-pair: {backends: [far, far-banned]}
policies:
  client:
    podSelector: {matchLabels: {name: client}}
    policyTypes: [Ingress, Egress]
    egress:
      - to: [{podSelector: {matchLabels: {app: web}}}, {ipBlock: {cidr: outside}}]
        ports: [{port: 8080}, {port: 8080, protocol: UDP}]
  near:
    podSelector: {matchLabels: {name: near}}
    policyTypes: [Ingress, Egress]
    ingress: [{from: [{podSelector: {matchLabels: {name: client}}}, {ipBlock: {cidr: outside}}]}]
";

const ALLOWED: [&str; 9] = [
    "client -> local:80",
    "client -> remote:80",
    "client -> remote@node-a:80",
    "client -> outside:8080",
    "outside -> local@lb:80",
    "outside -> local@node-a:80",
    "outside -> remote@node-a:80",
    "node-a -> local:80",
    "node-a -> remote:80",
];
const PAIRS: [&str; 2] = ["client -> local-pair:80", "client -> remote-pair:80"];
const DENIED: [&str; 2] = ["intruder -> local@node-a:80", "near-banned -> local:80"];
/// Enough that chance never hides one of two backends.
const MOST_TRIES: usize = 60;
const MOST_KEPT: usize = 2000;

#[test]
fn older_connections_live_on_if_policy_allows_their_real_ends() -> Result<()> {
    let mut lab = Lab::with_shared_api_server(Xdp::Native)?;
    lab.play(CLUSTER)?;
    let (mut agent, mut proxy) = clear_for_kube_proxy(&mut lab)?;
    agent.flags.push("--check-period=1s".into());
    // However long the agent takes to start, netfilter must still know the idle flows.
    lab.host("node-a")?.netns.sysctl("net.netfilter.nf_conntrack_udp_timeout", "600")?;
    proxy.start()?;

    let (client_first, server_first) = (open(&lab)?, open(&lab)?);
    let meanwhile = opened_during(&lab, || start_tidegate(&mut agent))?;
    client_first.allowed.iter().chain(&meanwhile).try_for_each(Kept::expect_same_answer)?;
    server_first.allowed.iter().try_for_each(|kept| kept.expect_same_answer_unasked(&lab))?;
    expect_silence(&client_first.denied, |kept| kept.ask(SILENCE)).context("the client spoke first")?;
    expect_silence(&server_first.denied, |kept| kept.hear(&lab, SILENCE))
        .context("the server spoke first")?;

    proxy.stop()?;
    proxy.clean_up()?;
    let mut allowed = client_first.allowed.iter().chain(&server_first.allowed);
    allowed.try_for_each(Kept::expect_same_answer).context("with kube-proxy gone")?;
    datagrams_follow_their_service(&mut lab, &client_first.allowed)
}

fn expect_answer_from(kept: &Kept, server: &str) -> Result<()> {
    let outcome = kept.ask(TIMEOUT)?;
    ensure!(matches!(&outcome, Outcome::Answered(it) if it.server == server), "{kept}: now {outcome:?}");
    Ok(())
}

/// kube-proxy would have deleted netfilter's entries for a backend that leaves.
fn datagrams_follow_their_service(lab: &mut Lab, older: &[Kept]) -> Result<()> {
    let mut targets = Vec::new();
    for name in ["local", "local@node-a"] {
        targets.extend([lab.target(name, 80, Family::V4)?, lab.target(name, 80, Family::V6)?]);
    }
    lab.play("services: {local: {type: LoadBalancer, backends: [far]}}")?;
    let mut flows = older.iter().filter(|it| it.transport == Transport::Udp && targets.contains(&it.target));
    flows.try_for_each(|kept| match kept.client.as_str() {
        "node-a" => eventually(|| expect_answer_from(kept, "far")),
        _ => expect_answer_from(kept, "far"),
    })
}

struct Connections {
    allowed: Vec<Kept>,
    denied: Vec<Kept>,
}

fn open(lab: &Lab) -> Result<Connections> {
    let (mut allowed, mut denied) = (Kept::open_all(lab, &ALLOWED)?, Kept::open_all(lab, &DENIED)?);
    for first in Kept::open_all(lab, &PAIRS)? {
        let tries = (0..MOST_TRIES).map(|_| Kept::open(lab, &first.client, first.transport, first.target));
        let is_alike =
            |kept: &Result<Kept>| kept.as_ref().is_ok_and(|it| it.answer.server == first.answer.server);
        let other =
            tries.into_iter().find(|kept| !is_alike(kept)).context("one backend gets everything")??;
        for kept in [first, other] {
            if kept.answer.server.ends_with("-banned") { denied.push(kept) } else { allowed.push(kept) }
        }
    }
    Ok(Connections { allowed, denied })
}

/// Opens TCP connections and uses them all along. Returns the last ones, which saw the hooks come. An isolated pod may
/// lose the answer to a datagram that is on its way just then.
fn opened_during(lab: &Lab, change: impl FnOnce() -> Result<()> + Send) -> Result<Vec<Kept>> {
    let models = Kept::open_all(lab, &ALLOWED)?;
    let streams = models.iter().filter(|kept| kept.transport == Transport::Tcp);
    thread::scope(|scope| {
        let (changing, mut kept) = (scope.spawn(change), Vec::new());
        while !changing.is_finished() {
            let again = streams.clone().map(|it| Kept::open(lab, &it.client, it.transport, it.target));
            let new = again.collect::<Result<Vec<_>>>()?;
            kept.iter().rev().take(new.len()).try_for_each(Kept::expect_same_answer)?;
            kept.extend(new);
            kept.drain(..kept.len().saturating_sub(MOST_KEPT));
            thread::sleep(Duration::from_millis(20));
        }
        changing.join().expect("the change panicked").map(|()| kept)
    })
}

fn expect_silence(denied: &[Kept], speak: impl Fn(&Kept) -> Result<Outcome> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let outcomes = Vec::from_iter(denied.iter().map(|kept| (kept, scope.spawn(|| speak(kept)))));
        outcomes.into_iter().try_for_each(|(kept, outcome)| {
            let outcome = outcome.join().expect("a client does not panic")?;
            ensure!(outcome == Outcome::Silence, "{kept} is denied, but now {outcome:?}");
            Ok(())
        })
    })
}
