//! The differences that stand. `docs/migrating-from-kube-proxy.md` gives the reason for each.

use std::io::ErrorKind;

use tidegate_lab::Transport;
use tidegate_scenarios::Request;

use crate::traffic::{Outcomes, Seen};

pub fn alike(request: &Request, proxy: &Outcomes, ours: &Outcomes) -> bool {
    proxy == ours || netfilter_fails_the_send(request, proxy, ours)
}

/// netfilter stops a node's own datagram inside `send`, which returns EPERM. tc sees it only afterwards.
fn netfilter_fails_the_send(request: &Request, proxy: &Outcomes, ours: &Outcomes) -> bool {
    request.client.starts_with("node-")
        && request.transport == Transport::Udp
        && proxy.contains(&Seen::Error(ErrorKind::PermissionDenied))
        && (is_only(ours, Seen::Refusal) || is_only(ours, Seen::Silence))
}

fn is_only(outcomes: &Outcomes, seen: Seen) -> bool {
    outcomes.iter().eq([&seen])
}
