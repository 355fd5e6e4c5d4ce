//! The counts of new connections in `paths`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use tidegate::bpf::{Paths, Verdict};
use tidegate_common::DropReason::PolicyIngress;
use tidegate_common::paths::SLOTS_OF_A_POD;
use tidegate_common::{DropReason, Settings};
use tidegate_core::model::Direction::{self, Egress, Ingress};
use tidegate_core::{Config, Decision};
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::manifest::{PORT, TARGET_PORT, audited, deny_all, pods, policy, service};
use tidegate_packets::{Action, CLIENT, Family, Hook, REMOTE, Rig, SERVER, SERVICE};

use crate::{from_scratch, rule};

type Path = (Direction, SocketAddr, SocketAddr, SocketAddr, Verdict, Option<&'static str>);

/// Client, what it asked for, and server, each with its count.
fn take(rig: &Rig) -> BTreeMap<Path, u32> {
    let mut counts = BTreeMap::new();
    for seen in Paths::open(&rig.pin_dir).unwrap().take() {
        let (it, reason) = (seen.connection, seen.dropped.map(DropReason::label));
        let path = (it.pod.unwrap().1, it.client, it.destination, it.server, it.verdict(), reason);
        *counts.entry(path).or_default() += seen.count;
    }
    counts
}

#[test]
fn each_new_connection_and_each_denied_packet_counts_once_on_its_path() {
    let manifests = [pods(), policy("server", "ingress: [{ports: [{port: 80}]}]")];
    from_scratch(&Config::default(), &manifests, |rig, family| {
        let (client, [open, closed]) = (REMOTE.at(family, 0), [80, 22].map(|port| SERVER.at(family, port)));
        let from = |port| REMOTE.at(family, port);
        for port in 40000..40003 {
            rig.expect_untouched(Hook::To(Server), &tcp(from(port), open, SYN).frame());
            rig.expect_untouched(Hook::From(Server), &tcp(open, from(port), SYN | ACK).frame());
            rig.expect_untouched(Hook::To(Server), &tcp(from(port), open, ACK).frame());
            rig.expect_drop(PolicyIngress, Hook::To(Server), &tcp(from(40000), closed, SYN).frame());
        }
        let allowed = (Ingress, client, open, open, Verdict::Allow, None);
        let denied = |server| (Ingress, client, server, server, Verdict::Deny, Some("policy_ingress"));
        assert_eq!(take(rig), [(allowed, 3), (denied(closed), 3)].into());

        rig.expect_untouched(Hook::To(Server), &tcp(from(40000), open, ACK).frame());
        rig.expect_untouched(Hook::To(Server), &tcp(from(50000), open, ACK).frame());
        assert_eq!(take(rig), [].into(), "neither a known connection, nor one in mid-stream");

        rig.expect_untouched(Hook::To(Server), &tcp(from(40003), open, SYN).frame());
        let decisions =
            Vec::from_iter(Paths::open(&rig.pin_dir).unwrap().take().map(|it| it.connection.decision));
        assert_eq!(decisions, [Decision::Marked(rule(rig, "/server ingress[0]"))]);

        rig.apply(&deny_all("server")).unwrap();
        rig.expect_drop(PolicyIngress, Hook::From(Server), &tcp(open, from(40001), ACK).frame());
        assert_eq!(take(rig), [(denied(open), 1)].into(), "a reply that is cut counts on its request's path");
    });
}

#[test]
fn a_path_has_both_the_service_and_its_backend_and_what_audit_would_do() {
    let manifests = [pods(), audited(&deny_all("client")), service("", &[REMOTE])];
    from_scratch(&Config::default(), &manifests, |rig, family| {
        let (frontend, backend) = (SERVICE.at(family, PORT), REMOTE.at(family, TARGET_PORT));
        rig.expect(Action::Pass, Hook::From(Client), &udp(CLIENT.at(family, 40000), frontend, 8).frame());
        assert_eq!(
            take(rig),
            [((Egress, CLIENT.at(family, 0), frontend, backend, Verdict::WouldDrop, None), 1)].into()
        );
    });
}

#[test]
fn a_scan_fills_only_its_share_and_what_finds_no_room_is_counted() {
    const BUCKETS: usize = 64;
    const SCANNED: u16 = 2000;
    Rig::with_capacities(Settings::DEFAULT, &["paths=64"], |rig| {
        rig.apply(&[pods(), deny_all("client")].concat())?;
        let family = Family::V4;
        for port in 1..=SCANNED {
            rig.run(Hook::From(Client), &udp(CLIENT.at(family, 40000), REMOTE.at(family, port), 8).frame())?;
        }
        let lost = rig.counters.lost_paths()?;
        // As many as are sure to fit one bucket.
        for port in 1..=3 {
            rig.run(Hook::From(Server), &udp(SERVER.at(family, 40000), REMOTE.at(family, port), 8).frame())?;
        }
        let (scanned, others): (Vec<Path>, Vec<Path>) =
            take(rig).into_keys().partition(|path| path.4 == Verdict::Deny);
        assert_eq!((others.len(), scanned.len() as u64 + lost), (3, SCANNED.into()));
        assert_eq!(scanned.len(), BUCKETS * SLOTS_OF_A_POD as usize);
        Ok(())
    })
    .unwrap();
}
