//! What audit mode would drop is counted, and passes.

use tidegate_common::DropReason::{PolicyIngress, UnknownEtherType};
use tidegate_common::Event;
use tidegate_core::Config;
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::manifest::{admin_policy, audited, deny_all, pods, policy};
use tidegate_packets::{CLIENT, Family, Hook, OUTSIDE, REMOTE, Rig, SERVER};

use crate::{from_scratch, rule};

const DENY_81: &str =
    "ingress: [{action: Deny, from: [{namespaces: {}}], ports: [{portNumber: {protocol: TCP, port: 81}}]}]";

/// For egress, ingress, the source check, and what cannot be read.
fn would_drop(rig: &Rig) -> [u64; 4] {
    Event::WOULD_DROP.map(|event| rig.counted(event))
}

fn not_ip() -> Vec<u8> {
    let mut frame = udp(SERVER.at(Family::V4, 1), REMOTE.at(Family::V4, 1), 0).frame();
    frame[12..14].copy_from_slice(&[0x88, 0xcc]);
    frame
}

#[test]
fn a_node_in_audit_mode_drops_nothing_and_counts_what_it_would() {
    let config = Config { audit: true, ..Config::default() };
    let server = policy("server", "ingress: [{ports: [{port: 80}]}]");
    from_scratch(&config, &[pods(), deny_all("client"), server], |rig, family| {
        let (client, server) = (CLIENT.at(family, 40000), |port| SERVER.at(family, port));
        rig.expect_untouched(Hook::To(Server), &tcp(client, server(80), SYN).frame());
        assert_eq!(would_drop(rig), [0; 4]);
        assert_eq!(rig.counters.rules().unwrap()[&rule(rig, "server ingress[0]")].packets, 1);

        for hook in [Hook::From(Client), Hook::To(Server)] {
            rig.expect_untouched(hook, &tcp(client, server(81), SYN).frame());
        }
        rig.expect_untouched(Hook::From(Server), &tcp(server(81), client, SYN | ACK).frame());
        assert_eq!(would_drop(rig), [1, 2, 0, 0], "a reply counts for the direction of its connection");
        rig.expect_untouched(Hook::From(Server), &udp(OUTSIDE.at(family, 53), client, 8).frame());
        rig.expect_untouched(Hook::From(Client), &not_ip());
        assert_eq!((would_drop(rig), rig.drops()), ([1, 2, 1, 1], vec![]));
    });
}

#[test]
fn an_audited_policy_neither_weakens_nor_tightens_an_enforced_one() {
    let manifests = [
        pods(),
        policy("server", "ingress: [{ports: [{port: 80, endPort: 81}]}]"),
        audited(&policy("server", "ingress: [{}]")),
        audited(&admin_policy("server", DENY_81)),
    ];
    from_scratch(&Config::default(), &manifests, |rig, family| {
        let syn = |port| tcp(REMOTE.at(family, 40000), SERVER.at(family, port), SYN).frame();
        rig.expect_drop(PolicyIngress, Hook::To(Server), &syn(82));
        rig.expect_untouched(Hook::To(Server), &syn(80));
        assert_eq!(would_drop(rig), [0; 4]);
        rig.expect_untouched(Hook::To(Server), &syn(81));
        assert_eq!(would_drop(rig), [0, 1, 0, 0]);
        let counted = rig.counters.rules().unwrap();
        let packets = |name| counted[&rule(rig, name)].packets;
        assert_eq!([packets("/server ingress[0]"), packets(" audited-server ingress[0]")], [2, 1]);
    });
}

#[test]
fn an_open_connection_follows_a_policy_from_audited_to_enforced() {
    from_scratch(&Config::default(), &[pods()], |rig, family| {
        let segment = |flags| tcp(REMOTE.at(family, 40000), SERVER.at(family, 80), flags).frame();
        rig.expect_untouched(Hook::To(Server), &segment(SYN));
        let trial = audited(&deny_all("server"));
        rig.apply(&trial).unwrap();
        (0..2).for_each(|_| rig.expect_untouched(Hook::To(Server), &segment(ACK)));
        assert_eq!(would_drop(rig), [0, 2, 0, 0]);
        rig.apply(&trial.replace(r#""true""#, r#""false""#)).unwrap();
        rig.expect_drop(PolicyIngress, Hook::To(Server), &segment(ACK));
        assert_eq!(would_drop(rig), [0, 2, 0, 0]);
    });
}

#[test]
fn a_cluster_policy_alone_denies_what_it_names_and_isolates_nothing() {
    from_scratch(&Config::default(), &[pods(), admin_policy("server", DENY_81)], |rig, family| {
        let syn = |from: tidegate_packets::Host, port| {
            tcp(from.at(family, 40000), SERVER.at(family, port), SYN).frame()
        };
        rig.expect_drop(PolicyIngress, Hook::To(Server), &syn(REMOTE, 81));
        for open in [syn(REMOTE, 80), syn(OUTSIDE, 81), not_ip()] {
            rig.expect_untouched(Hook::To(Server), &open);
        }
        assert!(rig.flows().iter().all(|flow| flow.marks == 0));
        rig.apply(&deny_all("server")).unwrap();
        rig.expect_drop(UnknownEtherType, Hook::To(Server), &not_ip());
    });
}
