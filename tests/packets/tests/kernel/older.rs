//! Connections that are older than the hooks, or that another node has served.

use std::net::SocketAddr;

use bytemuck::{Zeroable, bytes_of};
use tidegate::bpf::Program;
use tidegate_common::DropReason::{PolicyEgress, PolicyIngress};
use tidegate_common::{FlowKey, Tuple, protocol};
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::Device::{Client, Uplink};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::read;
use tidegate_packets::manifest::{PORT, TARGET_PORT, pods, policy, service};
use tidegate_packets::{CLIENT, Hook, OUTSIDE, REMOTE, Rig, SERVER, SERVICE};

use crate::from_scratch;

/// As the agent does for a connection of netfilter's.
fn list(rig: &Rig, client: SocketAddr, asked: SocketAddr, server: SocketAddr) {
    let tuple = |to: SocketAddr| Tuple {
        source: client.ip().into(),
        destination: to.ip().into(),
        source_port: client.port().into(),
        destination_port: to.port().into(),
    };
    let key = FlowKey { tuple: tuple(asked), protocol: protocol::TCP, ..FlowKey::zeroed() };
    rig.map("older_flows").put(bytes_of(&key), bytes_of(&tuple(server))).unwrap();
}

#[test]
fn policy_judges_the_real_backend_whichever_end_speaks_first() {
    let egress = "policyTypes: [Ingress, Egress], egress: [{to: [{podSelector: {}}]}]";
    from_scratch(
        &Default::default(),
        &[pods(), policy("client", egress), service("", &[SERVER])],
        |rig, family| {
            let frontend = SERVICE.at(family, PORT);
            for (port, backend, is_allowed) in [(40000, SERVER, true), (40002, OUTSIDE, false)] {
                for first in 0..2 {
                    let client = CLIENT.at(family, port + first);
                    list(rig, client, frontend, backend.at(family, TARGET_PORT));
                    let turns =
                        [(Hook::From(Client), client, frontend), (Hook::To(Client), frontend, client)];
                    for (hook, from, to) in turns.into_iter().cycle().skip(first.into()).take(3) {
                        match is_allowed {
                            true => rig.expect_untouched(hook, &tcp(from, to, ACK).frame()),
                            false => rig.expect_drop(PolicyEgress, hook, &tcp(from, to, ACK).frame()),
                        }
                    }
                }
            }
            rig.expect_drop(
                PolicyIngress,
                Hook::To(Client),
                &tcp(frontend, CLIENT.at(family, 9), ACK).frame(),
            );
            rig.apply(&policy("client", "policyTypes: [Ingress, Egress]")).unwrap();
            rig.expect_drop(
                PolicyEgress,
                Hook::To(Client),
                &tcp(frontend, CLIENT.at(family, 40001), ACK).frame(),
            );
        },
    );
}

#[test]
fn a_segment_that_passes_through_for_a_service_is_reset_unless_netfilter_has_it() {
    from_scratch(&Default::default(), &[service("", &[REMOTE])], |rig, family| {
        let (client, frontend) = (OUTSIDE.at(family, 40000), SERVICE.at(family, PORT));
        let leave = |rig: &mut Rig, packet: Datagram| {
            rig.run_on(Program::UplinkEgress, Uplink.index(), Uplink.index(), &packet.frame()).unwrap()
        };
        let run = leave(rig, tcp(client, frontend, ACK));
        let reset = read(&run.frame);
        assert_eq!((run.action, reset.ends(), reset.body[13]), (Sent, (frontend, client), RST));

        assert_eq!(leave(rig, tcp(client, frontend, RST)).action, Pass);
        assert_eq!(leave(rig, tcp(client, SERVICE.at(family, 9), ACK)).action, Pass);
        list(rig, client, frontend, REMOTE.at(family, TARGET_PORT));
        assert_eq!(leave(rig, tcp(client, frontend, ACK)).action, Pass);
    });
}
