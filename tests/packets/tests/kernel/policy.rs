//! Mark, then drop.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tidegate_common::DropReason::{PolicyEgress, PolicyIngress, SpoofedSource};
use tidegate_common::{MARK_EGRESS, MARK_INGRESS, side};
use tidegate_core::Config;
use tidegate_core::model::{Operator, Requirement, Selector};
use tidegate_packets::Action::Pass;
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{NODE_PORT, PORT, admin_policy, deny_all, pods, policy, service};
use tidegate_packets::{CLIENT, Family, Hook, Host, NODE, OUTSIDE, REMOTE, ROUTER, Rig, SERVER, SERVICE};

use crate::{from_scratch, in_both_families};

fn server_admits(rule: &str) -> String {
    policy("server", &format!("policyTypes: [Ingress, Egress], ingress: [{rule}]"))
}

#[test]
fn each_direction_needs_its_own_mark() {
    let client_may_send = policy("client", "policyTypes: [Egress], egress: [{}]");
    in_both_families(&[pods(), client_may_send, server_admits("{ports: [{port: 443}]}")], |rig, family| {
        let syn = |port| tcp(CLIENT.at(family, 40000), SERVER.at(family, port), SYN).frame();
        rig.expect_untouched(Hook::From(Client), &syn(80));
        rig.expect_drop(PolicyIngress, Hook::To(Server), &syn(80));

        rig.expect_untouched(Hook::From(Client), &syn(443));
        rig.expect_untouched(Hook::To(Server), &syn(443));
        let marks = |at| {
            let flows = rig.flows();
            let found = flows.iter().find(|flow| {
                let key = flow.request;
                key.side == at
                    && key.tuple.destination.ip() == SERVER.ip(family)
                    && key.tuple.destination_port.number == 443
            });
            found.unwrap().marks
        };
        assert_eq!([marks(side::IN), marks(side::OUT)], [MARK_EGRESS, MARK_EGRESS | MARK_INGRESS]);
    });
}

#[test]
fn port_ranges_end_where_they_say_in_every_protocol() {
    let rule = "{from: [{podSelector: {matchLabels: {app: remote}}}], ports: [{protocol: SCTP, port: 1000, endPort: 2049}]}";
    in_both_families(&[pods(), server_admits(rule)], |rig, family| {
        let init = |from: Host, port| sctp(from.at(family, 40000), SERVER.at(family, port), 1, 16).frame();
        for port in [1000, 1024, 2049] {
            rig.expect_untouched(Hook::To(Server), &init(REMOTE, port));
        }
        for denied in [init(REMOTE, 999), init(REMOTE, 2050), init(OUTSIDE, 1000)] {
            rig.expect_drop(PolicyIngress, Hook::To(Server), &denied);
        }
        rig.expect_drop(
            PolicyIngress,
            Hook::To(Server),
            &udp(REMOTE.at(family, 40000), SERVER.at(family, 1000), 8).frame(),
        );
    });
}

#[test]
fn a_change_cuts_an_open_connection_both_ways_and_no_other() {
    in_both_families(&[pods(), server_admits("{ports: [{port: 80}, {port: 443}]}")], |rig, family| {
        let inward = |port, flags| tcp(REMOTE.at(family, 40000), SERVER.at(family, port), flags).frame();
        let outward = |port, flags| tcp(SERVER.at(family, port), REMOTE.at(family, 40000), flags).frame();
        for port in [80, 443] {
            rig.expect_untouched(Hook::To(Server), &inward(port, SYN));
            rig.expect_untouched(Hook::From(Server), &outward(port, SYN | ACK));
            rig.expect_untouched(Hook::To(Server), &inward(port, ACK));
        }
        rig.apply(&policy("server", "policyTypes: [Ingress], ingress: [{ports: [{port: 443}]}]")).unwrap();
        rig.expect_drop(PolicyIngress, Hook::From(Server), &outward(80, ACK));
        rig.expect_drop(PolicyIngress, Hook::To(Server), &inward(80, ACK));
        rig.expect_untouched(Hook::From(Server), &outward(443, ACK));
        rig.expect_untouched(Hook::To(Server), &inward(443, ACK));
    });
}

#[test]
fn a_connection_first_seen_from_its_server_survives_a_policy_that_allows_it() {
    in_both_families(&[pods(), policy("server", "policyTypes: [Ingress], ingress: [{}]")], |rig, family| {
        let (client, server) = (REMOTE.at(family, 40000), SERVER.at(family, 80));
        rig.expect_untouched(Hook::From(Server), &tcp(server, client, ACK).frame());
        rig.apply(&server_admits("{ports: [{port: 80}]}")).unwrap();
        rig.expect_untouched(Hook::To(Server), &tcp(client, server, ACK).frame());
        rig.expect_untouched(Hook::From(Server), &tcp(server, client, ACK).frame());
    });
}

