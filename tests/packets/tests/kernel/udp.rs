//! When UDP counts as lasting, and flows that only guard the node's own ports.

use std::net::SocketAddr;

use tidegate_common::table::phase;
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::Device::{Client, Loopback, Uplink};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{NODE_PORT, PORT, pods, service};
use tidegate_packets::{CLIENT, Hook, NODE, OUTSIDE, REMOTE, Rig, SERVICE};

use crate::from_scratch;

/// `>` is a request, `<` an answer, and a digit so many seconds.
fn phase_after(rig: &mut Rig, client: SocketAddr, server: SocketAddr, story: &str) -> u8 {
    for step in story.chars() {
        match step {
            '>' => rig.expect_untouched(Hook::From(Client), &udp(client, server, 8).frame()),
            '<' => rig.expect_untouched(Hook::To(Client), &udp(server, client, 8).frame()),
            seconds => rig.age_flows(seconds.to_digit(10).unwrap()),
        }
    }
    let flows = rig.flows();
    flows.iter().find(|flow| flow.request.tuple.source_port.number == client.port()).unwrap().life.phase
}

#[test]
fn only_a_stream_holds_lasting_room() {
    const STREAM: u8 = phase::STREAM | phase::KEPT;
    from_scratch(&Default::default(), &[pods()], |rig, family| {
        let stories = [
            (8080, ">9>9>", phase::UNANSWERED),
            (8080, ">9<", phase::ANSWERED),
            (8080, "><><", phase::ANSWERED),
            (8080, "><9><9><", phase::ANSWERED_AGAIN),
            (8080, "><>3>", STREAM),
            (8080, "><3<", STREAM),
            (53, "><><9><><3<", phase::ANSWERED),
            (5353, "><9><", phase::ANSWERED),
        ];
        for (client, (port, story, phase)) in (40000..).zip(stories) {
            let found = phase_after(rig, CLIENT.at(family, client), REMOTE.at(family, port), story);
            assert_eq!(found, phase, "{story} on port {port}");
        }
    });
}

#[test]
fn a_reply_to_the_node_starts_no_flow_when_a_service_gets_its_port() {
    for hook in [Hook::NodeTo(Uplink), Hook::UplinkEgress] {
        from_scratch(&Default::default(), &[], |rig, family| {
            let (own, server) = (NODE.at(family, NODE_PORT), OUTSIDE.at(family, 53));
            rig.expect_untouched(hook, &udp(own, server, 8).frame());
            rig.apply(&service("", &[REMOTE])).unwrap();
            rig.expect_untouched(Hook::Xdp, &udp(server, own, 8).frame());
            rig.expect_untouched(Hook::UplinkIngress, &udp(server, own, 8).frame());
        });
    }
}

#[test]
fn no_flow_hides_a_service_that_comes_later() {
    from_scratch(&Default::default(), &[pods()], |rig, family| {
        let (frontend, node_port) = (SERVICE.at(family, PORT), NODE.at(family, NODE_PORT));
        let [pod, node, outside] = [CLIENT, NODE, OUTSIDE].map(|host| host.at(family, 40000));
        phase_after(rig, pod, frontend, "><>3>");
        rig.expect_untouched(Hook::NodeTo(Uplink), &udp(node, frontend, 8).frame());
        // A server on the node has had the port.
        rig.expect_untouched(Hook::Xdp, &udp(outside, node_port, 8).frame());
        rig.expect_untouched(Hook::NodeTo(Uplink), &udp(node_port, outside, 8).frame());

        rig.apply(&service("", &[REMOTE])).unwrap();
        for (action, hook, from, to) in [
            (Pass, Hook::From(Client), pod, frontend),
            (Sent, Hook::NodeTo(Loopback), node, frontend),
            (Sent, Hook::Xdp, outside, node_port),
        ] {
            assert_eq!(ends(&rig.expect(action, hook, &udp(from, to, 8).frame())).1.ip(), REMOTE.ip(family));
        }
    });
}

#[test]
fn what_the_node_routes_or_tunnels_and_its_own_tcp_get_no_flow() {
    from_scratch(&Default::default(), &[service("", &[REMOTE])], |rig, family| {
        let [node, routed] = [NODE, REMOTE].map(|host| host.at(family, 40000));
        rig.expect_untouched(Hook::UplinkEgress, &udp(routed, OUTSIDE.at(family, 53), 8).frame());
        rig.expect_untouched(Hook::UplinkEgress, &udp(node, OUTSIDE.at(family, 4789), 8).frame());
        rig.expect_untouched(Hook::NodeTo(Uplink), &tcp(node, OUTSIDE.at(family, 443), SYN).frame());
        assert_eq!(rig.flows(), []);
    });
}
