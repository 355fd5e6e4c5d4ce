//! Floods, greedy pods and the last source port, on small tables.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use bytemuck::{bytes_of, pod_read_unaligned};
use tidegate::bpf::{FlowTable, uptime};
use tidegate_common::DropReason::{FlowInsertFailed, FlowRate, NoSourcePort};
use tidegate_common::Event::{FlowOpened, FlowQuotaReached, FlowTableFull};
use tidegate_common::table::Eviction;
use tidegate_common::{FlowUsage, InterfaceIndex, Settings};
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{NODE_PORT, PORT, pods, service};
use tidegate_packets::{CLIENT, Device, Family, Hook, Host, NODE, OUTSIDE, REMOTE, Rig, SERVER, SERVICE};

const FLOWS: u16 = 64;
const PENDING: u16 = 512;
/// A quarter of the table, in connections.
const QUOTA: u16 = FLOWS / 4 / 2;

fn on_small_tables(backend: Host, test: impl FnOnce(&mut Rig) + Send) {
    let capacities = [format!("flows={FLOWS}"), format!("flows_pending={PENDING}")];
    let run = |rig: &mut Rig| {
        rig.apply(&[pods(), service("", &[backend])].concat())?;
        test(rig);
        Ok(())
    };
    let settings = Settings { flow_quota: (2 * QUOTA).into(), ..Settings::DEFAULT };
    Rig::with_capacities(settings, &capacities.each_ref().map(String::as_str), run).unwrap();
}

/// Two source ports, and a few flows a second.
const SCARCE: Settings =
    Settings { first_source_port: 12_000, last_source_port: 12_001, flow_rate: 8, ..Settings::DEFAULT };

fn with_scarcity(test: impl FnOnce(&mut Rig) + Send) {
    let run = |rig: &mut Rig| {
        rig.apply(&[pods(), service("", &[REMOTE])].concat())?;
        test(rig);
        Ok(())
    };
    Rig::with_settings(SCARCE, run).unwrap();
}

/// A client's conversation with the Service, as the hooks where it enters the node see it.
#[derive(Clone, Copy)]
struct Talk {
    hooks: [Hook; 2],
    client: SocketAddr,
    frontend: SocketAddr,
    is_tcp: bool,
    /// The request's ends after translation.
    translated: (SocketAddr, SocketAddr),
}

impl Talk {
    /// The port decides the family and the protocol.
    fn of(from: Device, port: u16) -> Self {
        let family = Family::ALL[usize::from(port % 2)];
        let (hooks, client, frontend) = match from {
            Client => ([Hook::From(Client), Hook::To(Client)], CLIENT, SERVICE.at(family, PORT)),
            Server => ([Hook::From(Server), Hook::To(Server)], SERVER, SERVICE.at(family, PORT)),
            _ => ([Hook::UplinkIngress, Hook::UplinkEgress], OUTSIDE, NODE.at(family, NODE_PORT)),
        };
        let client = client.at(family, port);
        Self { hooks, client, frontend, is_tcp: port % 4 < 2, translated: (client, frontend) }
    }

    fn frame(&self, from: SocketAddr, to: SocketAddr, flags: u8) -> Vec<u8> {
        if self.is_tcp { tcp(from, to, flags) } else { udp(from, to, 8) }.frame()
    }

    fn request(&self, flags: u8) -> Vec<u8> {
        self.frame(self.client, self.frontend, flags)
    }

    fn reply(&self, flags: u8) -> Vec<u8> {
        self.frame(self.translated.1, self.translated.0, flags)
    }

    fn establish(mut self, rig: &mut Rig) -> Self {
        self.translated = ends(&rig.expect(Pass, self.hooks[0], &self.request(SYN)));
        assert_ne!(self.translated.1, self.frontend);
        rig.expect(Pass, self.hooks[1], &self.reply(SYN | ACK));
        if !self.is_tcp {
            // A stream is one that still talks after 2 s.
            rig.expect(Pass, self.hooks[0], &self.request(ACK));
            rig.backdate_udp_flows(3);
        }
        rig.expect(Pass, self.hooks[0], &self.request(ACK));
        self
    }

    /// The server speaks first, since a datagram of the client's would open the flow again.
    #[track_caller]
    fn expect_alive(&self, rig: &mut Rig) {
        assert_eq!(ends(&rig.expect(Pass, self.hooks[1], &self.reply(ACK))), (self.frontend, self.client));
        assert_eq!(ends(&rig.expect(Pass, self.hooks[0], &self.request(ACK))), self.translated);
    }
}