#[test]
fn an_allowed_flow_carries_no_new_connection_the_other_way() {
    in_both_families(&[pods(), policy("server", "policyTypes: [Ingress]")], |rig, family| {
        let (pod, peer) = (SERVER.at(family, 80), REMOTE.at(family, 40000));
        rig.expect_untouched(Hook::From(Server), &tcp(pod, peer, ACK).frame());
        rig.expect_drop(PolicyIngress, Hook::To(Server), &tcp(peer, pod, SYN).frame());

        let echo = |from, to, kind| icmp(from, to, kind, [0; 4], &[]).frame();
        rig.expect_untouched(Hook::From(Server), &echo(pod.ip(), peer.ip(), ECHO_REQUEST));
        rig.expect_untouched(Hook::To(Server), &echo(peer.ip(), pod.ip(), ECHO_REPLY));
        rig.expect_drop(PolicyIngress, Hook::To(Server), &echo(peer.ip(), pod.ip(), ECHO_REQUEST));
    });
}

#[test]
fn a_pod_reaches_itself_through_its_service_under_deny_all() {
    in_both_families(&[pods(), deny_all("server"), service("", &[SERVER])], |rig, family| {
        let (client, frontend) = (SERVER.at(family, 40000), SERVICE.at(family, PORT));
        let routed = rig.expect(Pass, Hook::From(Server), &tcp(client, frontend, SYN).frame());
        let (source, backend) = ends(&rig.expect(Pass, Hook::To(Server), &routed));
        assert_eq!(source.ip(), NODE.ip(family));
        let routed = rig.expect(Pass, Hook::From(Server), &tcp(backend, source, SYN | ACK).frame());
        assert_eq!(ends(&rig.expect(Pass, Hook::To(Server), &routed)), (frontend, client));
        rig.expect_drop(
            PolicyIngress,
            Hook::To(Server),
            &tcp(SERVER.at(family, 40001), backend, SYN).frame(),
        );
    });
}

#[test]
fn a_cluster_policy_denies_a_hairpin_in_either_direction() {
    let rules = [
        ("egress: [{action: Deny, to: [namespaces: {}]}]", PolicyEgress),
        ("ingress: [{action: Deny, from: [namespaces: {}]}]", PolicyIngress),
    ];
    for (rule, reason) in rules {
        let objects = [pods(), deny_all("server"), admin_policy("server", rule), service("", &[SERVER])];
        in_both_families(&objects, |rig, family| {
            let syn = tcp(SERVER.at(family, 40000), SERVICE.at(family, PORT), SYN).frame();
            if reason == PolicyEgress {
                rig.expect_drop(reason, Hook::From(Server), &syn);
            } else {
                let routed = rig.expect(Pass, Hook::From(Server), &syn);
                rig.expect_drop(reason, Hook::To(Server), &routed);
            }
        });
    }
}

#[test]
fn deny_all_spares_the_link_the_nodes_probes_and_errors_about_them() {
    in_both_families(&[pods(), deny_all("server"), service("", &[SERVER])], |rig, family| {
        let mut arp = udp(SERVER.at(Family::V4, 1), NODE.at(Family::V4, 1), 0).frame();
        arp[12..14].copy_from_slice(&[0x08, 0x06]);
        let link_local = IpAddr::from(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1));
        let solicitation = icmp(link_local, SERVER.ip(Family::V6), [[0, 0], [135, 0]], [0; 4], &[0; 16]);
        for hook in [Hook::From(Server), Hook::To(Server)] {
            rig.expect_untouched(hook, &arp);
            rig.expect_untouched(hook, &solicitation.clone().with_ttl(255).frame());
        }
        rig.expect_drop(SpoofedSource, Hook::To(Server), &solicitation.with_ttl(254).frame());

        let (node, pod) = (NODE.at(family, 40000), SERVER.at(family, 80));
        rig.expect_drop(PolicyIngress, Hook::To(Server), &tcp(node, pod, SYN).frame());
        rig.expect_untouched(Hook::NodeTo(Server), &tcp(node, pod, SYN).frame());
        rig.expect_untouched(Hook::From(Server), &tcp(pod, node, SYN | ACK).frame());
        let about = |peer| too_big(ROUTER.ip(family), &tcp(pod, peer, ACK)).frame();
        rig.expect_untouched(Hook::To(Server), &about(node));
        rig.expect_drop(PolicyIngress, Hook::To(Server), &about(REMOTE.at(family, 40000)));

        let from_outside = tcp(OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT), SYN).frame();
        let routed = rig.expect(Pass, Hook::UplinkIngress, &from_outside);
        rig.expect_drop(PolicyIngress, Hook::To(Server), &routed);
    });
}

