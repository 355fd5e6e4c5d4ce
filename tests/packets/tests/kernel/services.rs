//! Translation, forwarding and refusal.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, UdpSocket};

use tidegate_common::{DropReason, Event, Settings};
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::{ends, read, reassemble};
use tidegate_packets::manifest::{NODE_PORT, PORT, TARGET_PORT, pods, service};
use tidegate_packets::{CLIENT, Family, Hook, Host, NODE, OUTSIDE, REMOTE, ROUTER, Rig, SERVER, SERVICE};

use crate::in_both_families;

#[test]
fn a_cluster_ip_is_translated_there_and_back() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let (client, frontend, backend) =
            (CLIENT.at(family, 40000), SERVICE.at(family, PORT), REMOTE.at(family, TARGET_PORT));
        let exchanges = [
            (tcp(client, frontend, SYN), tcp(backend, client, SYN | ACK)),
            (udp(client, frontend, 33), udp(backend, client, 34)),
            (udp(client, frontend, 0).with_options(), udp(backend, client, 1).with_options()),
        ];
        for (request, reply) in exchanges {
            let request = rig.expect(Pass, Hook::From(Client), &request.frame());
            assert_eq!(ends(&request), (client, backend));
            rig.expect_untouched(Hook::UplinkEgress, &request);
            rig.expect_untouched(Hook::Xdp, &reply.frame());
            rig.expect_untouched(Hook::UplinkIngress, &reply.frame());
            assert_eq!(ends(&rig.expect(Pass, Hook::To(Client), &reply.frame())), (frontend, client));
        }
    });
}

#[test]
fn a_node_port_with_a_remote_backend_is_masqueraded_and_forwarded_both_ways() {
    in_both_families(&[service("", &[REMOTE])], |rig, family| {
        for (hook, counter, port) in
            [(Hook::Xdp, Event::ForwardedXdp, 40000), (Hook::UplinkIngress, Event::ForwardedTc, 40001)]
        {
            let (client, frontend, before) =
                (OUTSIDE.at(family, port), NODE.at(family, NODE_PORT), rig.counted(counter));
            let request = rig.expect(Sent, hook, &tcp(client, frontend, SYN).frame());
            let (source, backend) = ends(&request);
            assert_eq!((source.ip(), backend), (NODE.ip(family), REMOTE.at(family, TARGET_PORT)));
            assert!(source.port() >= 1024);
            assert_eq!(read(&request).ttl, TTL - 1);
            if hook == Hook::Xdp {
                assert_eq!(request[..12], [ROUTER_MAC, NODE_MAC].concat());
            }
            assert_eq!(
                ends(&rig.expect(Sent, hook, &tcp(backend, source, SYN | ACK).frame())),
                (frontend, client)
            );
            assert_eq!(ends(&rig.expect(Sent, hook, &tcp(client, frontend, ACK).frame())), (source, backend));
            assert_eq!(rig.counted(counter), before + 3);
        }
    });
}

#[test]
fn a_local_backend_is_reached_through_the_stack_and_masqueraded_at_its_veth() {
    in_both_families(&[pods(), service("", &[SERVER])], |rig, family| {
        let (client, frontend, backend) =
            (OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT), SERVER.at(family, TARGET_PORT));
        let syn = tcp(client, frontend, SYN).frame();
        rig.expect_untouched(Hook::Xdp, &syn);
        let routed = rig.expect(Pass, Hook::UplinkIngress, &syn);
        assert_eq!(ends(&routed), (client, backend));
        let (source, _) = ends(&rig.expect(Pass, Hook::To(Server), &routed));
        assert_eq!(source.ip(), NODE.ip(family));

        let reply = rig.expect(Pass, Hook::From(Server), &tcp(backend, source, SYN | ACK).frame());
        assert_eq!(ends(&reply), (backend, client));
        assert_eq!(ends(&rig.expect(Pass, Hook::UplinkEgress, &reply)), (frontend, client));
    });
}

