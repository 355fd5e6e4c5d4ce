//! Which of a node's open connections a change would cut, here or at their other end.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use tidegate_api::answer::Party;
use tidegate_api::plan::{Affected, Effect};
use tidegate_common::protocol;
use tidegate_core::connection::{Connection, State};
use tidegate_core::model::{Direction, Name, Protocol};
use tidegate_core::{Decision, Engine};

use crate::explainer::{Explainer, decide, objection};
use crate::question::Question;
use crate::simulation::Simulation;

/// Each costs a compilation of its policies, before and after.
const MOST_REMOTE_PODS: usize = 500;

/// What a client asked for.
pub(crate) type Destination = (SocketAddr, Protocol);

/// `flows` are those at this node's pods. The simulations gain the pods at their other ends.
pub(crate) fn affected(
    [before, after]: [&mut Simulation; 2],
    mut flows: Vec<Connection>,
    services: &BTreeMap<Destination, Name>,
    keeps_connections: bool,
    notes: &mut Vec<String>,
) -> Result<Vec<Affected>> {
    flows.retain(is_open);
    let peers = flows.iter().filter_map(|flow| before.engine.pod_at(flow.peer()));
    let remote: BTreeSet<Name> = peers.filter(|pod| before.engine.veth_of(pod).is_none()).cloned().collect();
    if remote.len() > MOST_REMOTE_PODS {
        let count = remote.len();
        notes.push(format!(
            "Of {count} peers on other nodes, {MOST_REMOTE_PODS} were checked; plan there too."
        ));
    }
    let remote: BTreeSet<_> = remote.into_iter().take(MOST_REMOTE_PODS).collect();
    for simulation in [&mut *before, &mut *after] {
        simulation.attach(&remote);
        simulation.sync()?;
    }

    let (places, before, after) = (&before.places, &before.engine, &after.engine);
    let explainer = Explainer::new(after);
    // Only the client's hook knows the Service, and the server's may be the one that objects.
    let services: BTreeMap<_, _> =
        flows.iter().filter_map(|flow| Some((group_of(flow), services.get(&destination(flow)?)?))).collect();
    let mut groups: BTreeMap<_, (Affected, BTreeSet<u16>)> = BTreeMap::new();
    for flow in &flows {
        for connection in questions(before, flow, &remote) {
            let learnt = places.memory(Some(connection.interface)).at(connection.peer)?;
            let question = Question { connection, names: learnt.into_iter().map(|it| it.name).collect() };
            let Some(mut effect) = effect(before, after, flow, &question) else { continue };
            if effect == Effect::Cut && keeps_connections && flow.state != State::New {
                effect = Effect::Kept;
            }
            let key = group_of(flow);
            let describe = || {
                let party = |end: SocketAddr| party(before, end.ip());
                Affected {
                    effect,
                    count: 0,
                    client: party(flow.client),
                    server: party(flow.server),
                    protocol: protocol_name(flow.protocol),
                    port: question.port,
                    service: services.get(&key).map(|name| name.to_string()),
                    reason: objection(&explainer.explain(&question), question.direction.as_str()),
                }
            };
            let (group, client_ports) = groups.entry(key).or_insert_with(|| (describe(), BTreeSet::new()));
            if effect < group.effect {
                *group = describe();
            }
            // A connection between two local pods is listed at both.
            client_ports.insert(flow.client.port());
            group.count = client_ports.len();
        }
    }
    let mut affected: Vec<_> = groups.into_values().map(|(group, _)| group).collect();
    affected.sort_by_key(|group| group.effect);
    Ok(affected)
}

fn group_of(flow: &Connection) -> (IpAddr, IpAddr, u8, u16) {
    (flow.client.ip(), flow.server.ip(), flow.protocol, port_of(flow, flow.server))
}

/// A UDP flow counts as open before it is answered, and a TCP attempt does not.
fn is_open(flow: &Connection) -> bool {
    let is_attempt = flow.state == State::New && flow.protocol == protocol::TCP && !flow.is_picked_up;
    let is_judged = !flow.is_exempt || flow.client.ip() == flow.server.ip();
    flow.pod.is_some() && is_judged && flow.state != State::Closed && !is_attempt
}

/// At the pod's own veth, and at its peer's if that is on another node.
fn questions(
    engine: &Engine,
    flow: &Connection,
    remote: &BTreeSet<Name>,
) -> impl Iterator<Item = tidegate_core::Question> {
    let port = port_of(flow, flow.server);
    let here = flow.pod.map(|(interface, direction)| tidegate_core::Question {
        interface,
        direction,
        peer: flow.peer(),
        protocol: flow.protocol,
        port,
    });
    let there = here.and_then(|here| {
        let interface = engine.veth_of(engine.pod_at(here.peer).filter(|pod| remote.contains(pod))?)?;
        let peer = if here.direction == Direction::Egress { flow.client.ip() } else { flow.server.ip() };
        Some(tidegate_core::Question { interface, direction: here.direction.opposite(), peer, ..here })
    });
    here.into_iter().chain(there)
}

fn effect(before: &Engine, after: &Engine, flow: &Connection, question: &Question) -> Option<Effect> {
    let mut reversed = question.clone();
    reversed.connection.direction = question.direction.opposite();
    reversed.connection.port = port_of(flow, flow.client);
    let allows = |engine, with_audited: bool| {
        let passes = |question| {
            let (enforced, audited) = decide(engine, question);
            enforced.allows() && (!with_audited || audited.is_none_or(Decision::allows))
        };
        passes(question) || (flow.is_picked_up && passes(&reversed))
    };
    let is_lost = |with_audited| allows(before, with_audited) && !allows(after, with_audited);
    if is_lost(false) { Some(Effect::Cut) } else { is_lost(true).then_some(Effect::WouldDrop) }
}

fn port_of(flow: &Connection, end: SocketAddr) -> u16 {
    Protocol::from_number(flow.protocol).map_or(0, |_| end.port())
}

fn protocol_name(number: u8) -> String {
    match (Protocol::from_number(number), number) {
        (Some(protocol), _) => protocol.to_string(),
        (_, protocol::ICMP | protocol::ICMPV6) => "ICMP".into(),
        _ => format!("protocol {number}"),
    }
}

fn party(engine: &Engine, address: IpAddr) -> Party {
    Party { address, pod: engine.pod_at(address).map(Name::to_string) }
}

pub(crate) fn destination(flow: &Connection) -> Option<Destination> {
    Some((flow.destination, Protocol::from_number(flow.protocol)?))
}
