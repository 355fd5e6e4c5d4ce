//! The balancing node.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use bytemuck::{Zeroable, bytes_of, pod_read_unaligned};
use etherparse::IpSlice;
use tidegate::bpf::{Dsr, Loads, uptime};
use tidegate_common::dsr::{Event, Page, phase};
use tidegate_common::{DropReason, Load, protocol};
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::{ends, read};
use tidegate_packets::manifest::{NODE_PORT, PORT, TARGET_PORT, service};
use tidegate_packets::{Family, Hook, Host, NODE, OUTSIDE, REMOTE, ROUTER, Rig, SERVER, SERVICE};

use super::{BALANCER, OTHER_NODE, direct, with_dsr, wrapped};
use crate::schedulers::{backends, total};

const HOOKS: [Hook; 2] = [Hook::Xdp, Hook::UplinkIngress];

/// Where the packet is sent, wrapped or not.
#[track_caller]
fn backend_of(rig: &mut Rig, hook: Hook, packet: &Datagram) -> IpAddr {
    IpSlice::from_slice(&rig.expect(Sent, hook, &packet.frame())[ETHERNET..]).unwrap().destination_addr()
}

fn segment(family: Family, port: u16, flags: u8) -> Datagram {
    tcp(OUTSIDE.at(family, port), BALANCER.at(family, PORT), flags)
}

fn change_pages(rig: &Rig, change: impl Fn(&mut Page)) {
    let map = rig.map("dsr_flows");
    for key in (0..Page::COUNT).map(u32::to_ne_bytes) {
        let mut page = pod_read_unaligned(&map.get(&key).unwrap().unwrap());
        change(&mut page);
        map.put(&key, bytes_of(&page)).unwrap();
    }
}

#[test]
fn only_what_may_open_a_connection_is_wrapped_and_no_flow_is_made() {
    with_dsr(&direct("random", "", &[REMOTE]), |rig, family| {
        let backend = REMOTE.at(family, TARGET_PORT);
        let frontends = [BALANCER.at(family, PORT), NODE.at(family, NODE_PORT)];
        for (port, (hook, frontend)) in
            (40_000..).zip(HOOKS.into_iter().flat_map(|hook| frontends.map(|it| (hook, it))))
        {
            let client = OUTSIDE.at(family, port);
            for first in [tcp(client, frontend, SYN), udp(client, frontend, 30), udp(client, frontend, 40)] {
                let expected = wrapped(NODE.ip(family), backend, &first).frame();
                assert_eq!(rig.expect(Sent, hook, &first.frame())[12..], expected[12..], "{hook:?}");
            }
            let data = |to| tcp(client, to, ACK).with_data(&[7; 1440]);
            let expected = data(backend).with_ttl(TTL - 1).frame();
            assert_eq!(rig.expect(Sent, hook, &data(frontend).frame())[12..], expected[12..], "{hook:?}");

            let error = too_big(ROUTER.ip(family), &tcp(frontend, client, ACK)).frame();
            rig.expect_untouched(Hook::Xdp, &error);
            let error = read(&rig.expect(Sent, Hook::UplinkIngress, &error));
            assert_eq!((error.to, error.quoted_ends()), (backend.ip(), (backend, client)));
        }
        assert_eq!(rig.flows(), []);
    });
}

#[test]
fn a_datagram_with_no_room_for_the_wrapping_is_announced() {
    with_dsr(&direct("random", "", &[REMOTE]), |rig, family| {
        let full = udp(OUTSIDE.at(family, 40_000), BALANCER.at(family, PORT), 1452).frame();
        rig.expect_untouched(Hook::Xdp, &full);
        let announcement = rig.expect(Sent, Hook::UplinkIngress, &full);
        let outer = IpSlice::from_slice(&announcement[ETHERNET..]).unwrap();
        assert_eq!(
            (outer.payload().ip_number.0, &outer.payload().payload[4..6]),
            (protocol::GRE, &b"tf"[..])
        );
        assert!(announcement.len() < 128);
        rig.mark = u32::from_be_bytes(*b"tidd");
        let copy = read(&rig.expect(Sent, Hook::UplinkIngress, &full));
        rig.mark = 0;
        assert_eq!(copy.ends(), (OUTSIDE.at(family, 40_000), REMOTE.at(family, TARGET_PORT)));
    });
}