#[test]
fn a_pod_cannot_send_as_another() {
    in_both_families(&[pods()], |rig, family| {
        let honest = udp(SERVER.at(family, 53), REMOTE.at(family, 53), 8).frame();
        rig.expect_untouched(Hook::From(Server), &honest);
        rig.expect_drop(SpoofedSource, Hook::From(Client), &honest);
        rig.expect_drop(
            SpoofedSource,
            Hook::From(Client),
            &udp(OUTSIDE.at(family, 53), REMOTE.at(family, 53), 8).frame(),
        );
    });
}

#[test]
fn an_exempt_pod_may_send_from_any_address_but_not_past_its_egress_policy() {
    let client = Requirement { key: "app".into(), operator: Operator::In(vec!["client".into()]) };
    let any_source = vec![("default".into(), Selector(vec![client])), ("other".into(), Selector::default())];
    let manifests = [pods(), policy("client", "policyTypes: [Egress], egress: [{ports: [{port: 80}]}]")];
    from_scratch(&Config { any_source, ..Config::default() }, &manifests, |rig, family| {
        let routed = |port| tcp(OUTSIDE.at(family, 40000), REMOTE.at(family, port), SYN).frame();
        rig.expect_drop(SpoofedSource, Hook::From(Server), &routed(80));
        rig.expect_untouched(Hook::From(Client), &routed(80));
        rig.expect_drop(PolicyEgress, Hook::From(Client), &routed(81));
        rig.expect_drop(SpoofedSource, Hook::From(Server), &routed(80));
    });
}

#[test]
fn five_hundred_ports_and_5000_blocks_are_all_enforced() {
    // Neither ports nor blocks touch, so none can be merged with the next.
    let port = |index: u32| (1000 + 2 * (index % 500)) as u16;
    let host = |index: u32| Host(Ipv4Addr::from_bits(Ipv4Addr::new(172, 16, 0, 0).to_bits() + 8 * index));
    let family_of = |index: u32| Family::ALL[index as usize % 2];
    let block = |index| {
        let length = if family_of(index) == Family::V4 { 30 } else { 126 };
        format!("{{ipBlock: {{cidr: '{}/{length}'}}}}", host(index).ip(family_of(index)))
    };
    let blocks: Vec<_> = (0..5000).map(block).collect();
    let ports: Vec<_> = (0..500).map(|index| format!("{{port: {}}}", port(index))).collect();
    let rule = format!("{{from: [{}], ports: [{}]}}", blocks.join(", "), ports.join(", "));
    let test = |rig: &mut Rig| {
        rig.apply(&[pods(), server_admits(&rule)].concat())?;
        for index in 0..5000 {
            let syn = |offset, port| {
                let from = Host(Ipv4Addr::from_bits(host(index).0.to_bits() + offset));
                tcp(from.at(family_of(index), 40000), SERVER.at(family_of(index), port), SYN).frame()
            };
            rig.expect_untouched(Hook::To(Server), &syn(3, port(index)));
            rig.expect_drop(PolicyIngress, Hook::To(Server), &syn(4, port(index)));
            rig.expect_drop(PolicyIngress, Hook::To(Server), &syn(0, port(index) + 1));
        }
        Ok(())
    };
    Rig::with(test).unwrap();
}

#[test]
fn only_a_rule_without_ports_allows_other_protocols() {
    let every_port =
        "policyTypes: [Egress], egress: [{ports: [{protocol: TCP}, {protocol: UDP}, {protocol: SCTP}]}]";
    in_both_families(&[pods(), policy("client", every_port), server_admits("{}")], |rig, family| {
        let (from, to) = (CLIENT.ip(family), SERVER.ip(family));
        for packet in
            [icmp(from, to, ECHO_REQUEST, [0, 80, 0, 1], &[]), Datagram::new(from, to, 47, vec![0; 8])]
        {
            rig.expect_drop(PolicyEgress, Hook::From(Client), &packet.frame());
            rig.expect_untouched(Hook::To(Server), &packet.frame());
        }
    });
}
