//! The lab's cluster, with a real card in place of node A's uplink. Only that node has an agent.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::address::{Node, OUTSIDE, Range, SERVICES, WIRE, in_family, twins};
use tidegate_lab::objects::{self, Port, endpoint, manifest};
use tidegate_lab::{
    Agent, Cluster, Family, Host, Netns, Pod, SILENCE, Source, TIMEOUT, Transport, UPLINK, Xdp, eventually,
    output_of, tidegate_binary,
};

use super::card::{Card, link, statistic, wait_for_carrier};

pub const JUMBO_MTU: u32 = 9000;
/// The node ports of Services whose backend is a pod here, a pod on node B, and node B itself.
pub const LOCAL: u16 = 30_001;
pub const REMOTE: u16 = 30_002;
pub const JUMBO: u16 = 30_003;
pub const BULK_BYTES: usize = 1 << 20;
/// The chart's, and the one by which the lab's pins are reached.
const CAPABILITIES: &str = "-all,+bpf,+net_admin,+net_broadcast,+perfmon,+sys_ptrace";

#[derive(Clone, Copy, Debug)]
pub enum Uplink {
    /// The lab's own.
    Veth,
    Card(Card),
    /// Active and backup.
    Bond(Card, Card),
    Vlan(Card),
}

pub struct TestNode {
    pub agent: Agent,
    /// The devices whose carrier counts.
    pub cards: Vec<&'static str>,
    pub near: Option<Pod>,
    _far: Pod,
    pub cluster: Cluster,
}

