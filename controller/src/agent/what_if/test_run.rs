//! Runs a question's first packet through the loaded programs, and compares what they do with the model.

use std::net::SocketAddr;

use anyhow::Result;
use tidegate_common::{DropReason, InterfaceIndex};
use tidegate_core::model::Direction;
use tidegate_core::{Decision, Engine};

use crate::agent::sync::Syncer;
use crate::bpf::{DryRun, Judgement};
use crate::what_if::{KernelCheck, Places, Question, Route, TestRun, decide, rule_label};

/// What happens to a packet at one veth.
#[derive(PartialEq)]
enum Outcome {
    Judged {
        server: SocketAddr,
        decision: Decision,
        would_drop: bool,
    },
    /// By the Service, before policy is asked.
    Refused,
    Dropped(DropReason),
}

/// At the client's veth and at each server's, as far as they are on this node.
pub fn check(syncer: &mut Syncer, places: &Places, question: &Question) -> Result<KernelCheck> {
    let route = places.route(&syncer.engine, question)?;
    let asked = SocketAddr::new(route.destination, question.port.number);
    // A packet for the pod's own address never reaches its veth, and a test run cannot show the hook that one came back.
    let others = route.targets.iter().filter(|(host, _)| host.pod != route.source.pod);
    let client =
        (route.source.address != route.destination).then_some((&route.source, asked, Direction::Egress));
    let servers = others.map(|(host, port)| (host, SocketAddr::new(host.address, *port), Direction::Ingress));

    let mut runs = Vec::new();
    for (host, destination, direction) in client.into_iter().chain(servers) {
        let Some((pod, veth)) = host.pod.as_ref().and_then(|pod| Some((pod, syncer.engine.veth_of(pod)?)))
        else {
            continue;
        };
        let from_node = direction == Direction::Ingress && places.is_node_of(&route.source, pod);
        let (source, protocol) = (route.source.address, route.protocol);
        let packet = DryRun { veth, direction, source, destination, protocol, from_node };
        let kernel = Outcome::of(&syncer.attacher.programs().dry_run(&packet)?);
        let model = expected(&syncer.engine, places, &route, &packet, &kernel);
        let hook = unhooked(syncer, veth);
        runs.push(TestRun {
            direction: direction.as_str().into(),
            pod: pod.to_string(),
            agrees: kernel == model && hook.is_none(),
            kernel: hook.map_or_else(|| kernel.describe(&syncer.engine, destination), String::from),
            model: model.describe(&syncer.engine, destination),
        });
    }
    Ok(KernelCheck { agrees: (!runs.is_empty()).then(|| runs.iter().all(|run| run.agrees)), runs })
}

fn unhooked(syncer: &Syncer, veth: InterfaceIndex) -> Option<&'static str> {
    syncer.attacher.get(veth).is_none().then_some("no program is attached to the pod's veth")
}

/// The kernel picks a backend by chance, so the model follows its choice if it could have made it.
fn expected(engine: &Engine, places: &Places, route: &Route, packet: &DryRun, kernel: &Outcome) -> Outcome {
    let chosen = match kernel {
        Outcome::Judged { server, .. } if packet.direction == Direction::Egress => *server,
        _ => packet.destination,
    };
    let same = route.targets.iter().find(|(host, port)| chosen == (host.address, *port).into());
    let Some(target) = same.or(route.targets.first()) else { return Outcome::Refused };
    let standing = places.standing(engine, route, target, packet.direction);
    let (decision, audited) = standing.map_or((Decision::NotIsolated, None), |asked| decide(engine, &asked));
    Outcome::judged((target.0.address, target.1).into(), decision, audited)
}

impl Outcome {
    fn judged(server: SocketAddr, decision: Decision, audited: Option<Decision>) -> Self {
        Self::Judged {
            server,
            decision,
            would_drop: decision.allows() && !audited.is_none_or(Decision::allows),
        }
    }

    fn of(Judgement { connection, dropped, .. }: &Judgement) -> Self {
        match dropped {
            None | Some(DropReason::PolicyEgress | DropReason::PolicyIngress) => {
                Self::judged(connection.server, connection.decision, connection.audited)
            }
            Some(DropReason::NoBackend | DropReason::NoLocalBackend | DropReason::SourceRange) => {
                Self::Refused
            }
            Some(other) => Self::Dropped(*other),
        }
    }

    fn describe(&self, engine: &Engine, asked: SocketAddr) -> String {
        let (server, decision, would_drop) = match *self {
            Self::Judged { server, decision, would_drop } => (server, decision, would_drop),
            Self::Refused => return "refused by the Service".into(),
            Self::Dropped(reason) => return format!("dropped as {}", reason.label()),
        };
        let verdict = match decision {
            Decision::NotIsolated => "allow".into(),
            Decision::Marked(rule) => format!("allow by {}", rule_label(engine, rule)),
            Decision::Denied => "deny".into(),
            Decision::DeniedBy(rule) => format!("deny by {}", rule_label(engine, rule)),
        };
        let backend = if server == asked { String::new() } else { format!("to {server}, ") };
        format!("{backend}{verdict}{}", if would_drop { ", would drop" } else { "" })
    }
}