fn establish(rig: &mut Rig, from: Device, ports: std::ops::Range<u16>) -> Vec<Talk> {
    ports.map(|port| Talk::of(from, port).establish(rig)).collect()
}

/// What the programs have counted for a pod, which must be what the table holds.
#[track_caller]
fn usage(rig: &Rig, pod: Device) -> u16 {
    let value = rig.map("flow_usage").get(bytes_of(&pod.index())).unwrap();
    let counted = value.map_or(0, |value| pod_read_unaligned::<FlowUsage>(&value).entries);
    let held = rig.kept_flows().iter().filter(|flow| flow.payer == pod.index()).count() * 2;
    assert_eq!(counted as usize, held);
    counted as u16
}

#[test]
fn a_flood_of_ten_times_the_table_evicts_no_established_connection() {
    on_small_tables(SERVER, |rig| {
        let talks =
            [establish(rig, Client, 40000..40004), establish(rig, Device::Uplink, 40000..40004)].concat();
        let (confirmed, opened) = (rig.kept_flows().len(), rig.counted(FlowOpened));
        // The table's size in flows, each of which has two entries.
        let flood = 10 * (FLOWS + PENDING) / 2;
        for is_tcp in [true, false] {
            for port in 1..=flood {
                let from = if port % 4 < 2 { Client } else { Device::Uplink };
                let talk = Talk { is_tcp, ..Talk::of(from, port) };
                // With a local backend, XDP opens the flow and leaves the packet to tc.
                let hook = if port % 8 > 5 { Hook::Xdp } else { talk.hooks[0] };
                rig.expect(Pass, hook, &talk.request(SYN));
            }
        }
        assert_eq!(rig.counted(FlowOpened) - opened, 2 * u64::from(flood));
        assert_eq!((rig.kept_flows().len(), confirmed), (talks.len(), talks.len()));
        // Every flow that is no longer there has been counted.
        let evicted = rig.counters.evictions(Eviction::Live).unwrap();
        assert_eq!(rig.flows().len() as u64 + evicted, rig.counted(FlowOpened));
        talks.iter().for_each(|talk| talk.expect_alive(rig));
        Talk::of(Client, 50000).establish(rig).expect_alive(rig);
    });
}

#[test]
fn one_pod_cannot_fill_the_table_and_its_surplus_still_works() {
    on_small_tables(REMOTE, |rig| {
        let greedy = establish(rig, Client, 40000..40000 + FLOWS);
        assert_eq!(usage(rig, Client), 2 * QUOTA);
        assert_eq!(rig.counted(FlowQuotaReached), u64::from(FLOWS - QUOTA));
        greedy.last().unwrap().expect_alive(rig);

        establish(rig, Server, 40000..40000 + QUOTA);
        assert_eq!((usage(rig, Server), rig.counted(FlowTableFull)), (2 * QUOTA, 0));

        // Room that a connection gives back goes to one that was waiting.
        rig.expect(Pass, Hook::From(Client), &greedy[0].request(RST));
        assert_eq!(usage(rig, Client), 2 * QUOTA - 2);
        greedy.last().unwrap().expect_alive(rig);
        assert_eq!(usage(rig, Client), 2 * QUOTA);
    });
}

#[test]
fn a_local_client_pays_for_both_ends() {
    on_small_tables(SERVER, |rig| {
        for port in 40000..40000 + QUOTA {
            let mut talk = Talk::of(Client, port);
            for flags in [SYN, ACK, ACK] {
                let request = rig.expect(Pass, Hook::From(Client), &talk.request(flags));
                talk.translated = ends(&rig.expect(Pass, Hook::To(Server), &request));
                let reply = rig.expect(Pass, Hook::From(Server), &talk.reply(flags | ACK));
                rig.expect(Pass, Hook::To(Client), &reply);
                rig.backdate_udp_flows(if flags == SYN { 0 } else { 3 });
            }
        }
        assert_eq!((usage(rig, Client), usage(rig, Server)), (2 * QUOTA, 0));
    });
}