#[test]
fn new_connections_spread_over_all_backends() {
    let backends: Vec<Host> = (1..=4).map(|last| Host(Ipv4Addr::new(10, 2, 0, last))).collect();
    in_both_families(&[service("", &backends)], |rig, family| {
        let mut choose = |port| {
            let syn = tcp(OUTSIDE.at(family, port), NODE.at(family, NODE_PORT), SYN);
            ends(&rig.expect(Sent, Hook::Xdp, &syn.frame())).1.ip()
        };
        let chosen: BTreeSet<_> = (40000..40200).map(&mut choose).collect();
        assert_eq!(chosen, backends.iter().map(|backend| backend.ip(family)).collect());
    });
}

#[test]
fn a_service_without_endpoints_refuses() {
    in_both_families(&[pods(), service("", &[])], |rig, family| {
        let clients = [
            (Hook::From(Client), CLIENT.at(family, 40000), SERVICE.at(family, PORT)),
            (Hook::UplinkIngress, OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT)),
        ];
        for (hook, client, frontend) in clients {
            for has_options in [false, true] {
                let before = rig.dropped(DropReason::NoBackend);
                let frame =
                    rig.expect(Sent, hook, &Datagram { has_options, ..tcp(client, frontend, SYN) }.frame());
                assert_eq!(frame[..12], [ROUTER_MAC, NODE_MAC].concat());
                let reset = read(&frame);
                assert_eq!((reset.ends(), reset.body[13]), ((frontend, client), RST | ACK));
                assert_eq!(reset.body[8..12], (SEQUENCE + 1).to_be_bytes());

                for request in [udp(client, frontend, 901), sctp(client, frontend, 1, 16)] {
                    let error = read(&rig.expect(Sent, hook, &Datagram { has_options, ..request }.frame()));
                    assert!(error.is_icmp(PORT_UNREACHABLE));
                    assert_eq!(
                        (error.from, error.to, error.quoted_ends()),
                        (frontend.ip(), client.ip(), (client, frontend))
                    );
                }
                assert_eq!(rig.dropped(DropReason::NoBackend), before + 3);
            }
        }
        rig.expect_untouched(
            Hook::Xdp,
            &tcp(OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT), SYN).frame(),
        );
    });
}

#[test]
fn a_local_policy_with_endpoints_only_elsewhere_drops_in_silence() {
    in_both_families(&[service("externalTrafficPolicy: Local,", &[REMOTE])], |rig, family| {
        let syn = tcp(OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT), SYN).frame();
        rig.expect_drop(DropReason::NoLocalBackend, Hook::Xdp, &syn);
        rig.expect_drop(DropReason::NoLocalBackend, Hook::UplinkIngress, &syn);
    });
}

#[test]
fn traffic_that_is_not_ours_passes_untouched_and_leaves_no_flow() {
    in_both_families(&[service("", &[REMOTE])], |rig, family| {
        let client = OUTSIDE.at(family, 40000);
        let mut for_another_mac = tcp(client, NODE.at(family, NODE_PORT), SYN).frame();
        for_another_mac[5] ^= 0x80;
        let frames = [
            tcp(client, NODE.at(family, 22), SYN).frame(),
            tcp(client, REMOTE.at(family, NODE_PORT), SYN).frame(),
            // It may belong to netfilter.
            tcp(client, NODE.at(family, NODE_PORT), ACK).frame(),
            icmp(client.ip(), SERVICE.ip(family), ECHO_REQUEST, [0; 4], &[]).frame(),
        ];
        for frame in frames {
            for hook in [Hook::Xdp, Hook::UplinkIngress, Hook::UplinkEgress] {
                rig.expect_untouched(hook, &frame);
            }
        }
        rig.expect_untouched(Hook::Xdp, &for_another_mac);
        rig.expect_untouched(Hook::UplinkIngress, &for_another_mac);
        assert_eq!(rig.flows(), []);
    });
}

