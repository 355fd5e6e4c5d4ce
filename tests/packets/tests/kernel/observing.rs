//! Counters by rule, the list of connections, and the stream of verdicts.

use tidegate::bpf::{Connection, FlowTable, State, Verdict, Verdicts};
use tidegate_common::DropReason::{PolicyIngress, SpoofedSource};
use tidegate_common::{Event, Lease, MARK_INGRESS, RuleTraffic};
use tidegate_core::model::Direction;
use tidegate_core::{Config, Decision};
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::manifest::{PORT, TARGET_PORT, admin_policy, audited, deny_all, pods, policy, service};
use tidegate_packets::{Action, CLIENT, Family, Hook, REMOTE, Rig, SERVER, SERVICE};

use crate::{from_scratch, rule};

fn guarded_server(test: impl Fn(&mut Rig, Family) + Sync) {
    let manifests = [
        pods(),
        policy("server", "ingress: [{ports: [{port: 80}]}, {ports: [{port: 81}]}]"),
        admin_policy(
            "server",
            "ingress: [{action: Deny, from: [{namespaces: {}}], ports: [{portNumber: {protocol: TCP, port: 22}}]}]",
        ),
    ];
    from_scratch(&Config::default(), &manifests, test);
}

fn inward(family: Family, port: u16, flags: u8) -> Vec<u8> {
    tcp(REMOTE.at(family, 40000), SERVER.at(family, port), flags).frame()
}

fn outward(family: Family, port: u16, flags: u8) -> Vec<u8> {
    tcp(SERVER.at(family, port), REMOTE.at(family, 40000), flags).frame()
}

fn connect(rig: &mut Rig, family: Family, port: u16) {
    rig.expect_untouched(Hook::To(Server), &inward(family, port, SYN));
    rig.expect_untouched(Hook::From(Server), &outward(family, port, SYN | ACK));
    rig.expect_untouched(Hook::To(Server), &inward(family, port, ACK));
}

fn connections(rig: &Rig) -> Vec<Connection> {
    let mut all = Vec::new();
    FlowTable::open(&rig.pin_dir).unwrap().visit(|connection| all.push(connection)).unwrap();
    all
}

fn listen(rig: &Rig, outcomes: &[Verdict], rate: u32) -> Verdicts {
    let verdicts = Verdicts::open(&rig.pin_dir).unwrap();
    outcomes.iter().for_each(|&outcome| verdicts.renew(outcome, rate).unwrap());
    verdicts
}

#[test]
fn every_packet_of_a_connection_counts_for_the_rule_that_decided_it() {
    guarded_server(|rig, family| {
        let length = (inward(family, 80, SYN).len() - ETHERNET) as u64;
        let traffic = |packets| RuleTraffic { packets, bytes: packets * length };
        let (first, second, deny) = (
            rule(rig, "/server ingress[0]"),
            rule(rig, "/server ingress[1]"),
            rule(rig, " server ingress[0]"),
        );
        connect(rig, family, 80);
        for port in [22, 22, 23] {
            rig.expect_drop(PolicyIngress, Hook::To(Server), &inward(family, port, SYN));
        }
        assert_eq!(rig.counters.rules().unwrap(), [(first, traffic(3)), (deny, traffic(2))].into());

        rig.apply(&policy("server", "ingress: [{ports: [{port: 81}]}, {ports: [{port: 80}]}]")).unwrap();
        rig.expect_untouched(Hook::From(Server), &outward(family, 80, ACK));
        rig.counters.prune_rules(|rule| rule != deny).unwrap();
        assert_eq!(rig.counters.rules().unwrap(), [(first, traffic(3)), (second, traffic(1))].into());
    });
}

