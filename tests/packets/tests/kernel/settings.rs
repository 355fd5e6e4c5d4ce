//! Refusing instead of dropping, keeping open connections, and the packet's mark.

use std::net::{IpAddr, SocketAddr};

use tidegate_common::DropReason::{PolicyEgress, PolicyIngress, SpoofedSource};
use tidegate_common::Settings;
use tidegate_packets::Action::Sent;
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::read;
use tidegate_packets::manifest::{PORT, deny_all, pods, policy, service};
use tidegate_packets::{CLIENT, Family, Hook, REMOTE, SERVER, SERVICE};

use crate::{in_both_families, with_settings};

const REJECTING: Settings = Settings { flags: Settings::REJECT_DENIED, ..Settings::DEFAULT };
const EGRESS_BIT: u32 = 1 << 4;
const INGRESS_BIT: u32 = 1 << 31;
/// Two in one, since each set of settings is another load.
const KEEPING_AND_MARKING: Settings = Settings {
    flags: Settings::KEEP_CONNECTIONS,
    egress_mark: EGRESS_BIT,
    ingress_mark: INGRESS_BIT,
    ..Settings::DEFAULT
};

/// The hook, and the ends of a packet that it denies.
fn both_ways(family: Family) -> [(Hook, SocketAddr, SocketAddr); 2] {
    let (pod, peer) = (SERVER.at(family, 80), REMOTE.at(family, 40000));
    [(Hook::From(Server), pod, peer), (Hook::To(Server), peer, pod)]
}

#[test]
fn a_denied_packet_is_refused_in_both_directions() {
    with_settings(REJECTING, &[pods(), deny_all("server"), service("", &[REMOTE])], |rig, family| {
        let before = [PolicyEgress, PolicyIngress].map(|reason| rig.dropped(reason));
        let number = |bytes: &[u8]| u32::from_be_bytes(bytes.try_into().unwrap());
        for (hook, from, to) in both_ways(family) {
            // The sequence number, the acknowledgement and the flags that RFC 9293 asks of a closed port.
            for (flags, wanted) in [(SYN, (0, SEQUENCE + 1, RST | ACK)), (ACK, (1, 0, RST))] {
                let reset = read(&rig.expect(Sent, hook, &tcp(from, to, flags).with_options().frame()));
                assert_eq!(reset.ends(), (to, from));
                assert_eq!((number(&reset.body[4..8]), number(&reset.body[8..12]), reset.body[13]), wanted);
            }
            for packet in [udp(from, to, 100), sctp(from, to, 1, 16)] {
                let error = read(&rig.expect(Sent, hook, &packet.frame()));
                assert!(error.is_icmp(PORT_UNREACHABLE));
                assert_eq!((error.from, error.to, error.quoted_ends()), (to.ip(), from.ip(), (from, to)));
            }
            let ping = icmp(from.ip(), to.ip(), ECHO_REQUEST, [0; 4], &[]);
            assert!(read(&rig.expect(Sent, hook, &ping.frame())).is_icmp(PORT_UNREACHABLE));
        }
        assert_eq!(
            [PolicyEgress, PolicyIngress].map(|reason| rig.dropped(reason)),
            before.map(|count| count + 5)
        );

        let (pod, frontend) = (SERVER.at(family, 40000), SERVICE.at(family, PORT));
        let reset = rig.expect(Sent, Hook::From(Server), &tcp(pod, frontend, SYN).frame());
        assert_eq!(read(&reset).ends(), (frontend, pod), "the pod knows nothing of the backend");
    });
}