#[test]
fn what_xdp_cannot_forward_goes_to_tc_which_tells_the_client() {
    in_both_families(&[service("", &[REMOTE])], |rig, family| {
        let (client, frontend) = (OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT));
        for (request, expected) in
            [(udp(client, frontend, 8).with_ttl(1), TIME_EXCEEDED), (udp(client, frontend, 1600), TOO_BIG)]
        {
            rig.expect_untouched(Hook::Xdp, &request.frame());
            let error = read(&rig.expect(Sent, Hook::UplinkIngress, &request.frame()));
            assert!(error.is_icmp(expected));
            assert_eq!(error.quoted_ends(), (client, frontend));
            assert_eq!(error.body[6..8], if expected == TOO_BIG { 1500_u16 } else { 0 }.to_be_bytes());
        }

        rig.netns.ip(&format!("neighbour del {} dev uplink", ROUTER.ip(family))).unwrap();
        rig.expect_untouched(Hook::Xdp, &udp(client, frontend, 8).frame());
        rig.expect(Sent, Hook::UplinkIngress, &udp(client, frontend, 8).frame());
    });
}

#[test]
fn an_icmp_error_is_translated_with_its_quote() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let (client, frontend, backend) =
            (CLIENT.at(family, 40000), SERVICE.at(family, PORT), REMOTE.at(family, TARGET_PORT));
        rig.expect(Pass, Hook::From(Client), &udp(client, frontend, 8).frame());
        let error = too_big(ROUTER.ip(family), &udp(client, backend, 8));
        let error = read(&rig.expect(Pass, Hook::To(Client), &error.frame()));
        assert_eq!((error.to, error.quoted_ends()), (client.ip(), (client, frontend)));

        let (client, frontend) = (OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT));
        let (source, _) = ends(&rig.expect(Sent, Hook::Xdp, &tcp(client, frontend, SYN).frame()));
        for hook in [Hook::Xdp, Hook::UplinkIngress] {
            let about_reply = too_big(ROUTER.ip(family), &tcp(frontend, client, ACK).with_options());
            let error = read(&rig.expect(Sent, hook, &about_reply.frame()));
            assert_eq!(
                (error.from, error.to, error.quoted_ends()),
                (source.ip(), backend.ip(), (backend, source))
            );
        }
    });
}

#[test]
fn every_fragment_follows_the_first() {
    let backends: Vec<Host> = (1..=9).map(|last| Host(Ipv4Addr::new(10, 2, 0, last))).collect();
    in_both_families(&[pods(), service("", &backends)], |rig, family| {
        let paths = [
            (Pass, Hook::From(Client), CLIENT.at(family, 40000), SERVICE.at(family, PORT)),
            (Sent, Hook::Xdp, OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT)),
            (Sent, Hook::UplinkIngress, OUTSIDE.at(family, 40001), NODE.at(family, NODE_PORT)),
        ];
        for (action, hook, client, frontend) in paths {
            let fragments = udp(client, frontend, 4000).fragments(client.port(), 1400);
            let translated: Vec<_> =
                fragments.iter().map(|fragment| rig.expect(action, hook, fragment)).collect();
            assert_eq!(reassemble(&translated).ends().1.port(), TARGET_PORT);
        }
    });
}

#[test]
fn a_udp_datagram_without_a_checksum_gets_none() {
    let test = |rig: &mut Rig| {
        rig.apply(&service("", &[REMOTE]))?;
        let mut request = udp(OUTSIDE.at(Family::V4, 40000), NODE.at(Family::V4, NODE_PORT), 8);
        request.body[6..8].fill(0);
        for hook in [Hook::Xdp, Hook::UplinkIngress] {
            assert_eq!(rig.expect(Sent, hook, &request.frame())[ETHERNET + 26..][..2], [0, 0]);
        }
        Ok(())
    };
    Rig::with(test).unwrap();
}

