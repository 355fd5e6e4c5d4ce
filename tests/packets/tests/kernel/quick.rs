//! The first try at a packet does what the long way would, and notices every change.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::sleep;

use tidegate::bpf::ROUTE_CACHE_LIFE;
use tidegate_common::DropReason;
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::Device::Client;
use tidegate_packets::craft::*;
use tidegate_packets::inspect::{ends, read};
use tidegate_packets::manifest::{NODE_PORT, PORT, deny_all, pods, service};
use tidegate_packets::{Action, CLIENT, Hook, Host, NODE, OUTSIDE, REMOTE, ROUTER, Rig, SERVICE};

use crate::in_both_families;

const OTHER: Host = Host(Ipv4Addr::new(10, 2, 0, 9));

type Craft = fn(SocketAddr, SocketAddr, u8) -> Datagram;
const UDP: Craft = |from, to, _| udp(from, to, 21);

/// A lasting connection, which needs no more than the first try.
struct Busy {
    hooks: [Hook; 2],
    action: Action,
    request: Datagram,
    reply: Datagram,
}

impl Busy {
    fn from_pod(rig: &mut Rig, craft: Craft, client: SocketAddr, frontend: SocketAddr) -> Self {
        Self::open(rig, [Hook::From(Client), Hook::To(Client)], Pass, craft, (client, frontend))
    }

    fn in_xdp(rig: &mut Rig, craft: Craft, client: SocketAddr, frontend: SocketAddr) -> Self {
        Self::open(rig, [Hook::Xdp; 2], Sent, craft, (client, frontend))
    }

    fn open(
        rig: &mut Rig,
        hooks: [Hook; 2],
        action: Action,
        craft: Craft,
        (from, to): (SocketAddr, SocketAddr),
    ) -> Self {
        let (source, backend) = ends(&rig.expect(action, hooks[0], &craft(from, to, SYN).frame()));
        rig.expect(action, hooks[1], &craft(backend, source, SYN | ACK).frame());
        let busy = Self { hooks, action, request: craft(from, to, ACK), reply: craft(backend, source, ACK) };
        busy.exchange(rig);
        rig.age_flows(3);
        busy.exchange(rig);
        busy
    }

    fn exchange(&self, rig: &mut Rig) -> [Vec<u8>; 2] {
        [(0, &self.request), (1, &self.reply)]
            .map(|(way, packet)| rig.expect(self.action, self.hooks[way], &packet.frame()))
    }

    fn backend(&self, rig: &mut Rig) -> SocketAddr {
        ends(&rig.expect(self.action, self.hooks[0], &self.request.frame())).1
    }
}

/// With IP options a packet always goes the long way.
#[test]
fn the_first_try_changes_a_packet_as_the_long_way_does() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        for craft in [tcp, UDP] {
            let connections = [
                Busy::from_pod(rig, craft, CLIENT.at(family, 40000), SERVICE.at(family, PORT)),
                Busy::from_pod(rig, craft, CLIENT.at(family, 40001), REMOTE.at(family, 22)),
                Busy::in_xdp(rig, craft, OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT)),
            ];
            for busy in connections {
                let (request, reply) =
                    (busy.request.clone().with_options(), busy.reply.clone().with_options());
                let seen = |frame: Vec<u8>| (frame[..ETHERNET].to_vec(), read(&frame).frame());
                let long_way = Busy { request, reply, ..busy }.exchange(rig).map(seen);
                assert_eq!(busy.exchange(rig).map(seen), long_way);
            }
        }
    });
}

#[test]
fn a_damaged_packet_fares_the_same_at_the_first_try_and_the_long_way() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let mut random = fastrand::Rng::with_seed(6);
        for port in 40000..40040 {
            let craft = random.choice([tcp, UDP]).unwrap();
            let busy = if random.bool() {
                Busy::from_pod(rig, craft, CLIENT.at(family, port), SERVICE.at(family, PORT))
            } else {
                Busy::in_xdp(rig, craft, OUTSIDE.at(family, port), NODE.at(family, NODE_PORT))
            };
            // The IP header before its addresses, or the length of a TCP header.
            let mut frame = busy.request.frame();
            let tcp_length = frame.len() - busy.request.body.len() + 12;
            let at = random.choice((ETHERNET..ETHERNET + 8).chain([tcp_length]).collect::<Vec<_>>()).unwrap();
            frame[at] ^= 1 << random.u8(..8);

            let with = rig.run(busy.hooks[0], &frame).unwrap();
            rig.send_the_long_way();
            let without = rig.run(busy.hooks[0], &frame).unwrap();
            assert_eq!((with.action, with.frame), (without.action, without.frame), "byte {at} of {frame:?}");
        }
    });
}

