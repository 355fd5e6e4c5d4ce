//! Which paths of the history a change would deny. Their pods may be gone, so each workload has a stand-in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use tidegate_api::history::{Entry, History, Party, Usage, Workload};
use tidegate_api::plan::{Effect, LostPath};
use tidegate_common::protocol;
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Direction, Event, Name, NamedPort, Pod, Protocol};
use tidegate_core::{Decision, Engine, Question};

use crate::explainer::{Explainer, decide, objection};
use crate::route::Places;
use crate::simulation::Simulation;

/// The stand-ins of this many paths are compiled together. More could break a quota that is meant for one node.
const PATHS_AT_ONCE: usize = 128;

/// Client, server, protocol, port, and whether it is IPv6.
type Ends<'a> = (&'a Party, &'a Party, &'a str, u16, bool);

struct Used<'a> {
    ends: Ends<'a>,
    service: Option<&'a String>,
    usage: Usage,
}

/// `policies` has those that reach the history's namespaces, and no pod. The worst effect comes first.
pub(crate) fn lost_paths<'a>(
    policies: &Engine,
    change: impl Iterator<Item = &'a Event>,
    history: &History,
) -> Result<Vec<LostPath>> {
    use Event::{ClusterPolicy, Namespace, NetworkPolicy, PeerNode};
    let change = Vec::from_iter(
        change
            .filter(|it| matches!(it, NetworkPolicy(..) | ClusterPolicy(..) | Namespace(..) | PeerNode(..))),
    );
    let mut lost = Vec::new();
    if change.is_empty() {
        return Ok(lost);
    }
    for paths in used(history).chunks(PATHS_AT_ONCE) {
        let (mut before, cast) = (Simulation::of(policies.clone(), Places::default()), Cast::of(paths));
        before.observe(
            cast.pods
                .iter()
                .map(|(role, (name, address))| Event::Pod(name.clone(), Some(pod(role.0, *address)))),
        );
        before.attach(cast.pods.values().map(|(name, _)| name));
        before.sync()?;
        let mut after = before.clone();
        after.observe(change.iter().copied().cloned());
        after.sync()?;
        let (before, after) = (&before.engine, &after.engine);
        let explainer = Explainer::new(after);
        for path in paths {
            let questions = cast.questions(before, path);
            let Some((effect, question)) = effect(before, after, &questions) else { continue };
            let Used { ends: (client, server, protocol, port, _), service, usage } = *path;
            let reason = objection(&explainer.explain(question), question.direction.as_str());
            let (client, server, protocol) = (client.clone(), server.clone(), protocol.into());
            lost.push(LostPath {
                effect,
                client,
                server,
                protocol,
                port,
                service: service.cloned(),
                usage,
                reason,
            });
        }
    }
    lost.sort_by_key(|path| path.effect);
    Ok(lost)
}

/// Each path that carried traffic, once. Two local pods' hooks have both counted its connections.
fn used(history: &History) -> Vec<Used<'_>> {
    let mut by_end = BTreeMap::<(Ends, Direction), Used>::new();
    for Entry { path, usage } in
        history.paths.iter().filter(|it| it.path.verdict != Verdict::Deny && !it.path.exempt)
    {
        let ends =
            (&path.client, &path.server, path.protocol.as_str(), path.port, usage.server_address.is_ipv6());
        let sum = by_end.entry((ends, path.direction)).and_modify(|sum| sum.usage.add(*usage));
        let sum = sum.or_insert(Used { ends, service: None, usage: *usage });
        sum.service = sum.service.or(path.service.as_ref());
    }
    // Egress comes last, and knows the Service.
    BTreeMap::from_iter(by_end.into_iter().map(|((ends, _), used)| (ends, used))).into_values().collect()
}

/// The question at which a path that passes both its ends would stop passing.
fn effect<'a>(before: &Engine, after: &Engine, questions: &'a [Question]) -> Option<(Effect, &'a Question)> {
    [(Effect::Cut, false), (Effect::WouldDrop, true)].into_iter().find_map(|(effect, with_audited)| {
        let passes = |engine, question| {
            let (enforced, audited) = decide(engine, question);
            enforced.allows() && (!with_audited || audited.is_none_or(Decision::allows))
        };
        let failing = questions.iter().find(|question| !passes(after, question))?;
        questions.iter().all(|question| passes(before, question)).then_some((effect, failing))
    })
}

/// The stand-ins. A workload's replicas talk to each other, so it has one as a client and another as a server.
#[derive(Default)]
struct Cast<'a> {
    /// By workload, direction and whether it is IPv6.
    pods: BTreeMap<(&'a Workload, Direction, bool), (Name, IpAddr)>,
}

fn parties<'a>(
    &Used { ends: (client, server, ..), usage, .. }: &Used<'a>,
) -> [(&'a Party, Direction, IpAddr); 2] {
    [(client, Direction::Egress, usage.client_address), (server, Direction::Ingress, usage.server_address)]
}

impl<'a> Cast<'a> {
    /// A stand-in has the address of one of its pods, or the next that is free, since a rule may name their range.
    fn of(paths: &[Used<'a>]) -> Self {
        let all = || paths.iter().flat_map(parties);
        let mut taken = BTreeSet::from_iter(all().filter(|it| it.0.workload().is_none()).map(|it| it.2));
        let mut cast = Self::default();
        for (party, direction, mut address) in all() {
            let (Some(workload), number) = (party.workload(), cast.pods.len()) else { continue };
            cast.pods.entry((workload, direction, address.is_ipv6())).or_insert_with(|| {
                while !taken.insert(address) {
                    address = next(address);
                }
                (Name::new(&workload.namespace, &format!("{}#{number}", workload.name)), address)
            });
        }
        cast
    }

    /// One for each end that is a workload.
    fn questions(&self, engine: &Engine, path: &Used) -> Vec<Question> {
        let (_, _, name, port, is_ipv6) = path.ends;
        let icmp = if is_ipv6 { protocol::ICMPV6 } else { protocol::ICMP };
        let protocol = protocol_called(name).map_or_else(|| name.parse().unwrap_or(icmp), |it| it as u8);
        let [client, server] = parties(path).map(|(party, direction, address)| {
            let pod = party.workload().and_then(|workload| self.pods.get(&(workload, direction, is_ipv6)));
            (pod.and_then(|(name, _)| engine.veth_of(name)), direction, pod.map_or(address, |it| it.1))
        });
        let question = |((veth, direction, _), (_, _, peer)): ((Option<_>, _, _), (_, _, _))| {
            Some(Question { interface: veth?, direction, peer, protocol, port })
        };
        // A pod that nobody could name would be judged as a stranger.
        let is_known = |party: &Party| *party != Party::UnknownPod;
        let ends = [(client, server), (server, client)].into_iter();
        ends.filter(|_| is_known(path.ends.0) && is_known(path.ends.1)).filter_map(question).collect()
    }
}

fn protocol_called(name: &str) -> Option<Protocol> {
    Protocol::ALL.into_iter().find(|protocol| protocol.as_str() == name)
}

fn pod(workload: &Workload, address: IpAddr) -> Pod {
    let port = |(name, protocol, port): &(String, String, u16)| {
        Some(NamedPort { name: name.into(), protocol: protocol_called(protocol)?, port: *port })
    };
    let (labels, ports) =
        (workload.labels.clone().into_iter().collect(), workload.ports.iter().filter_map(port).collect());
    Pod { labels, ports, addresses: vec![address], ..Pod::default() }
}

fn next(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits().wrapping_add(1)).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits().wrapping_add(1)).into(),
    }
}