#[test]
fn the_list_has_a_connection_once_and_shows_a_cut_from_either_end() {
    guarded_server(|rig, family| {
        connect(rig, family, 80);
        let [open] = connections(rig)[..] else { panic!("{:?}", connections(rig)) };
        assert_eq!((open.client, open.server), (REMOTE.at(family, 40000), SERVER.at(family, 80)));
        assert_eq!((open.pod, open.peer()), (Some((Server.index(), Direction::Ingress)), REMOTE.ip(family)));
        assert_eq!((open.state, open.marks), (State::Open, MARK_INGRESS));
        assert_eq!(open.decision, Decision::Marked(rule(rig, "/server ingress[0]")));

        rig.apply(&deny_all("server")).unwrap();
        rig.expect_drop(PolicyIngress, Hook::From(Server), &outward(family, 80, ACK));
        assert_eq!(connections(rig), [Connection { decision: Decision::Denied, marks: 0, ..open }]);
        rig.apply(&policy("server", "ingress: [{}]")).unwrap();
        rig.expect_untouched(Hook::From(Server), &outward(family, 80, ACK));
        assert_eq!(connections(rig), [open]);
        rig.age_flows(2 * 24 * 60 * 60);
        assert_eq!(connections(rig), []);
    });
}

#[test]
fn a_listener_hears_each_new_verdict_and_each_denied_packet() {
    guarded_server(|rig, family| {
        let mut verdicts = listen(rig, &Verdict::ALL, u32::MAX);
        let mut heard = || -> Vec<_> {
            verdicts
                .drain()
                .map(|said| (said.verdict(), said.connection.server.port(), said.dropped))
                .collect()
        };
        connect(rig, family, 80);
        connect(rig, family, 81);
        (0..2).for_each(|_| rig.expect_drop(PolicyIngress, Hook::To(Server), &inward(family, 22, SYN)));
        let denied = |port| (Verdict::Deny, port, Some(PolicyIngress));
        assert_eq!(heard(), [(Verdict::Allow, 80, None), (Verdict::Allow, 81, None), denied(22), denied(22)]);

        rig.apply(&policy("server", "ingress: [{ports: [{port: 80}]}]")).unwrap();
        rig.expect_untouched(Hook::To(Server), &inward(family, 80, ACK));
        rig.expect_drop(PolicyIngress, Hook::From(Server), &outward(family, 81, ACK));
        assert_eq!(heard(), [denied(81)], "a verdict that stands is no news");

        rig.apply(&[audited(&deny_all("client")), service("", &[REMOTE])].concat()).unwrap();
        let (client, frontend) = (CLIENT.at(family, 40000), SERVICE.at(family, PORT));
        rig.expect(Action::Pass, Hook::From(Client), &udp(client, frontend, 8).frame());
        rig.expect_drop(SpoofedSource, Hook::From(Server), &udp(client, REMOTE.at(family, 53), 8).frame());
        assert_eq!(
            heard(),
            [(Verdict::WouldDrop, TARGET_PORT, None), (Verdict::Deny, 53, Some(SpoofedSource))]
        );
    });
}

#[test]
fn nothing_is_sent_or_lost_without_a_lease_for_it() {
    guarded_server(|rig, family| {
        let mut verdicts = listen(rig, &[Verdict::Deny], u32::MAX);
        connect(rig, family, 80);
        assert_eq!(verdicts.drain().count(), 0);

        let lapsed = Lease { deadline: tidegate::bpf::uptime().unwrap().as_secs() as u32, rate: u32::MAX };
        let key = (Verdict::Deny as u32).to_ne_bytes();
        rig.map("verdict_leases").put(&key, bytemuck::bytes_of(&lapsed)).unwrap();
        rig.expect_drop(PolicyIngress, Hook::To(Server), &inward(family, 22, SYN));
        assert_eq!((verdicts.drain().count(), rig.counted(Event::VerdictLost)), (0, 0));
    });
}

#[test]
fn what_the_rate_or_a_full_buffer_holds_back_is_counted() {
    guarded_server(|rig, family| {
        let mut lost = 0;
        for (rate, packets) in [(1, 500), (u32::MAX, 5000)] {
            let mut verdicts = listen(rig, &[], rate);
            for _ in 0..packets {
                verdicts.renew(Verdict::Deny, rate).unwrap();
                rig.expect(Action::Drop, Hook::To(Server), &inward(family, 22, SYN));
            }
            let (heard, before) = (verdicts.drain().count() as u64, lost);
            lost = rig.counted(Event::VerdictLost);
            assert!(lost > before, "all {packets} were sent at a rate of {rate}");
            assert_eq!(heard + lost - before, packets);
        }
    });
}
