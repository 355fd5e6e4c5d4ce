//! What a flow entry or a verdict record says, from the client's point of view.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_common::paths::Use;
use tidegate_common::{
    ANSWER_EXPIRED, Address, DropReason, Flow, FlowKey, InterfaceIndex, Port, Record, RuleId, audit, outcome,
    progress, side,
};

use crate::Decision;
use crate::model::Direction;

/// A connection as one hook sees it. One between two local pods is seen at both of their veths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub protocol: u8,
    /// Before any SNAT at this hook. An echo's id stands in for its port.
    pub client: SocketAddr,
    /// What the client asked for. It differs from `server` where this hook chose a backend.
    pub destination: SocketAddr,
    pub server: SocketAddr,
    /// The pod's veth, and which of the pod's policies apply. `None` at an uplink, where none does.
    pub pod: Option<(InterfaceIndex, Direction)>,
    pub state: State,
    pub marks: u16,
    /// What policy said when it was last asked.
    pub decision: Decision,
    /// What it would say if audited policies were enforced. `None` if none selects the pod.
    pub audited: Option<Decision>,
    /// The source check would drop it, if the node were not in audit mode.
    pub is_spoofed: bool,
    /// The client is the pod's own node, to which no policy applies, or the pod itself, which only a cluster policy
    /// can deny.
    pub is_exempt: bool,
    /// First seen in mid-stream, so `client` may be the server. It lives on if policy allows it either way.
    pub is_picked_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The server has not answered.
    New,
    Open,
    /// One end has finished.
    Closing,
    Closed,
}

/// What policy decides for a connection.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
#[repr(u8)]
pub enum Verdict {
    #[default]
    Allow = outcome::ALLOW,
    Deny = outcome::DENY,
    /// Passes, but would not if audited policies were enforced
    WouldDrop = outcome::WOULD_DROP,
}

/// The verdict of a pod's hook on one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerdictEvent {
    pub connection: Connection,
    /// For a reason other than policy's, such as a Service without backends, policy was not asked.
    pub dropped: Option<DropReason>,
    /// On the monotonic clock.
    pub time: Duration,
}

impl Connection {
    /// From the entry of either direction.
    pub fn of(key: &FlowKey, flow: &Flow) -> Self {
        let end = |address: Address, port: Port| SocketAddr::new(address.ip(), port.number);
        let [[from, to], [new_from, new_to]] = [key.tuple, flow.rewritten].map(|tuple| {
            [end(tuple.source, tuple.source_port), end(tuple.destination, tuple.destination_port)]
        });
        let is_reply = flow.has(Flow::REPLY);
        let (client, destination, server) =
            if is_reply { (new_to, new_from, from) } else { (from, to, new_to) };
        let direction =
            if (key.side == side::IN) != is_reply { Direction::Egress } else { Direction::Ingress };
        let at_pod = flow.interface != InterfaceIndex::NONE && !flow.has(Flow::HOST_DNAT);
        Self {
            protocol: key.protocol,
            client,
            destination,
            server,
            pod: at_pod.then_some((flow.interface, direction)),
            state: State::of(flow),
            marks: flow.marks & !(Flow::COUNTED | Flow::UNWRAPPED | Flow::HOST_ROUTED | Flow::NARROWS),
            decision: decision(!flow.has(Flow::DENIED), flow.rule),
            audited: (flow.audit != audit::NONE)
                .then(|| decision(flow.audit == audit::ALLOWED, flow.audited_rule)),
            is_spoofed: flow.audit == audit::SPOOFED,
            is_exempt: flow.has(Flow::EXEMPT),
            is_picked_up: flow.has(Flow::PICKED_UP),
        }
    }

    /// From a slot of `paths`. It stands for all connections on the path, so its client has no port.
    pub fn of_path(path: &Use) -> Self {
        let has = |flag| path.flags & flag != 0;
        Self {
            protocol: path.protocol,
            client: SocketAddr::new(path.client.ip(), 0),
            destination: SocketAddr::new(path.destination.ip(), path.destination_port.number),
            server: SocketAddr::new(path.server.ip(), path.port.number),
            pod: Some((path.pod, if has(Use::EGRESS) { Direction::Egress } else { Direction::Ingress })),
            state: State::New,
            marks: if has(Use::EXPIRED) { ANSWER_EXPIRED } else { 0 },
            decision: decision(!has(Use::DENIED), path.rule),
            audited: (path.audit != audit::NONE)
                .then(|| decision(path.audit == audit::ALLOWED, path.audited_rule)),
            is_spoofed: path.audit == audit::SPOOFED,
            is_exempt: has(Use::EXEMPT),
            is_picked_up: false,
        }
    }

    /// The end that is not the pod, as policy sees it. The port that policy sees is that of `server`.
    pub fn peer(&self) -> IpAddr {
        match self.pod {
            Some((_, Direction::Ingress)) => self.client.ip(),
            _ => self.server.ip(),
        }
    }

    /// Whether a `domainNames` rule would have allowed it, had the pod's answer not expired.
    pub fn has_expired_answer(&self) -> bool {
        self.marks & ANSWER_EXPIRED != 0
    }

    pub fn verdict(&self) -> Verdict {
        match (self.decision.allows(), self.audited.is_none_or(Decision::allows)) {
            (false, _) => Verdict::Deny,
            (true, false) => Verdict::WouldDrop,
            (true, true) => Verdict::Allow,
        }
    }
}

fn decision(allows: bool, rule: RuleId) -> Decision {
    match (allows, rule) {
        (true, RuleId::NONE) => Decision::NotIsolated,
        (true, rule) => Decision::Marked(rule),
        (false, RuleId::NONE) => Decision::Denied,
        (false, rule) => Decision::DeniedBy(rule),
    }
}

impl State {
    pub fn of(flow: &Flow) -> Self {
        let (either, both) = (flow.sent | flow.received, flow.sent & flow.received);
        if either & progress::RESET != 0 || both & progress::FINISHED != 0 {
            Self::Closed
        } else if either & progress::FINISHED != 0 {
            Self::Closing
        } else if both & progress::SEEN != 0 {
            Self::Open
        } else {
            Self::New
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Open => "open",
            Self::Closing => "closing",
            Self::Closed => "closed",
        }
    }
}

impl Verdict {
    pub const ALL: [Self; outcome::COUNT] = [Self::Allow, Self::Deny, Self::WouldDrop];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::WouldDrop => "would-drop",
        }
    }
}

impl VerdictEvent {
    /// `None` if the bytes are no record of this version.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let Record { key, flow, ending } = bytemuck::try_pod_read_unaligned(bytes).ok()?;
        let dropped = match ending.outcome {
            outcome::DENY => Some(*DropReason::ALL.get(usize::from(ending.reason))?),
            _ => None,
        };
        Some(Self {
            connection: Connection::of(&key, &flow),
            dropped,
            time: Duration::from_nanos(ending.nanoseconds),
        })
    }

    pub fn verdict(&self) -> Verdict {
        if self.dropped.is_some() { Verdict::Deny } else { self.connection.verdict() }
    }
}
