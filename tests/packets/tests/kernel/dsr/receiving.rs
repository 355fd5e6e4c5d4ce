//! The backend's node, and whom it believes.

use tidegate_common::DropReason;
use tidegate_packets::Action::{Drop, Pass};
use tidegate_packets::conversation::Speaker::{Client, Server};
use tidegate_packets::conversation::{Conversation, SHORT_CONNECTION, Transport};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::{ends, read};
use tidegate_packets::manifest::{NODE_PORT, PORT, TARGET_PORT, deny_all};
use tidegate_packets::{CLIENT, Device, Hook, NODE, OUTSIDE, REMOTE, ROUTER, SERVER};

use super::{BALANCER, OTHER_NODE, direct, with_dsr, wrapped};

#[test]
fn the_backend_sees_the_client_and_its_replies_have_the_services_address() {
    with_dsr(&direct("random", "", &[SERVER, REMOTE]), |rig, family| {
        let backend = SERVER.at(family, TARGET_PORT);
        for (port, frontend) in
            [(40_000, BALANCER.at(family, PORT)), (40_001, OTHER_NODE.at(family, NODE_PORT))]
        {
            let client = OUTSIDE.at(family, port);
            let packets = [
                (tcp(client, frontend, SYN), tcp(backend, client, SYN | ACK)),
                (udp(client, frontend, 9), udp(backend, client, 9)),
            ];
            for (request, reply) in packets.iter().chain(&packets) {
                let frame = wrapped(OTHER_NODE.ip(family), backend, request).frame();
                rig.expect_untouched(Hook::Xdp, &frame);
                assert_eq!(ends(&rig.expect(Pass, Hook::UplinkIngress, &frame)), (client, backend));
                assert_eq!(ends(&rig.expect(Pass, Hook::UplinkEgress, &reply.frame())), (frontend, client));
            }
        }
    });
}

#[test]
fn unwrapped_packets_keep_the_flow_up_to_date() {
    with_dsr(&direct("random", "", &[SERVER]), |rig, family| {
        let (client, backend) = (OUTSIDE.at(family, 40_000), SERVER.at(family, TARGET_PORT));
        let mut talk = Conversation::new(Transport::Tcp, client, backend);
        let syn = Conversation::new(Transport::Tcp, client, BALANCER.at(family, PORT))
            .say(Client, SHORT_CONNECTION[0].1);
        rig.expect(Pass, Hook::UplinkIngress, &wrapped(OTHER_NODE.ip(family), backend, &read(&syn)).frame());
        let kept = SHORT_CONNECTION.map(|(speaker, segment)| {
            let frame = talk.say(speaker, segment);
            match speaker {
                Client => rig.expect_untouched(Hook::UplinkIngress, &frame),
                Server => assert_eq!(
                    ends(&rig.expect(Pass, Hook::UplinkEgress, &frame)).0,
                    BALANCER.at(family, PORT)
                ),
            }
            rig.kept_flows().len()
        });
        assert_eq!(kept, [0, 0, 1, 1, 1, 1, 0, 0]);
    });
}

#[test]
fn nothing_is_unwrapped_but_a_nodes_packet_for_a_service_and_its_local_backend() {
    let ranges =
        "loadBalancerSourceRanges: [198.51.100.0/24, 10.0.0.0/8, 'fd00::c633:6400/120', 'fd00::a00:0/104'],";
    with_dsr(&direct("random", ranges, &[SERVER, REMOTE]), |rig, family| {
        let (node, client) = (OTHER_NODE.ip(family), OUTSIDE.at(family, 40_000));
        let (frontend, backend) = (BALANCER.at(family, PORT), SERVER.at(family, TARGET_PORT));
        let syn = tcp(client, frontend, SYN);
        let strangers = wrapped(OUTSIDE.ip(family), backend, &syn);
        let in_transit = wrapped(OUTSIDE.ip(family), REMOTE.at(family, TARGET_PORT), &syn);
        for frame in [
            strangers.frame(),
            in_transit.frame(),
            in_transit.fragments(7, 8).remove(0),
            in_transit.with_options().frame(),
        ] {
            rig.expect_drop(DropReason::SpoofedSource, Hook::UplinkIngress, &frame);
        }
        for (backend, inside) in [
            (CLIENT.at(family, TARGET_PORT), syn.clone()),
            (SERVER.at(family, 22), syn.clone()),
            (backend, tcp(client, BALANCER.at(family, PORT + 1), SYN)),
            (backend, tcp(client, ROUTER.at(family, NODE_PORT), SYN)),
            (backend, tcp(ROUTER.at(family, 40_000), frontend, SYN)),
            (backend, tcp(REMOTE.at(family, 40_000), frontend, SYN)),
        ] {
            rig.expect_drop(
                DropReason::NoLocalBackend,
                Hook::UplinkIngress,
                &wrapped(node, backend, &inside).frame(),
            );
        }
        let nested = wrapped(node, backend, &wrapped(node, backend, &syn));
        rig.expect_drop(DropReason::Malformed, Hook::UplinkIngress, &nested.frame());
        rig.expect_untouched(
            Hook::UplinkIngress,
            &wrapped(node, REMOTE.at(family, TARGET_PORT), &syn).frame(),
        );
        assert_eq!(rig.flows(), []);

        let mut other_tunnel = strangers;
        other_tunnel.body[4] = 0;
        rig.expect_untouched(Hook::UplinkIngress, &other_tunnel.frame());
    });
}

#[test]
fn a_pod_cannot_wrap_and_policy_judges_the_client() {
    with_dsr(&(direct("random", "", &[SERVER]) + &deny_all("server")), |rig, family| {
        let syn = tcp(OUTSIDE.at(family, 40_000), BALANCER.at(family, PORT), SYN);
        let pods = wrapped(CLIENT.ip(family), OTHER_NODE.at(family, TARGET_PORT), &syn);
        let mut other_tunnel = pods.clone();
        other_tunnel.body[4] = 0;
        rig.expect_untouched(Hook::From(Device::Client), &other_tunnel.frame());
        for frame in [pods.frame(), pods.fragments(7, 8).remove(0)] {
            rig.expect_drop(DropReason::SpoofedSource, Hook::From(Device::Client), &frame);
        }

        let masqueraded = wrapped(NODE.ip(family), OTHER_NODE.at(family, TARGET_PORT), &syn);
        rig.expect_drop(DropReason::SpoofedSource, Hook::UplinkEgress, &masqueraded.frame());

        let genuine = wrapped(OTHER_NODE.ip(family), SERVER.at(family, TARGET_PORT), &syn);
        let unwrapped = rig.expect(Pass, Hook::UplinkIngress, &genuine.frame());
        rig.expect_drop(DropReason::PolicyIngress, Hook::To(Device::Server), &unwrapped);
    });
}

#[test]
fn a_second_connection_with_the_same_ends_at_the_backend_is_dropped() {
    with_dsr(&direct("random", "", &[SERVER]), |rig, family| {
        let (client, backend) = (OUTSIDE.at(family, 40_000), SERVER.at(family, TARGET_PORT));
        for (frontend, action) in
            [(BALANCER.at(family, PORT), Pass), (OTHER_NODE.at(family, NODE_PORT), Drop)]
        {
            let frame = wrapped(OTHER_NODE.ip(family), backend, &tcp(client, frontend, SYN)).frame();
            rig.expect(action, Hook::UplinkIngress, &frame);
        }
        let reply = rig.expect(Pass, Hook::UplinkEgress, &tcp(backend, client, SYN | ACK).frame());
        assert_eq!(ends(&reply), (BALANCER.at(family, PORT), client));
    });
}
