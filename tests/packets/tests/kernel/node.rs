//! The node's own connections: to Services, and beside masqueraded ones.

use std::net::SocketAddr;

use tidegate::bpf::Program;
use tidegate_common::DropReason::PolicyIngress;
use tidegate_common::Settings;
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::Device::{Loopback, Server, Uplink};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::{ends, read};
use tidegate_packets::manifest::{NODE_PORT, PORT, TARGET_PORT, deny_all, pods, service};
use tidegate_packets::{CLIENT, Hook, NODE, OUTSIDE, REMOTE, Rig, SERVER, SERVICE};

use crate::in_both_families;

/// tc sends a direct flow past the uplink's way out.
fn expect_direct_flow_to_leave(rig: &mut Rig, source: SocketAddr, backend: SocketAddr) {
    for flags in [SYN, ACK] {
        let frame = tcp(source, backend, flags).frame();
        let run = rig.run_on(Program::UplinkEgress, Uplink.index(), Uplink.index(), &frame).unwrap();
        assert_eq!((run.action, run.frame), (Pass, frame));
    }
}

#[test]
fn a_direct_flow_is_not_taken_for_a_host_dnat_flow_with_its_port() {
    let one_port = Settings { first_source_port: 5000, last_source_port: 5000, ..Settings::DEFAULT };
    crate::with_settings(one_port, &[service("", &[REMOTE])], |rig, family| {
        let frontend = NODE.at(family, NODE_PORT);
        let turned =
            rig.expect(Sent, Hook::NodeTo(Loopback), &tcp(NODE.at(family, 40000), frontend, SYN).frame());
        let direct = rig.expect(Sent, Hook::Xdp, &tcp(OUTSIDE.at(family, 40000), frontend, SYN).frame());
        let (source, backend) = ends(&direct);
        assert_eq!((source, backend), ends(&turned));
        expect_direct_flow_to_leave(rig, source, backend);
    });
}

#[test]
fn the_node_reaches_a_pod_through_its_service_under_deny_all() {
    in_both_families(&[pods(), deny_all("server"), service("", &[SERVER])], |rig, family| {
        let client = NODE.at(family, 40000);
        for (exit, frontend) in [(Uplink, SERVICE.at(family, PORT)), (Loopback, NODE.at(family, NODE_PORT))] {
            let turned = rig.expect(Sent, Hook::NodeTo(exit), &tcp(client, frontend, SYN).frame());
            let (source, backend) = ends(&rig.expect(Pass, Hook::NodeTo(Server), &turned));
            assert_eq!(backend, SERVER.at(family, TARGET_PORT));
            let homeward = rig.expect(Sent, Hook::From(Server), &tcp(backend, source, SYN | ACK).frame());
            let reply = rig.expect(Sent, Hook::NodeTo(Loopback), &homeward);
            assert_eq!(ends(&reply), (frontend, client));
            assert_eq!(reply[..6], if exit == Uplink { NODE_MAC } else { [0; 6] });
        }
    });
}

#[test]
fn a_pod_without_hooks_is_served_but_is_not_the_node() {
    in_both_families(&[pods(), deny_all("server"), service("", &[SERVER])], |rig, family| {
        let request = udp(CLIENT.at(family, 40000), SERVICE.at(family, PORT), 8).frame();
        let turned = rig.expect(Sent, Hook::UplinkEgress, &request);
        assert_eq!(ends(&turned).1, SERVER.at(family, TARGET_PORT));
        rig.expect_drop(PolicyIngress, Hook::To(Server), &turned);
    });
}

#[test]
fn a_service_without_endpoints_refuses_the_node() {
    in_both_families(&[service("", &[])], |rig, family| {
        let (client, frontend) = (NODE.at(family, 40000), SERVICE.at(family, PORT));
        let reset = read(&rig.expect(Sent, Hook::NodeTo(Uplink), &tcp(client, frontend, SYN).frame()));
        assert_eq!((reset.ends(), reset.body[13]), ((frontend, client), RST | ACK));
    });
}

#[test]
fn a_socket_that_picks_a_masqueraded_flows_port_is_moved_to_another() {
    in_both_families(&[service("", &[REMOTE])], |rig, family| {
        let (client, frontend) = (OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT));
        let (taken, backend) = ends(&rig.expect(Sent, Hook::Xdp, &tcp(client, frontend, SYN).frame()));
        let (moved, _) = ends(&rig.expect(Pass, Hook::NodeTo(Uplink), &tcp(taken, backend, SYN).frame()));
        assert_ne!(moved, taken);
        let answer = |to| tcp(backend, to, SYN | ACK).frame();
        assert_eq!(ends(&rig.expect(Pass, Hook::UplinkIngress, &answer(moved))), (backend, taken));
        assert_eq!(ends(&rig.expect(Sent, Hook::Xdp, &answer(taken))), (frontend, client));
        expect_direct_flow_to_leave(rig, taken, backend);
    });
}

#[test]
fn a_reply_to_a_source_port_that_is_also_a_node_port_starts_no_service_flow() {
    in_both_families(&[service("", &[REMOTE])], |rig, family| {
        let (masqueraded, server) = (NODE.at(family, NODE_PORT), OUTSIDE.at(family, 53));
        rig.expect_untouched(Hook::UplinkEgress, &udp(masqueraded, server, 8).frame());
        for hook in [Hook::Xdp, Hook::UplinkIngress] {
            rig.expect_untouched(hook, &udp(server, masqueraded, 8).frame());
        }
    });
}
