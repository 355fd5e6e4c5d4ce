//! Compares what the loaded programs did with a question's first packet, in a dry run, with what the model expects.

use std::net::SocketAddr;

use tidegate_api::answer;
use tidegate_common::DropReason;
use tidegate_core::connection::VerdictEvent;
use tidegate_core::model::Name;
use tidegate_core::{Decision, Engine};
use tidegate_datapath::bpf::DryRun;

use crate::explainer::{decide, rule_label};
use crate::question::Question;
use crate::route::{Route, Target};
use crate::ways::Way;

/// What happens to a packet at one veth.
#[derive(PartialEq)]
enum Handling {
    Decided {
        server: SocketAddr,
        decision: Decision,
        would_drop: bool,
    },
    /// By the Service, before policy is asked.
    Refused,
    Dropped(DropReason),
}

/// `seen` is what the programs did with the packet at the pod's veth. `arrival` is `None` at the client's.
pub fn compare(
    engine: &Engine,
    (route, arrival): (&Route, Option<&(&Target, Way)>),
    pod: &Name,
    packet: &DryRun,
    seen: &VerdictEvent,
) -> answer::DryRun {
    let kernel = Handling::of(seen);
    let model = match arrival {
        Some((target, way)) => expected(engine, packet.destination, route.ingress(engine, target, way)),
        None => expected_at_client(engine, route, &kernel),
    };
    answer::DryRun {
        direction: packet.direction.as_str().into(),
        pod: pod.to_string(),
        agrees: kernel == model,
        kernel: kernel.describe(engine, packet.destination),
        model: model.describe(engine, packet.destination),
    }
}

/// The kernel picks a backend by chance, so the model follows its choice if it could have made it.
fn expected_at_client(engine: &Engine, route: &Route, kernel: &Handling) -> Handling {
    let is_chosen = |target: &&Target| matches!(kernel, Handling::Decided { server, .. } if *server == route.first_hop(target).into());
    if route.passage.is_relayed {
        let server = (route.destination, route.port);
        return expected(engine, server.into(), route.egress_to(engine, server));
    }
    let Some(target) = route.targets.iter().find(is_chosen).or(route.targets.first()) else {
        return Handling::Refused;
    };
    expected(engine, route.first_hop(target).into(), route.egress(engine, target))
}

fn expected(engine: &Engine, server: SocketAddr, question: Result<Question, &str>) -> Handling {
    let (decision, audited) = question.map_or((Decision::NotIsolated, None), |asked| decide(engine, &asked));
    Handling::decided(server, decision, audited)
}

impl Handling {
    fn decided(server: SocketAddr, decision: Decision, audited: Option<Decision>) -> Self {
        Self::Decided {
            server,
            decision,
            would_drop: decision.allows() && !audited.is_none_or(Decision::allows),
        }
    }

    fn of(VerdictEvent { connection, dropped, .. }: &VerdictEvent) -> Self {
        match dropped {
            None | Some(DropReason::PolicyEgress | DropReason::PolicyIngress) => {
                Self::decided(connection.server, connection.decision, connection.audited)
            }
            Some(DropReason::NoBackend | DropReason::NoLocalBackend | DropReason::SourceRange) => {
                Self::Refused
            }
            Some(other) => Self::Dropped(*other),
        }
    }

    fn describe(&self, engine: &Engine, asked: SocketAddr) -> String {
        let (server, decision, would_drop) = match *self {
            Self::Decided { server, decision, would_drop } => (server, decision, would_drop),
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