#[test]
fn the_count_follows_every_way_out_of_the_table_and_a_sweep_corrects_it() {
    on_small_tables(REMOTE, |rig| {
        let talks = establish(rig, Client, 40000..40006);
        rig.expect(Pass, Hook::From(Client), &talks[0].request(FIN | ACK));
        rig.expect(Pass, Hook::To(Client), &talks[0].reply(FIN | ACK));
        assert_eq!(usage(rig, Client), 10);
        // Of the two UDP flows, one is replaced when its backend goes, and the other expires.
        rig.apply(&service("", &[SERVER])).unwrap();
        rig.expect(Pass, Hook::From(Client), &talks[2].request(0));
        assert_eq!(usage(rig, Client), 8);
        rig.age_flows(300);
        let table = FlowTable::open(&rig.pin_dir).unwrap();
        let counts = table.sweep().unwrap();
        assert_eq!((counts.expired, counts.entries[0], counts.largest_share), (2, 6, 6));
        assert_eq!(usage(rig, Client), 6);

        let wrong = FlowUsage { entries: 1000, ..FlowUsage::default() };
        for pod in [Client, Server] {
            rig.map("flow_usage").put(bytes_of(&pod.index()), bytes_of(&wrong)).unwrap();
        }
        table.sweep().unwrap();
        // The other key is the total's.
        assert_eq!((usage(rig, Client), rig.map("flow_usage").count().unwrap()), (6, 2));
    });
}

#[test]
fn a_pod_that_goes_leaves_no_flow_behind() {
    on_small_tables(REMOTE, |rig| {
        establish(rig, Client, 40000..40004);
        let staying = establish(rig, Server, 40000..40004);
        rig.netns.ip("link delete client").unwrap();
        assert_eq!(FlowTable::open(&rig.pin_dir).unwrap().sweep().unwrap().expired, 8);
        assert_eq!((usage(rig, Client), usage(rig, Server)), (0, 8));
        staying.iter().for_each(|talk| talk.expect_alive(rig));
    });
}

/// The connections of one outside address that enter `flows`, of as many as it tries.
fn admitted(rig: &mut Rig, client: Ipv4Addr, tries: u16) -> usize {
    let before = rig.kept_flows().len();
    for port in (0..tries).map(|number| 40000 + 4 * number) {
        let talk = Talk { client: (client, port).into(), ..Talk::of(Device::Uplink, port) };
        talk.establish(rig).expect_alive(rig);
    }
    rig.kept_flows().len() - before
}

#[test]
fn greedy_outside_clients_leave_room_for_others_and_for_pods() {
    let run = |rig: &mut Rig| {
        rig.apply(&[pods(), service("", &[SERVER])].concat())?;
        let client = |number| Ipv4Addr::new(198, 51, 100, number);
        let taken = [1, 2, 3, 4, 5].map(|number| admitted(rig, client(number), 300));
        // Each takes half of what is free, and of the last eighth only a little.
        assert_eq!(taken, [256, 128, 64, 4, 4]);
        // A sweep counts as the programs do.
        let counts = |rig: &Rig| {
            let mut counts = BTreeMap::new();
            let entries = |value: &[u8]| pod_read_unaligned::<FlowUsage>(value).entries;
            rig.map("flow_usage")
                .visit(|key, value| _ = counts.insert(key.to_vec(), entries(value)))
                .unwrap();
            counts
        };
        let before = counts(rig);
        assert_eq!(FlowTable::open(&rig.pin_dir)?.sweep()?.expired, 0);
        assert_eq!(counts(rig), before);
        assert!(rig.kept_flows().iter().all(|flow| flow.payer == InterfaceIndex::NONE));

        // No number of them takes the last sixteenth.
        for network in 0..40 {
            admitted(rig, Ipv4Addr::new(203, 0, network, 1), 4);
        }
        assert_eq!(rig.kept_flows().len() * 2, 1024 - 64);
        establish(rig, Client, 40000..40004);
        assert_eq!((usage(rig, Client), rig.counted(FlowTableFull)), (8, 0));
        Ok(())
    };
    Rig::with_capacities(Settings::DEFAULT, &["flows=1024"], run).unwrap();
}

#[test]
fn no_quota_lets_pods_fill_the_table() {
    let run = |rig: &mut Rig| {
        rig.apply(&[pods(), service("", &[REMOTE])].concat())?;
        let greedy = establish(rig, Client, 40000..40000 + FLOWS);
        establish(rig, Server, 40000..40000 + FLOWS);
        assert_eq!((usage(rig, Client), usage(rig, Server)), (FLOWS / 2, FLOWS / 4));

        // What one gives back, the other may take half of.
        for talk in greedy.iter().filter(|talk| talk.is_tcp) {
            rig.expect(Pass, Hook::From(Client), &talk.request(RST));
        }
        establish(rig, Server, 41000..41000 + FLOWS);
        assert_eq!((usage(rig, Client), usage(rig, Server)), (16, 24));
        Ok(())
    };
    let settings = Settings { flow_quota: FLOWS.into(), ..Settings::DEFAULT };
    Rig::with_capacities(settings, &[&format!("flows={FLOWS}")], run).unwrap();
}

