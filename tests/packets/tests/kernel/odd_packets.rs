//! A truncated or odd packet never bypasses policy, and every drop has a name.

use tidegate_common::DropReason::{Malformed, OrphanFragment, PolicyIngress, UnknownEtherType};
use tidegate_common::Event::FlowOpened;
use tidegate_core::Config;
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::manifest::{NODE_PORT, PORT, TARGET_PORT, deny_all, pods, policy, service};
use tidegate_packets::{
    Action, CLIENT, Device, Family, Hook, NODE, OUTSIDE, REMOTE, ROUTER, Rig, SERVER, SERVICE,
};

use crate::{from_scratch, in_both_families};

fn only_port_80() -> [String; 2] {
    [pods(), policy("server", "ingress: [{ports: [{port: 80}, {port: 80, protocol: UDP}]}]")]
}

/// A test run refuses a frame that is shorter than its IP header.
fn shortest(family: Family) -> usize {
    ETHERNET + if family == Family::V4 { 20 } else { 40 }
}

#[test]
fn a_packet_cut_anywhere_is_dropped_even_on_an_allowed_port() {
    in_both_families(&only_port_80(), |rig, family| {
        let syn = tcp(REMOTE.at(family, 40000), SERVER.at(family, 80), SYN).with_options();
        let whole = syn.frame();
        rig.expect_untouched(Hook::To(Server), &whole);
        for length in shortest(family)..whole.len() {
            rig.expect_drop(Malformed, Hook::To(Server), &whole[..length]);
            rig.expect_untouched(Hook::To(Client), &whole[..length]);
            rig.expect_untouched(Hook::Xdp, &whole[..length]);
        }
        // The ports are in the frame, but past the end of the IP packet.
        let padded = [Datagram { body: Vec::new(), ..syn.clone() }.frame(), syn.body].concat();
        rig.expect_drop(Malformed, Hook::To(Server), &padded);
    });
}

#[test]
fn options_and_extension_headers_hide_no_port() {
    in_both_families(&only_port_80(), |rig, family| {
        let syn = |port| tcp(REMOTE.at(family, 40000), SERVER.at(family, port), SYN).with_options().frame();
        rig.expect_untouched(Hook::To(Server), &syn(80));
        rig.expect_drop(PolicyIngress, Hook::To(Server), &syn(81));
    });
}

#[test]
fn ipv6_that_cannot_be_followed_to_its_end_is_dropped() {
    let test = |rig: &mut Rig| {
        rig.apply(&only_port_80().concat())?;
        let syn = tcp(REMOTE.at(Family::V6, 40000), SERVER.at(Family::V6, 80), SYN);
        let behind = |first, headers: Vec<u8>| {
            Datagram { protocol: first, body: [headers, syn.body.clone()].concat(), ..syn.clone() }.frame()
        };
        let chain = |count: usize| {
            [[60, 0, 1, 4, 0, 0, 0, 0].repeat(count - 1), vec![6, 0, 1, 4, 0, 0, 0, 0]].concat()
        };
        rig.expect_untouched(Hook::To(Server), &behind(60, chain(6)));
        rig.expect_drop(Malformed, Hook::To(Server), &behind(60, chain(7)));
        rig.expect_drop(Malformed, Hook::To(Server), &behind(43, vec![6, 0, 0, 1, 0, 0, 0, 0]));
        let mapped = Datagram { from: REMOTE.0.to_ipv6_mapped().into(), ..syn.clone() };
        rig.expect_drop(Malformed, Hook::To(Server), &mapped.frame());
        Ok(())
    };
    Rig::with(test).unwrap();
}

#[test]
fn fragments_share_the_verdict_of_their_first() {
    in_both_families(&only_port_80(), |rig, family| {
        let from = REMOTE.at(family, 40000);
        let fragments = |port| udp(from, SERVER.at(family, port), 4000).fragments(port, 1400);
        rig.expect_drop(OrphanFragment, Hook::To(Server), &fragments(80)[1]);
        fragments(80).iter().for_each(|fragment| rig.expect_untouched(Hook::To(Server), fragment));
        fragments(81).iter().for_each(|fragment| rig.expect_drop(PolicyIngress, Hook::To(Server), fragment));
        // Too small for the header, and then overlapping it.
        for tiny in tcp(from, SERVER.at(family, 80), SYN).fragments(7, 8) {
            rig.expect_drop(Malformed, Hook::To(Server), &tiny);
        }
    });
}

#[test]
fn other_ether_types_and_nested_vlan_tags_get_past_no_isolation() {
    in_both_families(&[pods(), deny_all("server")], |rig, family| {
        let plain = udp(CLIENT.at(family, 40000), SERVER.at(family, 80), 8).frame();
        let with = |inserted: &[u8]| [&plain[..12], inserted, &plain[12..]].concat();
        let (tagged, mpls) = (with(&[0x81, 0, 0, 0]), with(&[0x88, 0x47, 0, 0]));
        for hook in [Hook::From(Server), Hook::To(Server)] {
            rig.expect_drop(Malformed, hook, &tagged);
            rig.expect_drop(UnknownEtherType, hook, &mpls);
        }
        // The tag could hide a forged source.
        rig.expect_drop(Malformed, Hook::From(Client), &tagged);
        rig.expect_untouched(Hook::From(Client), &mpls);
    });
}

