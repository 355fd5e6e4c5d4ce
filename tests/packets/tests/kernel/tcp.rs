//! Only a connection's own ends can confirm or close it.

use std::net::{Ipv4Addr, SocketAddr};

use tidegate_common::DropReason::PolicyIngress;
use tidegate_common::table::phase;
use tidegate_packets::Action::Pass;
use tidegate_packets::Device::Client;
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{PORT, pods, policy, service};
use tidegate_packets::{CLIENT, Family, Hook, Host, REMOTE, Rig, SERVICE};

use crate::from_scratch;

const OTHER: Host = Host(Ipv4Addr::new(10, 2, 0, 9));
const FAR: u32 = 1 << 29;
const OPEN: u8 = phase::OPEN | phase::KEPT;

/// A pod's connection to the Service. The numbers are those that the client and the server send next.
#[derive(Clone, Copy)]
struct Stream {
    client: SocketAddr,
    frontend: SocketAddr,
    backend: SocketAddr,
    next: [u32; 2],
}

impl Stream {
    /// Both numbers are about to wrap.
    fn half_open(rig: &mut Rig, family: Family) -> Self {
        let (client, frontend) = (CLIENT.at(family, 40000), SERVICE.at(family, PORT));
        let mut stream = Self { client, frontend, backend: frontend, next: [u32::MAX - 9, u32::MAX - 99] };
        stream.backend = stream.request(rig, SYN, [u32::MAX, 0]);
        stream.reply(rig, SYN | ACK, [u32::MAX, 0]);
        stream
    }

    fn open(rig: &mut Rig, family: Family) -> Self {
        let stream = Self::half_open(rig, family);
        stream.request(rig, ACK, [0, 0]);
        stream
    }

    /// The segment's numbers are so far from the right ones. Returns where it went.
    fn request(&self, rig: &mut Rig, flags: u8, [own, other]: [u32; 2]) -> SocketAddr {
        let numbers = [self.next[0].wrapping_add(own), self.next[1].wrapping_add(other)];
        ends(&rig.expect(
            Pass,
            Hook::From(Client),
            &segment(self.client, self.frontend, flags, numbers, 0).frame(),
        ))
        .1
    }

    #[track_caller]
    fn reply(&self, rig: &mut Rig, flags: u8, [own, other]: [u32; 2]) {
        let numbers = [self.next[1].wrapping_add(own), self.next[0].wrapping_add(other)];
        let reply = segment(self.backend, self.client, flags, numbers, 0).frame();
        assert_eq!(ends(&rig.expect(Pass, Hook::To(Client), &reply)).0, self.frontend);
    }
}

fn phases(rig: &Rig) -> Vec<u8> {
    rig.flows().iter().map(|flow| flow.life.phase).collect()
}

fn with_service(test: impl Fn(&mut Rig, Family) + Sync) {
    from_scratch(&Default::default(), &[pods(), service("", &[REMOTE])], test);
}

#[test]
fn no_blind_segment_from_either_side_ends_a_connection() {
    with_service(|rig, family| {
        let stream = Stream::open(rig, family);
        // A new connection would go elsewhere.
        rig.apply(&service("", &[OTHER])).unwrap();
        for flags in [RST, RST | ACK, FIN | ACK, ACK, RST, SYN | ACK, SYN] {
            assert_eq!(stream.request(rig, flags, [FAR, FAR]), stream.backend);
            // A real end answers a SYN.
            stream.reply(rig, ACK, [0, 0]);
            stream.reply(rig, flags, [FAR, FAR]);
            assert_eq!(phases(rig), [OPEN], "after flags {flags:#x}");
            stream.request(rig, ACK, [0, 0]);
            rig.age_flows(3600);
        }
        // In the window, but not what the client expects.
        stream.reply(rig, RST, [1000, 0]);
        assert_eq!(phases(rig), [OPEN]);
        stream.reply(rig, RST, [0, 0]);
        assert_eq!(phases(rig), [phase::RESET]);
    });
}

#[test]
fn a_reset_counts_at_the_number_that_its_receiver_has_acknowledged() {
    with_service(|rig, family| {
        let stream = Stream::open(rig, family);
        // The hook has missed what the client acknowledges.
        stream.request(rig, ACK, [0, 5_000_000]);
        stream.reply(rig, RST, [0, 0]);
        assert_eq!(phases(rig), [OPEN]);
        stream.reply(rig, RST, [5_000_000, 0]);
        assert_eq!(phases(rig), [phase::RESET]);
    });
}

#[test]
fn a_client_that_has_not_seen_the_servers_number_gets_no_lasting_room() {
    with_service(|rig, family| {
        let stream = Stream::half_open(rig, family);
        stream.request(rig, ACK, [0, FAR]);
        assert_eq!(phases(rig), [phase::OPENING]);
    });
}

#[test]
fn a_client_that_has_lost_a_connection_can_open_another_from_its_port() {
    with_service(|rig, family| {
        let old = Stream::open(rig, family);
        let new = Stream { next: old.next.map(|number| number.wrapping_add(FAR)), ..old };
        new.request(rig, SYN, [u32::MAX, 0]);
        new.reply(rig, SYN | ACK, [u32::MAX, 0]);
        new.request(rig, FIN | ACK, [0, 0]);
        assert_eq!(phases(rig), [phase::HALF_CLOSED | phase::KEPT]);

        // A backend that has gone does not answer, and the repeated SYN finds another.
        rig.apply(&service("", &[OTHER])).unwrap();
        old.request(rig, SYN, [0, 0]);
        rig.age_flows(1);
        assert_eq!(old.request(rig, SYN, [0, 0]).ip(), OTHER.ip(family));
    });
}

#[test]
fn a_syn_against_an_open_connection_is_judged_as_a_new_one_and_changes_nothing() {
    with_service(|rig, family| {
        rig.apply(&policy("client", "policyTypes: [Ingress]")).unwrap();
        let stream = Stream::open(rig, family);
        rig.expect_drop(PolicyIngress, Hook::To(Client), &tcp(stream.backend, stream.client, SYN).frame());
        stream.reply(rig, ACK, [0, 0]);
        assert_eq!(phases(rig), [OPEN]);
    });
}