#[test]
fn a_table_that_is_full_of_kept_flows_loses_none_and_counts_what_it_refuses() {
    let run = |rig: &mut Rig| {
        rig.apply(&[pods(), service("", &[SERVER])].concat())?;
        // Only counts that are too low let it fill.
        let establish_uncounted = |number: u16| {
            let mut owners = Vec::new();
            rig.map("flow_usage").visit(|key, _| owners.push(key.to_vec())).unwrap();
            owners.iter().for_each(|owner| rig.map("flow_usage").delete(owner).unwrap());
            Talk::of(Device::Uplink, 40000 + 4 * number).establish(rig)
        };
        let talks = Vec::from_iter((0..4_u16).map(establish_uncounted));
        rig.expect_drop(FlowInsertFailed, Hook::From(Client), &Talk::of(Client, 40000).request(SYN));
        assert_eq!((rig.kept_flows().len(), rig.counted(FlowTableFull)), (4, 1));
        talks.iter().for_each(|talk| talk.expect_alive(rig));
        Ok(())
    };
    Rig::with_capacities(Settings::DEFAULT, &["flows=7", "flows_pending=1"], run).unwrap();
}

#[test]
fn spent_flows_make_room_and_those_that_wait_for_an_answer_stay() {
    on_small_tables(REMOTE, |rig| {
        let ask = |rig: &mut Rig, from, port| {
            let talk = Talk { is_tcp: false, ..Talk::of(from, port) };
            Talk { translated: ends(&rig.expect(Pass, talk.hooks[0], &talk.request(0))), ..talk }
        };
        // They are the oldest of all.
        let waiting = Vec::from_iter((40000..40000 + PENDING / 8).map(|port| ask(rig, Server, port)));
        for port in 1..=5 * PENDING {
            let talk = ask(rig, Client, port);
            rig.expect(Pass, talk.hooks[1], &talk.reply(0));
            if port % (PENDING / 4) == 0 {
                rig.age_flows(1);
            }
        }
        let evicted = [Eviction::Live, Eviction::Spent].map(|kind| rig.counters.evictions(kind).unwrap());
        assert!(evicted[0] == 0 && evicted[1] > 4 * u64::from(PENDING), "{evicted:?}");
        waiting.iter().for_each(|talk| talk.expect_alive(rig));
    });
}

#[test]
fn a_pod_that_floods_is_slowed_and_no_other_is() {
    with_scarcity(|rig| {
        let open = Talk::of(Client, 40000).establish(rig);
        let started = uptime().unwrap().as_secs();
        let flood =
            (1..=500).map(|port| rig.run(Hook::From(Client), &Talk::of(Client, port).request(SYN)).unwrap());
        let passed = flood.filter(|run| run.action == Pass).count() as u64;
        let seconds = uptime().unwrap().as_secs() - started + 1;
        assert!((7..=seconds * u64::from(SCARCE.flow_rate)).contains(&passed), "{passed} in {seconds} s");
        assert_eq!(rig.drops(), [(FlowRate, 500 - passed)]);
        open.expect_alive(rig);
        Talk::of(Server, 40000).establish(rig).expect_alive(rig);
    });
}

#[test]
fn running_out_of_source_ports_is_counted_and_stops_only_new_flows() {
    with_scarcity(|rig| {
        for family in Family::ALL {
            let frontend = NODE.at(family, NODE_PORT);
            let client = |number| Host(Ipv4Addr::new(198, 51, 100, number)).at(family, 40000);
            let forward = |rig: &mut Rig, packet: Datagram| {
                ends(&rig.expect(Sent, Hook::UplinkIngress, &packet.frame()))
            };
            let open = [1, 2].map(|number| {
                let (masqueraded, backend) = forward(rig, tcp(client(number), frontend, SYN));
                forward(rig, tcp(backend, masqueraded, SYN | ACK));
                forward(rig, tcp(client(number), frontend, ACK));
                (client(number), masqueraded, backend)
            });
            let third = tcp(client(3), frontend, SYN);
            for hook in [Hook::Xdp, Hook::UplinkIngress] {
                rig.expect_drop(NoSourcePort, hook, &third.frame());
            }
            for (client, masqueraded, backend) in open {
                assert_eq!(forward(rig, tcp(client, frontend, ACK)), (masqueraded, backend));
                assert_eq!(forward(rig, tcp(backend, masqueraded, ACK)), (frontend, client));
            }
            forward(rig, tcp(client(1), frontend, RST));
            assert_eq!(forward(rig, third).0, open[0].1, "a closed connection gives up its port");
        }
    });
}