#[test]
fn a_connection_keeps_its_backend_through_changes_and_on_a_node_that_never_saw_it() {
    with_dsr(&direct("maglev", "", &backends(4)), |rig, family| {
        let send = |rig: &mut Rig, flags| {
            Vec::from_iter(
                (40_000..40_100)
                    .map(|port| backend_of(rig, HOOKS[usize::from(port % 2)], &segment(family, port, flags))),
            )
        };
        let first = send(rig, SYN);
        assert_eq!(BTreeSet::from_iter(&first).len(), 4);
        change_pages(rig, |page| *page = Page::zeroed());
        assert_eq!(send(rig, ACK), first);
        for change in [direct("maglev", "", &backends(9)[2..]), service("", &[REMOTE])] {
            rig.apply(&change).unwrap();
            // The second change leaves the address no frontend, and the filter as it was.
            assert_eq!(send(rig, ACK), first);
        }
    });
}

#[test]
fn a_connection_with_snat_goes_on_when_direct_return_is_turned_on() {
    with_dsr(&service("", &[REMOTE]), |rig, family| {
        let node_port =
            |port, flags| tcp(OUTSIDE.at(family, port), NODE.at(family, NODE_PORT), flags).frame();
        let before = ends(&rig.expect(Sent, Hook::Xdp, &node_port(40_000, SYN)));
        rig.apply(&direct("random", "", &[REMOTE])).unwrap();
        for flags in [SYN, ACK] {
            assert_eq!(ends(&rig.expect(Sent, Hook::UplinkIngress, &node_port(40_000, flags))), before);
        }
    });
}

#[test]
fn a_datagram_leaves_a_backend_that_has_gone() {
    with_dsr(&direct("random", "", &backends(1)), |rig, family| {
        let datagram = udp(OUTSIDE.at(family, 40_000), BALANCER.at(family, PORT), 8);
        assert_eq!(backend_of(rig, Hook::Xdp, &datagram), backends(1)[0].ip(family));
        rig.apply(&direct("random", "", &[REMOTE])).unwrap();
        assert_eq!(backend_of(rig, Hook::Xdp, &datagram), REMOTE.ip(family));
    });
}

#[test]
fn clients_and_frontends_that_it_is_not_for_are_served_as_before() {
    let ranges =
        "loadBalancerSourceRanges: [192.0.2.0/24, 10.0.0.0/8, 'fd00::c000:200/120', 'fd00::a00:0/104'],";
    with_dsr(&direct("random", ranges, &[REMOTE]), |rig, family| {
        let pod = Host(Ipv4Addr::new(10, 3, 0, 9));
        for (client, frontend) in [(OTHER_NODE, BALANCER), (pod, BALANCER), (OUTSIDE, SERVICE)] {
            let syn = tcp(client.at(family, 40_000), frontend.at(family, PORT), SYN).frame();
            assert_eq!(read(&rig.expect(Sent, Hook::Xdp, &syn)).from, NODE.ip(family), "{client:?}");
        }
        rig.expect_drop(DropReason::SourceRange, Hook::Xdp, &segment(family, 40_000, SYN).frame());
        rig.expect_untouched(Hook::UplinkIngress, &segment(family, 40_000, ACK).frame());
        let mut anothers = tcp(ROUTER.at(family, 40_000), BALANCER.at(family, PORT), SYN).frame();
        anothers[5] = 9;
        rig.expect_untouched(Hook::Xdp, &anothers);
    });
}

#[test]
fn a_local_backend_gets_an_ordinary_flow_in_its_turn() {
    with_dsr(&direct("round-robin", "", &[SERVER, REMOTE]), |rig, family| {
        for port in 40_000..40_006 {
            let syn = segment(family, port, SYN).frame();
            if port % 2 == 1 {
                rig.expect(Sent, Hook::Xdp, &syn);
                continue;
            }
            rig.expect_untouched(Hook::Xdp, &syn);
            let (client, backend) = ends(&rig.expect(Pass, Hook::UplinkIngress, &syn));
            assert_eq!((client, backend), (OUTSIDE.at(family, port), SERVER.at(family, TARGET_PORT)));
            let reply = rig.expect(Pass, Hook::UplinkEgress, &tcp(backend, client, SYN | ACK).frame());
            assert_eq!(ends(&reply).0, BALANCER.at(family, PORT));
        }
    });
}

