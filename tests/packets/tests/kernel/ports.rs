//! The order of source ports, and the backend's TIME_WAIT.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};

use tidegate_common::Settings;
use tidegate_packets::Action::Sent;
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{NODE_PORT, service};
use tidegate_packets::{Family, Hook, Host, NODE, REMOTE, Rig};

const PORTS: u16 = 24;
const FEW: Settings =
    Settings { first_source_port: 5000, last_source_port: 4999 + PORTS, ..Settings::DEFAULT };

fn with_few_ports(test: impl Fn(&mut Rig, Family) + Send) {
    crate::with_settings(FEW, &[service("", &[REMOTE])], test);
}

fn client(family: Family, number: u16) -> SocketAddr {
    Host(Ipv4Addr::new(198, 51, 100, number as u8)).at(family, 40000 + number)
}

fn forward(rig: &mut Rig, packet: Datagram) -> (SocketAddr, SocketAddr) {
    ends(&rig.expect(Sent, Hook::Xdp, &packet.frame()))
}

/// A whole connection that the backend closes first. Returns its source port.
fn connect(rig: &mut Rig, family: Family, number: u16, sequence: u32, timestamp: u32) -> u16 {
    let (client, frontend) = (client(family, number), NODE.at(family, NODE_PORT));
    let (source, backend) = forward(rig, segment(client, frontend, SYN, [sequence, 0], timestamp));
    forward(rig, segment(backend, source, SYN | ACK, [7, sequence + 1], 1));
    forward(rig, segment(client, frontend, ACK, [sequence + 1, 8], timestamp));
    forward(rig, segment(backend, source, FIN | ACK, [8, sequence + 1], 1));
    forward(rig, segment(client, frontend, FIN | ACK, [sequence + 1, 9], timestamp));
    source.port()
}

#[test]
fn every_port_is_used_and_the_longest_unused_comes_first() {
    with_few_ports(|rig, family| {
        let exchange = |number| {
            let (source, backend) = forward(rig, udp(client(family, number), NODE.at(family, NODE_PORT), 8));
            forward(rig, udp(backend, source, 8));
            rig.age_flows(1);
            source.port()
        };
        let ports = Vec::from_iter((0..3 * PORTS).map(exchange));
        assert_eq!(BTreeSet::from_iter(&ports).len(), usize::from(PORTS));
        assert_eq!(ports[usize::from(PORTS)..], ports[..2 * usize::from(PORTS)]);
    });
}

#[test]
fn a_port_in_time_wait_goes_only_to_a_syn_that_the_backend_will_accept() {
    with_few_ports(|rig, family| {
        // The timestamp decides if both have one, whatever the sequence number, and else that does.
        let timestamps: fn(u32) -> (u32, u32) = |value| (9000 - value, value);
        let sequences: fn(u32) -> (u32, u32) = |value| (value, 0);
        for numbers in [timestamps, sequences] {
            let mut early = BTreeSet::new();
            for number in 0..PORTS {
                let (sequence, timestamp) = numbers(if number % 3 == 0 { 1000 } else { 3000 });
                let port = connect(rig, family, number, sequence, timestamp);
                early.extend((number % 3 == 0).then_some(port));
            }
            let (sequence, timestamp) = numbers(2000);
            for number in PORTS..PORTS + 4 {
                assert!(early.remove(&connect(rig, family, number, sequence, timestamp)));
            }
            // With no safe port, the client's reset will end the wait.
            let (sequence, timestamp) = numbers(500);
            connect(rig, family, 99, sequence, timestamp);
            rig.age_flows(70);
        }
    });
}
