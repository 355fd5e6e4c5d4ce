//! Runs a question's first packet through the loaded programs, and compares what they do with the model.

use std::net::SocketAddr;

use anyhow::Result;
use tidegate_common::DropReason;
use tidegate_core::model::Direction;
use tidegate_core::{Decision, Engine};

use crate::agent::enforcement::{NO_VETH, hook_fault};
use crate::agent::sync::Syncer;
use crate::what_if::{KernelCheck, Places, Question, Route, TestRun, decide, rule_label};
use tidegate_datapath::bpf::{DryRun, Judgement};
use tidegate_datapath::host::Role;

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

    let (mut runs, mut is_whole) = (unhooked_frontends(syncer, &route), true);
    for (host, destination, direction) in client.into_iter().chain(servers) {
        let Some(pod) = &host.pod else { continue };
        let Some(veth) = syncer.engine.veth_of(pod) else {
            let Some(local) = syncer.engine.pod(pod).filter(|it| it.uid.is_some()) else { continue };
            is_whole = false;
            if syncer.engine.is_selected(pod, local)
                || direction == Direction::Egress && route.service.is_some()
            {
                runs.push(unhooked(direction.as_str(), pod.to_string(), NO_VETH.into()));
            }
            continue;
        };
        let from_node = direction == Direction::Ingress && places.is_node_of(&route.source, pod);
        let (source, protocol) = (route.source.address, route.protocol);
        let packet = DryRun { veth, direction, source, destination, protocol, from_node };
        let kernel = Outcome::of(&syncer.attacher.programs().dry_run(&packet)?);
        let model = expected(&syncer.engine, places, &route, &packet, &kernel);
        let hook = hook_fault(syncer, veth);
        runs.push(TestRun {
            direction: direction.as_str().into(),
            pod: pod.to_string(),
            agrees: kernel == model && hook.is_none(),
            kernel: hook.unwrap_or_else(|| kernel.describe(&syncer.engine, destination)),
            model: model.describe(&syncer.engine, destination),
        });
    }
    let agrees = runs.iter().all(|run| run.agrees);
    Ok(KernelCheck { agrees: (!agrees || is_whole && !runs.is_empty()).then_some(agrees), runs })
}

/// A client that is no pod has its Service translated at a device where no test packet is run. Which one is not known.
fn unhooked_frontends(syncer: &Syncer, route: &Route) -> Vec<TestRun> {
    let is_from_node = syncer.topology.node_addresses.contains(&route.source.address);
    let is_needed = route.service.is_some() && route.source.pod.is_none();
    let ways_in = syncer.topology.devices.iter().filter(|(_, device)| match device.role {
        Role::Pod => false,
        Role::Loopback => is_needed && is_from_node,
        Role::Uplink | Role::Tunnel => is_needed && !is_from_node,
    });
    let faults =
        ways_in.filter_map(|(&index, device)| Some((device.name.clone(), hook_fault(syncer, index)?)));
    faults.map(|(device, fault)| unhooked("frontend", device, fault)).collect()
}

fn unhooked(direction: &str, at: String, fault: String) -> TestRun {
    TestRun { direction: direction.into(), pod: at, agrees: false, kernel: fault, model: "hooked".into() }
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