#[test]
fn least_connection_counts_until_the_client_closes_or_falls_silent() {
    with_dsr(&direct("least-connection", "", &backends(3)), |rig, family| {
        let picked =
            [40_000, 40_001, 40_002].map(|port| backend_of(rig, Hook::Xdp, &segment(family, port, SYN)));
        assert_eq!((BTreeSet::from(picked).len(), total(rig)), (3, 3));
        for (port, flags, open) in
            [(40_000, ACK, 3), (40_001, FIN | ACK, 2), (40_001, ACK, 2), (40_002, RST, 1)]
        {
            assert_eq!(
                backend_of(rig, Hook::Xdp, &segment(family, port, flags)),
                picked[usize::from(port - 40_000)]
            );
            assert_eq!(total(rig), open);
        }
        change_pages(rig, |page| {
            page.buckets.as_flattened_mut().iter_mut().for_each(|it| it.seen = it.seen.wrapping_sub(901))
        });
        Loads::of(&rig.pin_dir).settle().unwrap();
        assert_eq!(
            (backend_of(rig, Hook::Xdp, &segment(family, 40_000, ACK)), total_counted(rig)),
            (picked[0], 0)
        );
        backend_of(rig, Hook::Xdp, &segment(family, 40_000, RST));
    });
}

fn total_counted(rig: &Rig) -> u64 {
    let mut open = 0;
    rig.map("backend_loads").visit(|_, it| open += pod_read_unaligned::<Load>(it).connections()).unwrap();
    open
}

#[test]
fn a_table_full_of_syns_loses_no_open_connection_and_refuses_no_new_one() {
    with_dsr(&direct("round-robin", "", &backends(5)), |rig, family| {
        let open = |rig: &mut Rig, port| {
            [SYN, ACK, ACK].map(|flags| backend_of(rig, Hook::Xdp, &segment(family, port, flags)))
        };
        let before = Vec::from_iter((40_000..40_020).map(|port| open(rig, port)[0]));
        // What a flood leaves in every other place, for as long as this test takes.
        let soon = uptime().unwrap().as_secs() as u32 + 3600;
        change_pages(rig, |page| {
            for choice in page.buckets.as_flattened_mut().iter_mut().filter(|it| it.phase != phase::OPEN) {
                (choice.hash, choice.phase, choice.seen) = (u64::MAX, phase::OPENING, soon);
            }
        });
        let stateless = rig.counters.dsr_packets(Event::Stateless).unwrap();
        for port in 41_000..41_200 {
            let [syn, ack, data] = open(rig, port);
            assert_eq!([ack, data], [syn; 2]);
        }
        assert_eq!(rig.counters.dsr_packets(Event::Stateless).unwrap() - stateless, 200);
        let after = (40_000..40_020).map(|port| backend_of(rig, Hook::Xdp, &segment(family, port, ACK)));
        assert_eq!(Vec::from_iter(after), before);
        change_pages(rig, |page| *page = Page::zeroed());
    });
}

#[test]
fn repeated_syns_show_until_a_connection_succeeds() {
    with_dsr(&direct("random", "", &[REMOTE]), |rig, family| {
        let stalled = |rig: &Rig| Dsr::open(&rig.pin_dir).unwrap().stalled().unwrap().remote;
        for expected in [vec![], vec![REMOTE.ip(family)]] {
            (40_000..40_003).for_each(|port| _ = backend_of(rig, Hook::Xdp, &segment(family, port, SYN)));
            assert_eq!(stalled(rig), expected);
        }
        backend_of(rig, Hook::Xdp, &segment(family, 40_000, ACK));
        assert!(stalled(rig).is_empty());
    });
}

#[test]
fn a_half_closed_connection_outlasts_new_ones_while_there_is_room() {
    with_dsr(&direct("round-robin", "", &backends(5)), |rig, family| {
        let finish = |rig: &mut Rig, port| {
            [SYN, FIN | ACK].map(|flags| backend_of(rig, Hook::Xdp, &segment(family, port, flags)))[0]
        };
        let before = Vec::from_iter((10_000..11_000).map(|port| finish(rig, port)));
        change_pages(rig, |page| {
            page.buckets.as_flattened_mut().iter_mut().for_each(|it| it.seen = it.seen.wrapping_sub(3))
        });
        (20_000..22_000).for_each(|port| _ = backend_of(rig, Hook::Xdp, &segment(family, port, SYN)));
        let after = (10_000..11_000).map(|port| backend_of(rig, Hook::Xdp, &segment(family, port, ACK)));
        assert_eq!(Vec::from_iter(after), before);
    });
}
