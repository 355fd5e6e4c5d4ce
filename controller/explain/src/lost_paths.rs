//! Which paths of the history a change would deny. Their pods may be gone, so each workload has a stand-in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use tidegate_api::history::{Entry, History, Party, Usage, Workload};
use tidegate_api::plan::{Effect, LostPath};
use tidegate_common::protocol;
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Direction, DomainName, Event, Name, NamedPort, Pod, Protocol};
use tidegate_core::{Decision, Engine};

use crate::explainer::{Explainer, decide, objection};
use crate::question::Question;
use crate::route::Places;
use crate::simulation::Simulation;

/// The stand-ins of this many paths are compiled together. More could break a quota that is meant for one node.
const PATHS_AT_ONCE: usize = 128;

/// Client, server, protocol, port, and whether it is IPv6.
type Ends<'a> = (&'a Party, &'a Party, &'a str, u16, bool);

struct Used<'a> {
    ends: Ends<'a>,
    domains: &'a [DomainName],
    service: Option<&'a String>,
    usage: Usage,
}

/// `policies` has those that reach the history's namespaces, and no pod. The worst effect comes first.
pub(crate) fn lost_paths<'a>(
    policies: &Engine,
    change: impl Iterator<Item = &'a Event>,
    history: &History,
    notes: &mut Vec<String>,
) -> Result<Vec<LostPath>> {
    use Event::{ClusterPolicy, Namespace, NetworkPolicy, PeerNode};
    let mut change = Vec::from_iter(change);
    if !history.paths.is_empty() && change.iter().any(|it| matches!(it, Event::Pod(_, Some(_)))) {
        notes.push(
            "The history has the labels that its pods had, so it does not judge a change to a Pod.".into(),
        );
    }
    change.retain(|it| matches!(it, NetworkPolicy(..) | ClusterPolicy(..) | Namespace(..) | PeerNode(..)));
    let mut lost = Vec::new();
    if change.is_empty() {
        return Ok(lost);
    }
    let used = used(history);
    let has = |is_such: fn(&Party) -> bool| used.iter().any(|it| is_such(it.ends.0) || is_such(it.ends.1));
    if has(|party| *party == Party::UnknownPod) {
        notes.push("The history has paths of an unknown pod, which cannot be judged.".into());
    }
    if has(|party| !edges(party).is_empty()) {
        notes.push("The history keeps many addresses as one block. That is judged by its two ends and its latest address.".into());
    }
    for paths in used.chunks(PATHS_AT_ONCE) {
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
            let at = |peer| {
                let mut questions = questions.clone();
                questions.iter_mut().for_each(|it| it.connection.peer = peer);
                questions
            };
            let others = [path.ends.0, path.ends.1].into_iter().flat_map(edges).map(at);
            let all = Vec::from_iter([questions.clone()].into_iter().chain(others));
            let effects = all.iter().filter_map(|questions| effect(before, after, questions));
            let Some((effect, question)) = effects.min_by_key(|(effect, _)| *effect) else { continue };
            let Used { ends: (client, server, protocol, port, _), domains, service, usage } = *path;
            let reason = objection(&explainer.explain(question), question.direction.as_str());
            let (client, server, protocol) = (client.clone(), server.clone(), protocol.into());
            lost.push(LostPath {
                effect,
                client,
                server,
                domains: domains.into(),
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

/// The first and the last address of a block that stands for many.
fn edges(party: &Party) -> Vec<IpAddr> {
    match party {
        Party::Block(it) if it.prefix_len() < it.max_prefix_len() => vec![it.network(), it.broadcast()],
        _ => Vec::new(),
    }
}

/// Each path that carried traffic, once. Two local pods' hooks have both counted its connections.
fn used(history: &History) -> Vec<Used<'_>> {
    let mut by_end = BTreeMap::<((Ends, &[DomainName]), Direction), Used>::new();
    for Entry { path, usage } in
        history.paths.iter().filter(|it| it.path.verdict != Verdict::Deny && !it.path.exempt)
    {
        let ends =
            (&path.client, &path.server, path.protocol.as_str(), path.port, usage.server_address.is_ipv6());
        let sum =
            by_end.entry(((ends, &path.domains), path.direction)).and_modify(|sum| sum.usage.add(*usage));
        let sum = sum.or_insert(Used { ends, domains: &path.domains, service: None, usage: *usage });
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
        let protocol = Protocol::from_name(name).map_or_else(|| name.parse().unwrap_or(icmp), |it| it as u8);
        let [client, server] = parties(path).map(|(party, direction, address)| {
            let pod = party.workload().and_then(|workload| self.pods.get(&(workload, direction, is_ipv6)));
            (pod.and_then(|(name, _)| engine.veth_of(name)), direction, pod.map_or(address, |it| it.1))
        });
        let question = |((veth, direction, _), (_, _, peer)): ((Option<_>, _, _), (_, _, _))| {
            let connection = tidegate_core::Question { interface: veth?, direction, peer, protocol, port };
            Some(Question { connection, names: path.domains.into() })
        };
        // A pod that nobody could name would be judged as a stranger.
        let is_known = |party: &Party| *party != Party::UnknownPod;
        let ends = [(client, server), (server, client)].into_iter();
        ends.filter(|_| is_known(path.ends.0) && is_known(path.ends.1)).filter_map(question).collect()
    }
}

fn pod(workload: &Workload, address: IpAddr) -> Pod {
    let port = |(name, protocol, port): &(String, String, u16)| {
        Some(NamedPort { name: name.into(), protocol: Protocol::from_name(protocol)?, port: *port })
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

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tidegate_core::{Config, Tables};
    use tidegate_kube::manifests;

    use super::*;

    #[test]
    fn a_block_of_many_clients_must_stay_allowed_beyond_its_latest() {
        let web = json!({"namespace": "shop", "kind": "Pod", "name": "web", "labels": {}, "ports": []});
        let time = "2026-01-01T00:00:00Z";
        let path = json!({
            "client": {"block": "192.0.2.0/24"}, "server": {"workload": web}, "protocol": "TCP", "port": 80,
            "direction": Direction::Ingress, "verdict": "allow", "policies": [], "exempt": false,
            "count": 1, "first": time, "last": time, "clientAddress": "192.0.2.1", "serverAddress": "10.244.1.2",
        });
        let history = History { paths: vec![serde_json::from_value(path).unwrap()], ..History::default() };
        let lost = |cidr| {
            let policy = json!({
                "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "web", "namespace": "shop"},
                "spec": {"podSelector": {}, "ingress": [{"from": [{"ipBlock": {"cidr": cidr}}]}]},
            });
            let change = manifests::parse("web.json", policy.to_string().as_bytes(), "").events;
            let (engine, mut notes) = (Engine::new(Config::default(), Tables::default()), Vec::new());
            (lost_paths(&engine, change.iter(), &history, &mut notes).unwrap().len(), notes.len())
        };
        assert_eq!(["192.0.2.0/24", "192.0.2.0/30"].map(lost), [(0, 1), (1, 1)]);
    }
}
