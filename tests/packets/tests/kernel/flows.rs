//! How flows come and go.

use std::net::{Ipv4Addr, SocketAddr};

use tidegate::bpf::FlowTable;
use tidegate_packets::Action::Pass;
use tidegate_packets::Device::Client;
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{PORT, TARGET_PORT, pods, service};
use tidegate_packets::{CLIENT, Family, Hook, Host, REMOTE, Rig, SERVICE};

use crate::in_both_families;

const OTHER: Host = Host(Ipv4Addr::new(10, 2, 0, 9));
const HOUR: u32 = 3600;

fn send(rig: &mut Rig, packet: Datagram) -> SocketAddr {
    ends(&rig.expect(Pass, Hook::From(Client), &packet.frame())).1
}

/// Returns the client, the frontend and the backend.
fn connect(rig: &mut Rig, family: Family) -> [SocketAddr; 3] {
    let (client, frontend) = (CLIENT.at(family, 40000), SERVICE.at(family, PORT));
    let backend = send(rig, tcp(client, frontend, SYN));
    rig.expect(Pass, Hook::To(Client), &tcp(backend, client, SYN | ACK).frame());
    assert_eq!(rig.kept_flows(), [], "a SYN and its answer prove nothing about the client");
    send(rig, tcp(client, frontend, ACK));
    assert_eq!(rig.kept_flows().len(), 1);
    [client, frontend, backend]
}

#[test]
fn an_open_connection_keeps_its_backend_and_a_reused_port_gets_a_live_one() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let [client, frontend, backend] = connect(rig, family);
        rig.apply(&service("", &[OTHER])).unwrap();
        assert_eq!(send(rig, tcp(client, frontend, FIN | ACK)), backend);
        rig.expect(Pass, Hook::To(Client), &tcp(backend, client, FIN | ACK).frame());
        assert_eq!(rig.kept_flows(), [], "a closed connection gives up its place");
        assert_eq!(send(rig, tcp(client, frontend, ACK)), backend);
        assert_eq!(send(rig, tcp(client, frontend, SYN)), OTHER.at(family, TARGET_PORT));
    });
}

#[test]
fn an_idle_connection_lasts_a_day_and_is_then_swept() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let [client, frontend, backend] = connect(rig, family);
        let table = FlowTable::open(&rig.pin_dir).unwrap();
        for _ in 0..3 {
            rig.age_flows(23 * HOUR);
            assert_eq!(table.sweep().unwrap().expired, 0);
            assert_eq!(send(rig, tcp(client, frontend, ACK)), backend);
        }
        // The client's packets alone have kept the other direction alive.
        assert_eq!(ends(&rig.expect(Pass, Hook::To(Client), &tcp(backend, client, ACK).frame())).0, frontend);

        rig.age_flows(28 * HOUR);
        rig.expect_untouched(Hook::From(Client), &tcp(client, frontend, RST).frame());
        assert_eq!(table.sweep().unwrap().expired, 2);
        assert_eq!(rig.kept_flows(), []);
    });
}

#[test]
fn udp_from_one_port_follows_the_service_through_every_change() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let request = udp(CLIENT.at(family, 5353), SERVICE.at(family, PORT), 8);
        assert_eq!(send(rig, request.clone()).ip(), REMOTE.ip(family));
        rig.apply(&service("", &[])).unwrap();
        rig.expect(tidegate_packets::Action::Sent, Hook::From(Client), &request.frame());
        rig.apply(&service("", &[OTHER])).unwrap();
        assert_eq!(send(rig, request).ip(), OTHER.ip(family));
    });
}

#[test]
fn a_flow_that_began_before_its_service_finds_it() {
    let test = |rig: &mut Rig| {
        let request = |family| udp(CLIENT.at(family, 5353), SERVICE.at(family, PORT), 8);
        Family::ALL
            .into_iter()
            .for_each(|family| rig.expect_untouched(Hook::From(Client), &request(family).frame()));
        rig.apply(&service("", &[REMOTE]))?;
        Family::ALL
            .into_iter()
            .for_each(|family| assert_eq!(send(rig, request(family)).ip(), REMOTE.ip(family)));
        Ok(())
    };
    Rig::with(test).unwrap();
}

#[test]
fn a_direct_connection_from_the_same_port_takes_another_source_port() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let (client, frontend, backend) =
            (CLIENT.at(family, 40000), SERVICE.at(family, PORT), REMOTE.at(family, TARGET_PORT));
        send(rig, tcp(client, frontend, SYN));
        let (moved, _) = ends(&rig.expect(Pass, Hook::From(Client), &tcp(client, backend, SYN).frame()));
        assert_ne!(moved, client);
        let mut answer = |to| ends(&rig.expect(Pass, Hook::To(Client), &tcp(backend, to, SYN | ACK).frame()));
        assert_eq!([answer(client), answer(moved)], [(frontend, client), (backend, client)]);
    });
}