fn damaged(random: &mut fastrand::Rng, samples: &[Vec<u8>], family: Family) -> Vec<u8> {
    let mut frame = random.choice(samples).unwrap().clone();
    for _ in 0..random.usize(1..=4) {
        let at = random.usize(ETHERNET..frame.len());
        frame[at] = if random.bool() { random.u8(..) } else { frame[at] ^ 1 << random.u8(..8) };
    }
    if random.u8(..4) == 0 {
        frame.truncate(random.usize(shortest(family)..=frame.len()));
    }
    frame
}

/// Each sample would be translated at its hook if it were whole.
#[test]
fn no_random_damage_makes_a_program_drop_in_silence_or_harm_an_open_connection() {
    let manifests = [pods(), service("", &[REMOTE])];
    from_scratch(&Config::default(), &manifests, |rig, family| {
        let mut random = fastrand::Rng::with_seed(family as u64);
        let (cluster_ip, node_port) = (SERVICE.at(family, PORT), NODE.at(family, NODE_PORT));
        let (client, backend) = (CLIENT.at(family, 40000), REMOTE.at(family, TARGET_PORT));
        let bystander = SERVER.at(family, 50000);
        rig.expect(Action::Pass, Hook::From(Server), &tcp(bystander, cluster_ip, SYN).frame());
        rig.expect(Action::Pass, Hook::To(Server), &tcp(backend, bystander, SYN | ACK).frame());
        rig.expect(Action::Pass, Hook::From(Server), &tcp(bystander, cluster_ip, ACK).frame());
        let connection = rig.kept_flows();

        for (hook, from, to) in [
            (Hook::Xdp, OUTSIDE.at(family, 40000), node_port),
            (Hook::UplinkIngress, OUTSIDE.at(family, 40001), node_port),
            (Hook::NodeTo(Device::Uplink), NODE.at(family, 40000), cluster_ip),
            (Hook::From(Client), client, cluster_ip),
            (Hook::To(Client), backend, client),
        ] {
            let mut samples = vec![tcp(from, to, SYN).with_options().frame(), sctp(from, to, 1, 16).frame()];
            samples.push(too_big(ROUTER.ip(family), &udp(to, from, 8)).frame());
            samples.extend(udp(from, to, 24).fragments(1, 16));
            let total = |rig: &Rig| rig.drops().iter().map(|(_, count)| count).sum::<u64>();
            let (before, opened) = (total(rig), rig.counted(FlowOpened));
            let (mut dropped, mut sent) = (0, 0);
            for _ in 0..500 {
                let frame = damaged(&mut random, &samples, family);
                let run = rig.run(hook, &frame).unwrap();
                match run.action {
                    Action::Drop => dropped += 1,
                    // Also a refusal, which counts as a drop.
                    Action::Sent => sent += 1,
                    Action::Pass if hook == Hook::Xdp => assert_eq!(run.frame, frame),
                    Action::Pass => assert_eq!(run.frame.len(), frame.len(), "at {hook:?}: {frame:02x?}"),
                }
            }
            assert!((dropped..=dropped + sent).contains(&(total(rig) - before)), "at {hook:?}");
            assert!(rig.counted(FlowOpened) > opened, "nothing got past the parser at {hook:?}");
        }
        assert!(connection.len() == 1 && rig.kept_flows().contains(&connection[0]));
    });
}

#[test]
fn no_random_damage_gets_a_packet_past_deny_all() {
    in_both_families(&[pods(), deny_all("server")], |rig, family| {
        let mut random = fastrand::Rng::with_seed(family as u64);
        for (hook, from, to) in [(Hook::To(Server), REMOTE, SERVER), (Hook::From(Server), SERVER, REMOTE)] {
            let (from, to) = (from.at(family, 40000), to.at(family, 80));
            let mut samples = vec![tcp(from, to, SYN).with_options().frame(), sctp(from, to, 1, 16).frame()];
            samples.push(too_big(ROUTER.ip(family), &udp(to, from, 8)).frame());
            samples.extend(udp(from, to, 24).fragments(1, 16));
            for _ in 0..2000 {
                let frame = damaged(&mut random, &samples, family);
                assert_eq!(rig.run(hook, &frame).unwrap().action, Action::Drop, "{frame:02x?}");
            }
        }
        let counted: u64 = rig.drops().iter().map(|(_, count)| count).sum();
        assert_eq!(counted, if family == Family::V4 { 4000 } else { 8000 });
    });
}