#[test]
fn source_ports_avoid_node_ports_sockets_and_each_other() {
    let settings =
        Settings { first_source_port: NODE_PORT - 1, last_source_port: NODE_PORT + 1, ..Settings::DEFAULT };
    let test = |rig: &mut Rig| {
        rig.apply(&service("", &[REMOTE]))?;
        for family in Family::ALL {
            let _own = UdpSocket::bind(NODE.at(family, NODE_PORT - 1))?;
            let request = |port| udp(OUTSIDE.at(family, port), NODE.at(family, NODE_PORT), 8).frame();
            assert_eq!(ends(&rig.expect(Sent, Hook::Xdp, &request(40000))).0.port(), NODE_PORT + 1);
            rig.expect_drop(DropReason::NoSourcePort, Hook::Xdp, &request(40001));
            rig.expect(Sent, Hook::Xdp, &request(40000));
        }
        Ok(())
    };
    Rig::with_settings(settings, test).unwrap();
}

#[test]
fn affinity_sticks_until_the_backend_leaves() {
    let backends: Vec<Host> = (1..=9).map(|last| Host(Ipv4Addr::new(10, 2, 0, last))).collect();
    in_both_families(&[pods(), service("sessionAffinity: ClientIP,", &backends)], |rig, family| {
        let only_choice = |rig: &mut Rig, ports: std::ops::Range<u16>| {
            let syn = |port| tcp(CLIENT.at(family, port), SERVICE.at(family, PORT), SYN).frame();
            let chosen: BTreeSet<_> =
                ports.map(|port| ends(&rig.expect(Pass, Hook::From(Client), &syn(port))).1.ip()).collect();
            assert_eq!(chosen.len(), 1);
            *chosen.first().unwrap()
        };
        let first = only_choice(rig, 40000..40020);
        let others: Vec<Host> =
            backends.iter().copied().filter(|backend| backend.ip(family) != first).collect();
        rig.apply(&service("sessionAffinity: ClientIP,", &others)).unwrap();
        assert_ne!(only_choice(rig, 40020..40040), first);
    });
}

#[test]
fn affinity_lasts_for_its_timeout_after_each_new_connection() {
    let backends: Vec<Host> = (1..=9).map(|last| Host(Ipv4Addr::new(10, 2, 0, last))).collect();
    let spec = "sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 100}},";
    in_both_families(&[pods(), service(spec, &backends)], |rig, family| {
        let mut choices = |ports: std::ops::Range<u16>, pause| {
            let connect = |port| {
                rig.age_affinity(pause);
                let syn = tcp(CLIENT.at(family, port), SERVICE.at(family, PORT), SYN).frame();
                ends(&rig.expect(Pass, Hook::From(Client), &syn)).1
            };
            ports.map(connect).collect::<BTreeSet<_>>().len()
        };
        assert_eq!(choices(40000..40020, 60), 1);
        assert!(choices(40020..40040, 101) > 1);
    });
}

#[test]
fn sctp_keeps_a_right_crc_at_every_length() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let (client, frontend) = (CLIENT.at(family, 40000), SERVICE.at(family, PORT));
        let (outside, node_port, backend) =
            (OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT), REMOTE.at(family, TARGET_PORT));
        for (chunk_type, length) in [(1, 16), (0, 0), (0, 4), (0, 236), (0, 1004), (0, 1400)] {
            let request =
                rig.expect(Pass, Hook::From(Client), &sctp(client, frontend, chunk_type, length).frame());
            assert_eq!(ends(&request), (client, backend));
            let reply =
                rig.expect(Pass, Hook::To(Client), &sctp(backend, client, 3, length).with_options().frame());
            assert_eq!(ends(&reply), (frontend, client));

            let (source, _) =
                ends(&rig.expect(Sent, Hook::Xdp, &sctp(outside, node_port, chunk_type, length).frame()));
            let reply = rig.expect(Sent, Hook::UplinkIngress, &sctp(backend, source, 3, length).frame());
            assert_eq!(ends(&reply), (node_port, outside));
        }
    });
}
