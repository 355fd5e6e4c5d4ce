//! The differences that stand. `docs/migrating-from-kube-proxy.md` gives the reason for each.

use std::io::ErrorKind;
use std::net::Ipv4Addr;

use tidegate_lab::address::{LOAD_BALANCERS, Node, SERVICES, in_family};
use tidegate_lab::{Family, Transport};
use tidegate_scenarios::Request;

use super::traffic::{Outcomes, Seen};

pub fn alike(request: &Request, proxy: &Outcomes, ours: &Outcomes) -> bool {
    proxy == ours
        || netfilter_fails_the_send(request, proxy, ours)
        || only_we_refuse_the_node(request, proxy, ours)
        || both_lose_replies(request, proxy, ours)
}

/// In iptables mode, the node's own connections pass no rule that refuses a load balancer's or external address.
fn only_we_refuse_the_node(request: &Request, proxy: &Outcomes, ours: &Outcomes) -> bool {
    let is_external = (0..=u8::MAX).any(|number| is_at(request, LOAD_BALANCERS.host(number)));
    request.client.starts_with("node-")
        && is_external
        && is_only(proxy, Seen::Silence)
        && is_only(ours, Seen::Refusal)
}

/// For a port that the Service lacks. In iptables mode no rule matches that, even at its ClusterIP.
pub fn only_we_refuse_the_port(request: &Request, proxy: &Outcomes, ours: &Outcomes) -> bool {
    (0..=u8::MAX).any(|number| is_at(request, SERVICES.host(number)))
        && is_only(proxy, Seen::Silence)
        && is_only(ours, Seen::Refusal)
}

/// No difference, but it cannot be compared. A pod that uses the other node's `Local` NodePort is not
/// masqueraded, so with either side a backend that is not on that node answers past it. Sampling ends there.
fn both_lose_replies(request: &Request, proxy: &Outcomes, ours: &Outcomes) -> bool {
    goes_to_other_node(request) && proxy.contains(&Seen::Silence) && ours.contains(&Seen::Silence)
}

/// Whether a pod asks at the address of the node that it is not on.
pub fn goes_to_other_node(request: &Request) -> bool {
    let other_node = match request.client.as_str() {
        "client" | "client-a" | "web-a" | "web-a1" => Node::B,
        "client-b" | "web-b" => Node::A,
        _ => return false,
    };
    is_at(request, other_node.address())
}

fn is_at(request: &Request, address: Ipv4Addr) -> bool {
    Family::ALL.into_iter().any(|family| in_family(family, address) == request.target.ip())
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
