//! Old and new programs serve side by side while the maps that they write are resized.

use std::mem;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use bytemuck::{bytes_of, pod_read_unaligned};
use tidegate::bpf::{FlowTable, finish_handover};
use tidegate_common::{Flow, FlowKey, Settings};
use tidegate_packets::Action::Pass;
use tidegate_packets::Device::Client;
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{PORT, TARGET_PORT, pods, policy, service};
use tidegate_packets::{CLIENT, Family, Hook, Host, Rig, SERVICE};

const V4: Family = Family::V4;
const RESIZED: [&str; 4] = ["flows_pending=4096", "fragments=4096", "affinity=4096", "rule_counters=4096"];

/// Returns the backend.
fn open(rig: &mut Rig, port: u16) -> IpAddr {
    let syn = tcp(CLIENT.at(V4, port), SERVICE.at(V4, PORT), SYN);
    ends(&rig.expect(Pass, Hook::From(Client), &syn.frame())).1.ip()
}

#[track_caller]
fn answer(rig: &mut Rig, backend: IpAddr, port: u16) {
    let reply = tcp((backend, TARGET_PORT).into(), CLIENT.at(V4, port), SYN | ACK);
    assert_eq!(ends(&rig.expect(Pass, Hook::To(Client), &reply.frame())).0, SERVICE.at(V4, PORT));
}

#[test]
fn a_handshake_and_its_affinity_pass_between_old_and_new_programs() -> Result<()> {
    // With a capacity that no other test asks for, none gets these programs afterwards.
    Rig::with_capacities(Settings::DEFAULT, &["fragments=999"], |rig| {
        let backends = Vec::from_iter((1..=200).map(|last| Host(Ipv4Addr::new(10, 2, 0, last))));
        let sticky = service("sessionAffinity: ClientIP,", &backends);
        rig.apply(&[pods(), sticky, policy("client", "policyTypes: [Egress], egress: [{}]")].concat())?;
        let counted = |rig: &Rig| rig.counters.rules().unwrap().values().map(|it| it.packets).sum::<u64>();
        let backend = open(rig, 40000);
        let mut other = rig.successor(&RESIZED)?;
        assert_eq!((open(rig, 40001), counted(rig)), (backend, 1));

        // The new programs.
        tidegate::bpf::catch_up_flows(&rig.pin_dir)?;
        mem::swap(&mut rig.programs, &mut other);
        assert_eq!(counted(rig), 2);
        answer(rig, backend, 40001);
        assert_eq!(open(rig, 40002), backend);

        // The old ones, on another hook.
        mem::swap(&mut rig.programs, &mut other);
        answer(rig, backend, 40002);

        // Those of the next start know only the new maps.
        finish_handover(&rig.pin_dir)?;
        rig.programs = rig.successor(&[])?;
        answer(rig, backend, 40000);
        assert_eq!((open(rig, 40003), rig.map("flow_table").capacity()), (backend, (98_304 + 4096) / 4));
        assert!(!rig.pin_dir.join("outgoing_flow_table").exists());
        Ok(())
    })
}

/// Connections at every stage, each with the port that it was opened from.
struct Connections(Vec<(u16, IpAddr)>);

impl Connections {
    fn send(rig: &mut Rig, port: u16, flags: u8) -> IpAddr {
        ends(&rig.expect(
            Pass,
            Hook::From(Client),
            &tcp(CLIENT.at(V4, port), SERVICE.at(V4, PORT), flags).frame(),
        ))
        .1
        .ip()
    }

    /// Checks all, and adds an open one and one in its handshake.
    #[track_caller]
    fn go_on(&mut self, rig: &mut Rig) {
        for &(port, backend) in &self.0 {
            answer(rig, backend, port);
            assert_eq!(Self::send(rig, port, ACK), backend);
        }
        let port = 40000 + self.0.len() as u16;
        self.0.extend([port, port + 1].map(|port| (port, open(rig, port))));
        answer(rig, self.0[self.0.len() - 2].1, port);
        Self::send(rig, port, ACK);
    }
}

#[test]
fn connections_move_to_layout_1_and_back_and_between_sizes_with_old_and_new_programs_at_work() -> Result<()> {
    Rig::with_capacities(Settings::DEFAULT, &["fragments=998"], |rig| {
        let backends = Vec::from_iter((1..=200).map(|last| Host(Ipv4Addr::new(10, 2, 0, last))));
        rig.apply(&[pods(), service("", &backends)].concat())?;
        let mut connections = Connections(Vec::new());
        connections.go_on(rig);
        for (layout, capacities) in [("1", &[][..]), ("2", &[]), ("2", &["flows=256", "flows_pending=64"])] {
            let mut other =
                if layout == "1" { rig.successor_for_layout(1)? } else { rig.successor(capacities)? };
            for _ in 0..3 {
                connections.go_on(rig);
                mem::swap(&mut rig.programs, &mut other);
            }
            connections.go_on(rig);
            finish_handover(&rig.pin_dir)?;
            assert_eq!(std::fs::read_link(rig.pin_dir.join("layout"))?.to_str(), Some(layout));
            let is_pinned = ["flows", "flow_table"].map(|name| rig.pin_dir.join(name).exists());
            assert_eq!(is_pinned, [layout == "1", layout == "2"]);
            let mut listed = 0;
            FlowTable::open(&rig.pin_dir)?.visit(|_| listed += 1)?;
            assert_eq!(listed, connections.0.len());
            connections.go_on(rig);
        }
        Ok(())
    })
}

#[test]
fn the_reply_entry_of_an_earlier_connection_does_not_take_the_place_of_a_moved_one() -> Result<()> {
    Rig::with_capacities(Settings::DEFAULT, &["fragments=997"], |rig| {
        let backends = Vec::from_iter((1..=200).map(|last| Host(Ipv4Addr::new(10, 2, 0, last))));
        rig.apply(&[pods(), service("", &backends)].concat())?;
        rig.programs = rig.successor_for_layout(1)?;
        finish_handover(&rig.pin_dir)?;
        let mut connections = Connections(Vec::new());
        connections.go_on(rig);

        // The release leaves such an entry when a client's port is used again, and another backend is chosen.
        let mut replies = Vec::new();
        rig.map("flows").visit(|key, value| {
            let (key, flow) = (pod_read_unaligned::<FlowKey>(key), pod_read_unaligned::<Flow>(value));
            replies.extend(flow.has(Flow::REPLY).then_some((key, flow)));
        })?;
        assert_eq!(replies.len(), 1);
        let (mut key, flow) = replies[0];
        key.tuple.source = IpAddr::from([10, 2, 0, 201]).into();
        rig.map("flows_pending").put(bytes_of(&key), bytes_of(&flow))?;

        rig.programs = rig.successor(&[])?;
        finish_handover(&rig.pin_dir)?;
        let (port, backend) = connections.0[0];
        assert_eq!(Connections::send(rig, port, ACK), backend);
        Ok(())
    })
}