#[test]
fn a_revocation_cuts_the_very_next_packet() {
    crate::from_scratch(&Default::default(), &[pods(), service("", &[REMOTE])], |rig, family| {
        let busy = Busy::from_pod(rig, tcp, CLIENT.at(family, 40000), SERVICE.at(family, PORT));
        rig.apply(&deny_all("client")).unwrap();
        rig.expect_drop(DropReason::PolicyEgress, busy.hooks[0], &busy.request.frame());
        rig.expect_drop(DropReason::PolicyEgress, busy.hooks[1], &busy.reply.frame());
    });
}

#[test]
fn another_pod_cannot_use_a_busy_flow() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let busy = Busy::from_pod(rig, tcp, CLIENT.at(family, 40000), SERVICE.at(family, PORT));
        let impostor = Hook::From(tidegate_packets::Device::Server);
        rig.expect_drop(DropReason::SpoofedSource, impostor, &busy.request.frame());
    });
}

#[test]
fn the_very_next_datagram_or_connection_leaves_a_backend_that_is_gone() {
    in_both_families(&[pods(), service("", &[REMOTE])], |rig, family| {
        let inside = (CLIENT.at(family, 40000), SERVICE.at(family, PORT));
        let outside = (OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT));
        let connect = |rig: &mut Rig, craft| {
            [Busy::from_pod(rig, craft, inside.0, inside.1), Busy::in_xdp(rig, craft, outside.0, outside.1)]
        };
        let (datagrams, streams) = (connect(rig, UDP), connect(rig, tcp));
        rig.apply(&service("", &[OTHER])).unwrap();
        datagrams.iter().for_each(|busy| assert_eq!(busy.backend(rig).ip(), OTHER.ip(family)));

        for (busy, (client, frontend)) in streams.iter().zip([inside, outside]) {
            assert_eq!(busy.backend(rig).ip(), REMOTE.ip(family));
            rig.expect(busy.action, busy.hooks[0], &tcp(client, frontend, RST).frame());
        }
        connect(rig, tcp).iter().for_each(|busy| assert_eq!(busy.backend(rig).ip(), OTHER.ip(family)));
    });
}

#[test]
fn a_tuple_that_was_not_ours_can_become_ours_at_once() {
    in_both_families(&[service("", &[REMOTE])], |rig, family| {
        let (client, frontend) = (OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT));
        for hook in [Hook::Xdp, Hook::Xdp, Hook::UplinkIngress] {
            rig.expect_untouched(hook, &tcp(client, frontend, ACK).frame());
        }
        assert_eq!(Busy::in_xdp(rig, tcp, client, frontend).backend(rig).ip(), REMOTE.ip(family));
    });
}

#[test]
fn xdp_leaves_to_tc_what_is_too_big_or_too_old_and_follows_a_new_neighbour() {
    in_both_families(&[service("", &[REMOTE])], |rig, family| {
        let (client, frontend) = (OUTSIDE.at(family, 40000), NODE.at(family, NODE_PORT));
        let busy = Busy::in_xdp(rig, UDP, client, frontend);
        rig.expect_untouched(Hook::Xdp, &busy.request.clone().with_ttl(1).frame());
        rig.expect_untouched(Hook::Xdp, &udp(client, frontend, 1600).frame());

        let router = ROUTER.ip(family);
        rig.netns.ip(&format!("neighbour replace {router} lladdr 02:00:00:00:00:09 dev uplink")).unwrap();
        sleep(ROUTE_CACHE_LIFE);
        assert_eq!(busy.exchange(rig)[0][..6], [2, 0, 0, 0, 0, 9]);
    });
}
