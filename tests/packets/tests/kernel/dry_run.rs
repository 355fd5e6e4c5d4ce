//! A dry run gives the verdict that a real packet would get, and leaves no trace.

use std::net::SocketAddr;

use tidegate::bpf::{DryRun, Verdict, VerdictEvent, Verdicts};
use tidegate_common::DropReason::{NoBackend, PolicyEgress, PolicyIngress, SpoofedSource};
use tidegate_common::{MARK_EGRESS, MARK_INGRESS};
use tidegate_core::model::{Direction, Protocol};
use tidegate_core::{Config, Decision};
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::manifest::{PORT, TARGET_PORT, audited, deny_all, pods, policy, service};
use tidegate_packets::{Action, CLIENT, Family, Hook, Host, NODE, REMOTE, Rig, SERVER, SERVICE};

use crate::{from_scratch, rule};

fn from_client(source: Host, destination: SocketAddr, protocol: Protocol) -> DryRun {
    let source = source.ip(Family::of(destination.ip()));
    DryRun {
        veth: Client.index(),
        direction: Direction::Egress,
        source,
        destination,
        protocol,
        from_node: false,
    }
}

fn to_server(source: Host, destination: SocketAddr, protocol: Protocol) -> DryRun {
    DryRun {
        veth: Server.index(),
        direction: Direction::Ingress,
        ..from_client(source, destination, protocol)
    }
}

/// A listener is there, and all maps must be afterwards as they were before.
#[track_caller]
fn ask(rig: &mut Rig, question: DryRun) -> VerdictEvent {
    let mut verdicts = Verdicts::open(&rig.pin_dir).unwrap();
    verdicts.drain().for_each(drop);
    Verdict::ALL.into_iter().for_each(|outcome| verdicts.renew(outcome, u32::MAX).unwrap());
    let before = rig.snapshot();
    let judgement = rig.programs.dry_run(&question).unwrap();
    for (name, entries) in rig.snapshot() {
        assert_eq!(entries, before[name], "{question:?} changed {name}");
    }
    assert_eq!(verdicts.drain().count(), 0);
    judgement
}

fn manifests() -> [String; 5] {
    let ports = "ports: [{port: 8080}, {port: 8080, protocol: UDP}, {port: 8080, protocol: SCTP}]";
    [
        pods(),
        service("sessionAffinity: ClientIP,", &[SERVER]),
        policy("client", &format!("policyTypes: [Egress], egress: [{{{ports}}}]")),
        policy("server", "ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]"),
        audited(&policy("server", "ingress: [{ports: [{port: 81}]}]")),
    ]
}

#[test]
fn it_names_the_backend_the_rules_and_the_marks() {
    from_scratch(&Config::default(), &manifests(), |rig, family| {
        let (frontend, backend) = (SERVICE.at(family, PORT), SERVER.at(family, TARGET_PORT));
        for protocol in Protocol::ALL {
            let VerdictEvent { connection, dropped, .. } = ask(rig, from_client(CLIENT, frontend, protocol));
            assert_eq!((dropped, connection.server, connection.marks), (None, backend, MARK_EGRESS));
            assert_eq!(connection.decision, Decision::Marked(rule(rig, "/client egress[0]")));
            assert_eq!(connection.audited, None);

            let VerdictEvent { connection, dropped, .. } = ask(rig, to_server(CLIENT, backend, protocol));
            assert_eq!((dropped, connection.marks), (None, MARK_INGRESS));
            assert_eq!(connection.decision, Decision::Marked(rule(rig, "/server ingress[0]")));
        }
        let VerdictEvent { connection, dropped, .. } =
            ask(rig, to_server(REMOTE, SERVER.at(family, 81), Protocol::Tcp));
        assert_eq!((dropped, connection.decision), (Some(PolicyIngress), Decision::Denied));
        assert_eq!(connection.audited, Some(Decision::Marked(rule(rig, "/audited-server ingress[0]"))));
    });
}

#[test]
fn it_says_why_a_packet_would_be_dropped() {
    from_scratch(&Config::default(), &manifests(), |rig, family| {
        let (frontend, server) = (SERVICE.at(family, PORT), SERVER.at(family, 22));
        assert_eq!(ask(rig, from_client(CLIENT, server, Protocol::Tcp)).dropped, Some(PolicyEgress));
        assert_eq!(ask(rig, from_client(REMOTE, frontend, Protocol::Tcp)).dropped, Some(SpoofedSource));
        let probe = to_server(NODE, server, Protocol::Tcp);
        assert_eq!(ask(rig, probe).dropped, Some(PolicyIngress));
        assert!(ask(rig, DryRun { from_node: true, ..probe }).connection.is_exempt);

        rig.apply(&deny_all("client")).unwrap();
        let denied = ask(rig, from_client(CLIENT, frontend, Protocol::Udp));
        assert_eq!(
            (denied.dropped, denied.connection.server),
            (Some(PolicyEgress), SERVER.at(family, TARGET_PORT))
        );
        rig.apply(&service("", &[])).unwrap();
        assert_eq!(ask(rig, from_client(CLIENT, frontend, Protocol::Tcp)).dropped, Some(NoBackend));
    });
}

#[test]
fn it_follows_affinity_without_renewing_it() {
    let sticky = service("sessionAffinity: ClientIP,", &[SERVER, REMOTE]);
    from_scratch(&Config::default(), &[pods(), sticky], |rig, family| {
        let frontend = SERVICE.at(family, PORT);
        let sent = rig.expect(
            Action::Pass,
            Hook::From(Client),
            &tcp(CLIENT.at(family, 40000), frontend, SYN).frame(),
        );
        let (key, mut value) = rig.snapshot().remove("affinity").unwrap().pop_first().unwrap();
        let mut affinity: tidegate_common::Affinity = bytemuck::pod_read_unaligned(&value);
        affinity.last_used -= 1;
        value.copy_from_slice(bytemuck::bytes_of(&affinity));
        rig.map("affinity").put(&key, &value).unwrap();
        for _ in 0..16 {
            let chosen = ask(rig, from_client(CLIENT, frontend, Protocol::Tcp)).connection.server;
            assert_eq!(chosen, tidegate_packets::inspect::ends(&sent).1);
        }
    });
}