impl TestNode {
    /// Its agent is not running yet.
    pub fn new(uplink: Uplink) -> Result<Self> {
        let cluster = Cluster::new(Xdp::Auto)?;
        let cards = plug_in(&cluster, uplink)?;
        let near = cluster.add_pod("near", Node::A, Node::A.pods().host(10))?;
        let far = cluster.add_pod("far", Node::B, Node::B.pods().host(10))?;
        let backends = [
            (LOCAL, near.address, Node::A),
            (REMOTE, far.address, Node::B),
            (JUMBO, Node::B.address(), Node::B),
        ];
        let manifests = cluster.folder().join("services.yaml");
        fs::write(&manifests, manifest(backends.into_iter().flat_map(service)))?;
        let agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(manifests));
        let node = Self { agent, cards, near: Some(near), _far: far, cluster };
        node.wait_for_link()?;
        Ok(node)
    }

    pub fn netns(&self) -> &Netns {
        &self.cluster.node(Node::A).netns
    }

    pub fn near(&self) -> Result<&Host> {
        Ok(self.near.as_ref().context("the pod is gone")?)
    }

    /// One line of shell, in the node.
    pub fn run(&self, line: &str) -> Result<String> {
        output_of(self.netns().command("sh").args(["-ec", line]))
    }

    /// From here on, node B's pods are behind `eth1` in IPv4.
    pub fn add_second_card(&self, card: Card) -> Result<()> {
        card.plug_into(self.netns(), "eth1")?;
        self.netns().sysctl("net.ipv4.conf.all.arp_ignore", "1")?;
        self.run("ip link set eth1 up; ip address add 192.168.101.1/24 dev eth1")?;
        self.cluster.node(Node::B).netns.ip("address add 192.168.101.2/24 dev eth0")?;
        wait_for_carrier(self.netns(), "eth1")?;
        self.run("ip route replace 10.244.2.0/24 via 192.168.101.2").map(drop)
    }

    /// Kills any agent that is running, and starts this build.
    pub fn start(&mut self, mode: Xdp) -> Result<()> {
        self.start_binary(&tidegate_binary()?, mode)
    }

    pub fn start_binary(&mut self, binary: &Path, mode: Xdp) -> Result<()> {
        self.agent.kill();
        let confined = self.cluster.folder().join("tidegate");
        fs::write(
            &confined,
            format!("#!/bin/sh\nexec setpriv --bounding-set={CAPABILITIES} {binary:?} \"$@\"\n"),
        )?;
        fs::set_permissions(&confined, Permissions::from_mode(0o755))?;
        self.agent.binary = confined;
        self.agent.flags = vec!["--xdp".into(), format!("{mode:?}").to_lowercase()];
        self.agent.start()?;
        // Under emulation, the verifier may take longer than the lab waits.
        self.agent.wait_ready().or_else(|_| self.agent.wait_ready())
    }

    pub fn clean_up(&mut self) -> Result<()> {
        self.agent.kill();
        output_of(&mut self.agent.command("cleanup"))?;
        let (uplink, qdiscs) = (link(self.netns(), UPLINK)?, self.run("tc qdisc show")?);
        ensure!(uplink["xdp"].is_null() && !qdiscs.contains("clsact"), "cleanup left {uplink}\n{qdiscs}");
        Ok(())
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&output_of(self.agent.command("status").args(["-o", "json"]))?)?)
    }

    /// `None` if `status` says that the uplink forwards in XDP.
    pub fn reason_for_tc(&self) -> Result<Option<String>> {
        let status = self.status()?;
        let uplink = find(&status["interfaces"], "name", UPLINK)?;
        let reason = uplink["withoutXdp"].as_str().map(String::from);
        ensure!((uplink["hooks"][0] == "xdp") == reason.is_none(), "{uplink}");
        Ok(reason)
    }

    /// Waits until `status` gives a reason with this in it, or for `None` shows XDP. Then the counters must agree.
    pub fn expect_path(&self, reason_for_tc: Option<&str>) -> Result<()> {
        eventually(|| match (self.reason_for_tc()?, reason_for_tc) {
            (None, None) => Ok(()),
            (Some(given), Some(wanted)) if given.contains(wanted) => Ok(()),
            (given, wanted) => anyhow::bail!("the reason for tc is {given:?}, not {wanted:?}"),
        })?;
        self.wait_for_link()?;
        let in_xdp = self.forwarded_in_xdp(&self.cluster.outside, Node::A.address())?;
        ensure!(
            (in_xdp > 0) == reason_for_tc.is_none(),
            "XDP forwarded {in_xdp} packets, with {reason_for_tc:?}"
        );
        Ok(())
    }

    /// Of a few requests to the remote backend.
    pub fn forwarded_in_xdp(&self, client: &Host, address: Ipv4Addr) -> Result<u64> {
        let count = || anyhow::Ok(self.agent.metrics()?.by("path", "tidegate_packets_total")?["xdp"]);
        let (before, flow) = (count()?, client.open(Transport::Udp, None, (address, REMOTE).into())?);
        (0..5).try_for_each(|_| flow.ask(TIMEOUT)?.answer().map(drop))?;
        Ok(count()? - before)
    }

    /// One of `doctor`'s checks.
    pub fn doctor(&self, check: &str) -> Result<Value> {
        let output = self.agent.command("doctor").args(["-o", "json"]).args(&self.agent.flags).output()?;
        let report: Value = serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
        find(&report["checks"], "check", check).cloned()
    }

    /// Small and bulk traffic, from each kind of client to each backend, in both families.
    pub fn services_work(&self) -> Result<()> {
        let mut data = vec![0; BULK_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut data);
        let (outside, node) = (&self.cluster.outside, self.cluster.node(Node::A));
        for (port, backend) in [(LOCAL, "near"), (REMOTE, "far")] {
            let (node_port, cluster_ip) = ((node.address, port), (cluster_ip(port), 80));
            for (client, (address, port)) in
                [(outside, node_port), (node, cluster_ip), (self.near()?, cluster_ip)]
            {
                for family in Family::ALL {
                    let target = SocketAddr::new(in_family(family, address), port);
                    let path = || format!("{} -> {backend} at {target}", client.name);
                    for transport in [Transport::Tcp, Transport::Udp] {
                        let answer = client.ask(transport, target, TIMEOUT)?.answer().with_context(path)?;
                        ensure!(answer.server == backend, "{}: {answer:?}", path());
                    }
                    if client.name == outside.name {
                        let echoed =
                            client.open(Transport::Tcp, None, target)?.echo(&data).with_context(path)?;
                        ensure!(echoed == data, "{}: the data changed", path());
                    }
                }
            }
        }
        Ok(())
    }

    /// Of the frames in which the card receives a transfer to the pod, past any Service.
    pub fn mean_frame_size(&self) -> Result<u64> {
        let frames = || statistic(self.netns(), self.cards[0], "rx", "packets");
        let (before, target) = (frames()?, (self.near()?.address, 80).into());
        self.cluster.outside.open(Transport::Tcp, None, target)?.echo(&vec![0; BULK_BYTES])?;
        Ok(BULK_BYTES as u64 / (frames()? - before))
    }

    pub fn carrier_changes(&self) -> Result<u64> {
        self.cards.iter().map(|card| statistic(self.netns(), card, "tx", "carrier_changes")).sum()
    }

    /// Until the node answers from outside.
    pub fn wait_for_link(&self) -> Result<()> {
        self.cards.iter().try_for_each(|card| wait_for_carrier(self.netns(), card))?;
        Family::ALL.into_iter().try_for_each(|family| {
            let node = (in_family(family, Node::A.address()), 80).into();
            eventually(|| self.cluster.outside.ask(Transport::Udp, node, SILENCE)?.answer().map(drop))
        })
    }
}