#[test]
fn an_error_a_reset_a_multicast_or_a_forged_source_gets_no_answer() {
    with_settings(REJECTING, &[pods(), deny_all("server")], |rig, family| {
        let group: IpAddr = if family == Family::V4 { "224.0.0.251" } else { "ff02::fb" }.parse().unwrap();
        for (hook, from, to) in both_ways(family) {
            let mut broadcast = udp(from, to, 8).frame();
            broadcast[..6].fill(0xff);
            let unanswered = [
                tcp(from, to, RST).frame(),
                sctp(from, to, 6, 0).frame(),
                too_big(from.ip(), &udp(to, from, 8)).frame(),
                udp(from, SocketAddr::new(group, 5353), 8).frame(),
                broadcast,
            ];
            let reason = if hook == Hook::To(Server) { PolicyIngress } else { PolicyEgress };
            unanswered.iter().for_each(|frame| rig.expect_drop(reason, hook, frame));
            let fragments = udp(from, to, 2000).fragments(7, 1200);
            rig.expect(Sent, hook, &fragments[0]);
            rig.expect_drop(reason, hook, &fragments[1]);
        }
        let forged = tcp(CLIENT.at(family, 40000), REMOTE.at(family, 80), SYN).frame();
        rig.expect_drop(SpoofedSource, Hook::From(Server), &forged);
    });
}

#[test]
fn a_refusal_passes_the_egress_policy_of_the_pod_that_it_speaks_for() {
    with_settings(REJECTING, &[pods(), deny_all("server")], |rig, family| {
        let syn = tcp(REMOTE.at(family, 40000), SERVER.at(family, 80), SYN).frame();
        let refusal = rig.run(Hook::To(Server), &syn).unwrap();
        rig.expect_drop(PolicyEgress, Hook::From(Server), &refusal.frame);
        rig.mark = refusal.mark;
        rig.expect_untouched(Hook::From(Server), &refusal.frame);
        assert_eq!(rig.run(Hook::From(Server), &refusal.frame).unwrap().mark, 0);
        rig.mark = 0;
    });
}

#[test]
fn only_connections_that_were_answered_are_kept_through_a_change() {
    with_settings(KEEPING_AND_MARKING, &[pods(), policy("server", "ingress: [{}]")], |rig, family| {
        let (client, server) = (REMOTE.at(family, 40000), |port| SERVER.at(family, port));
        rig.expect_untouched(Hook::To(Server), &tcp(client, server(80), SYN).frame());
        rig.expect_untouched(Hook::From(Server), &tcp(server(80), client, SYN | ACK).frame());
        rig.expect_untouched(Hook::To(Server), &udp(client, server(53), 8).frame());

        rig.apply(&deny_all("server")).unwrap();
        rig.expect_untouched(Hook::To(Server), &tcp(client, server(80), ACK).frame());
        rig.expect_untouched(Hook::From(Server), &tcp(server(80), client, ACK).frame());
        rig.expect_drop(PolicyIngress, Hook::To(Server), &udp(client, server(53), 8).frame());
        for port in [80, 81] {
            rig.expect_drop(PolicyIngress, Hook::To(Server), &tcp(client, server(port), SYN).frame());
        }
    });
}

fn marking_policies() -> [String; 3] {
    [pods(), policy("client", "policyTypes: [Egress], egress: [{}]"), policy("server", "ingress: [{}]")]
}

#[test]
fn marks_are_copied_into_their_two_bits_and_no_other_changes() {
    with_settings(KEEPING_AND_MARKING, &marking_policies(), |rig, family| {
        let both = EGRESS_BIT | INGRESS_BIT;
        for before in [0, 0x2000, u32::MAX] {
            rig.mark = before;
            for (hook, from, to, shown) in [
                (Hook::From(Client), CLIENT, SERVER, EGRESS_BIT),
                (Hook::To(Server), CLIENT, SERVER, both),
                (Hook::To(Server), REMOTE, SERVER, INGRESS_BIT),
                (Hook::To(Client), REMOTE, CLIENT, 0),
            ] {
                let packet = udp(from.at(family, 40000), to.at(family, 53), 8);
                assert_eq!(rig.run(hook, &packet.frame()).unwrap().mark, before & !both | shown, "{hook:?}");
            }
        }
    });
}

#[test]
fn by_default_the_packets_mark_is_left_alone() {
    in_both_families(&marking_policies(), |rig, family| {
        let packet = udp(CLIENT.at(family, 40000), SERVER.at(family, 53), 8).frame();
        for (before, hook) in [0, u32::MAX].into_iter().zip([Hook::From(Client), Hook::To(Server)]) {
            rig.mark = before;
            assert_eq!(rig.run(hook, &packet).unwrap().mark, before);
        }
    });
}
