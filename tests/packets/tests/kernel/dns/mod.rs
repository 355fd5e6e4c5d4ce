//! Egress by domain name: what a pod's DNS teaches, and what that allows.

mod bounds;
mod names;
mod oracle;
mod parser;
mod pieces;
mod tiers;
mod time;
mod trust;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytemuck::{bytes_of, pod_read_unaligned};
use tidegate::bpf::{Dns, DryRun, VerdictEvent};
use tidegate_common::Settings;
use tidegate_common::dns::{Answer, Bucket};
use tidegate_core::model::{Direction, Protocol};
use tidegate_lab::dns::Message;
use tidegate_packets::Action::{self, Pass};
use tidegate_packets::craft::{SYN, tcp, udp_with};
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{admin_policy, edited_service, pods};
use tidegate_packets::{CLIENT, Device, Family, Hook, Host, REMOTE, Rig, SERVER, SERVICE};

/// A trusted resolver that is no Service.
const CACHE: Host = Host(Ipv4Addr::new(192, 0, 2, 53));
const GRACE: u32 = 5;
const TTL: u32 = 600;

const DNS: &str = "{action: Allow, to: [networks: ['0.0.0.0/0', '::/0']], ports: [portNumber: {port: 53, protocol: UDP}, \
                   portNumber: {port: 53}, portNumber: {port: 8080, protocol: UDP}, portNumber: {port: 8080}]}";
const DENY_ALL: &str = "{action: Deny, to: [networks: ['0.0.0.0/0', '::/0']]}";

/// A pod may ask any resolver and reach these names, and nothing else.
fn allow_list(pod: &str, names: &str) -> String {
    admin_policy(
        pod,
        &format!("egress: [{DNS}, {{action: Allow, to: [domainNames: [{names}]]}}, {DENY_ALL}]"),
    )
}

fn cluster() -> String {
    pods()
        + &edited_service("", &[REMOTE], |mut service| {
            service["spec"]["ports"]
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .for_each(|port| port["port"] = 53.into());
            service
        })
}

/// Runs the test for each family, on empty maps.
fn with_policies(policies: &str, test: impl Fn(&mut Pod) + Sync) {
    with_settings(Settings::DEFAULT, policies, test);
}

fn with_settings(settings: Settings, policies: &str, test: impl Fn(&mut Pod) + Sync) {
    for family in Family::ALL {
        let run = |rig: &mut Rig| {
            rig.apply(&(cluster() + policies))?;
            let servers = [SERVICE.ips(), CACHE.ips()].concat().into_iter().collect();
            Dns::open(&rig.pin_dir)?.set_servers(&servers, Duration::from_secs(GRACE.into()))?;
            test(&mut Pod { rig, family, device: Device::Client, server: SERVICE, port: 10_000 });
            Ok(())
        };
        Rig::with_settings(settings, run).unwrap();
    }
}

fn with_names(names: &str, test: impl Fn(&mut Pod) + Sync) {
    with_policies(&allow_list("client", names), test);
}

struct Pod<'a, 'netns> {
    rig: &'a mut Rig<'netns>,
    family: Family,
    device: Device,
    /// The resolver that it asks.
    server: Host,
    /// The last that it has used.
    port: u16,
}

/// The pod's end and the resolver's backend.
type Ends = (SocketAddr, SocketAddr);

impl Pod<'_, '_> {
    /// An outside address.
    fn address(&self, number: u32) -> IpAddr {
        Host(Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number)).ip(self.family)
    }

    fn new_socket(&mut self) -> SocketAddr {
        self.port = self.port.checked_add(1).unwrap_or(10_000);
        if self.device == Device::Client { CLIENT } else { SERVER }.at(self.family, self.port)
    }

    fn question(&self, name: &str) -> Message {
        Message::question(self.port.wrapping_mul(31), name, self.family)
    }

    fn ask(&mut self, question: &Message) -> Ends {
        let datagram = udp_with(self.new_socket(), self.server.at(self.family, 53), &question.bytes());
        ends(&self.rig.expect(Pass, Hook::From(self.device), &datagram.frame()))
    }

    /// Whatever it is, the pod must get it as it is.
    #[track_caller]
    fn receive(&mut self, (own, backend): Ends, payload: &[u8]) {
        let delivered =
            self.rig.expect(Pass, Hook::To(self.device), &udp_with(backend, own, payload).frame());
        assert_eq!(delivered, udp_with(self.server.at(self.family, 53), own, payload).frame());
    }

    #[track_caller]
    fn exchange(&mut self, question: &Message, answer: &Message) {
        let ends = self.ask(question);
        self.receive(ends, &answer.bytes());
    }

    /// Resolves the name to the addresses with these numbers.
    #[track_caller]
    fn resolve(&mut self, name: &str, numbers: impl IntoIterator<Item = u32>) {
        let question = self.question(name);
        let answer = question.resolved(TTL, numbers.into_iter().map(|number| self.address(number)));
        self.exchange(&question, &answer);
    }

    fn foretell(&mut self, number: u32, port: u16) -> VerdictEvent {
        let (source, destination) = (self.new_socket().ip(), SocketAddr::new(self.address(number), port));
        let (veth, direction, protocol) = (self.device.index(), Direction::Egress, Protocol::Tcp);
        self.rig
            .programs
            .dry_run(&DryRun { veth, direction, source, destination, protocol, from_node: false })
            .unwrap()
    }

    /// Whether a SYN passes, as a dry run must have said.
    #[track_caller]
    fn reaches_port(&mut self, number: u32, port: u16) -> bool {
        let foretold = self.foretell(number, port).dropped.is_none();
        let syn = tcp(self.new_socket(), SocketAddr::new(self.address(number), port), SYN);
        assert_eq!(
            self.rig.run(Hook::From(self.device), &syn.frame()).unwrap().action == Action::Pass,
            foretold
        );
        foretold
    }

    #[track_caller]
    fn reaches(&mut self, number: u32) -> bool {
        self.reaches_port(number, 443)
    }

    fn counted(&self, outcome: Answer) -> u64 {
        self.rig.counters.dns_answers(outcome).unwrap()
    }

    fn dns(&self) -> Dns {
        Dns::open(&self.rig.pin_dir).unwrap()
    }

    /// As if this much time had passed for the addresses.
    fn age(&self, seconds: u32) {
        let (map, mut buckets) = (self.rig.map("dns_addresses"), Vec::new());
        map.visit(|key, value| buckets.push((key.to_vec(), pod_read_unaligned::<Bucket>(value)))).unwrap();
        for (key, mut bucket) in buckets {
            let times =
                bucket.slots.iter_mut().flat_map(|it| [&mut it.term.deadline, &mut it.term.needed_until]);
            times.filter(|time| **time != 0).for_each(|time| *time = time.saturating_sub(seconds).max(1));
            map.put(&key, bytes_of(&bucket)).unwrap();
        }
    }
}