/// The release to upgrade from.
pub fn earlier_binary() -> Option<PathBuf> {
    std::env::var_os("TIDEGATE_EARLIER_BIN").map(PathBuf::from)
}

pub fn find<'a>(list: &'a Value, key: &str, value: &str) -> Result<&'a Value> {
    let mut items = list.as_array().into_iter().flatten();
    items.find(|item| item[key] == value).with_context(|| format!("no {key} is {value} in {list}"))
}

fn plug_in(cluster: &Cluster, uplink: Uplink) -> Result<Vec<&'static str>> {
    let (node, wire) = (&cluster.node(Node::A).netns, &cluster.wire);
    let (cards, stacking): (&[_], &[_]) = match uplink {
        Uplink::Veth => return Ok(vec![UPLINK]),
        Uplink::Card(card) => (&[(card, UPLINK)], &[]),
        Uplink::Vlan(card) => {
            (&[(card, "card0")], &["link set card0 up", "link add eth0 link card0 type vlan id 7"])
        }
        Uplink::Bond(active, backup) => (
            &[(active, "card0"), (backup, "card1")],
            &[
                "link add eth0 type bond mode active-backup",
                "link set card0 master eth0",
                "link set card1 master eth0",
            ],
        ),
    };
    node.ip("link delete eth0")?;
    cards.iter().try_for_each(|(card, name)| card.plug_into(node, name))?;
    let mut lines = Vec::from_iter(stacking.iter().map(|line| line.to_string()));
    lines.push("link set eth0 up".into());
    for family in Family::ALL {
        let via = |gateway| in_family(family, gateway);
        lines.push(format!("address add {} dev eth0", Range(Node::A.address(), WIRE.1).cidr(family)));
        lines.push(format!("route add default via {} dev eth0", via(OUTSIDE)));
        lines.push(format!(
            "route add {} via {} dev eth0",
            Node::B.pods().cidr(family),
            via(Node::B.address())
        ));
    }
    node.ip_batch(&lines)?;

    // Everything but node A takes jumbo frames from the start.
    Card::Far.plug_into(wire, "switch")?;
    let mut lines =
        Vec::from(["switch", "outside", "node-b"].map(|port| format!("link set {port} up mtu {JUMBO_MTU}")));
    lines.push(match uplink {
        Uplink::Vlan(_) => "link add tagged link switch up master wire type vlan id 7".into(),
        _ => "link set switch master wire".into(),
    });
    wire.ip_batch(&lines)?;
    for host in [&cluster.outside, cluster.node(Node::B)] {
        host.netns.ip(&format!("link set eth0 mtu {JUMBO_MTU}"))?;
    }
    Ok(cards.iter().map(|card| card.1).collect())
}

fn cluster_ip(node_port: u16) -> Ipv4Addr {
    SERVICES.host((node_port - LOCAL + 10) as u8)
}

fn service((node_port, backend, node): (u16, Ipv4Addr, Node)) -> [Value; 3] {
    let (name, ports) = (format!("port-{node_port}"), Port::tcp(80).to(8080).node_port(node_port).and_udp());
    let slice = |family| {
        objects::slice(&name, family, &ports, [endpoint(in_family(family, backend), Some(node.name()))])
    };
    [objects::service(&name, twins(cluster_ip(node_port)), &ports), slice(Family::V4), slice(Family::V6)]
}
