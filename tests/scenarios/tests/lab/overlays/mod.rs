//! XDP in place of the kernel's tunnels.

mod frames;
mod site;

use std::collections::BTreeSet;
use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::Node;
use tidegate_lab::{
    Cluster, Family, Network, Outcome, SILENCE, TIMEOUT, Transport, Xdp, eventually, output_of,
};
use tidegate_scenarios::Lab;

pub use self::frames::{equal_the_kernels, through_ipip};
use self::site::{FAR_MAC, Site, Tunnel};
use crate::networks::transfer;

/// The packets that node A has forwarded in XDP, and in tc.
fn forwarded(lab: &Lab) -> Result<[u64; 2]> {
    let counts = lab.agent(Node::A).metrics()?.by("path", "tidegate_packets_total")?;
    Ok([counts["xdp"], counts["tc"]])
}

#[test]
fn real_connections_cross_vxlan_in_xdp_both_ways() -> Result<()> {
    let mut lab = Lab::on(Cluster::with_network(Xdp::Native, Network::Vxlan)?)?;
    lab.play(
        "{pods: {far: {node: b}}, services: {remote: {type: NodePort, backends: [far]},
          direct: {type: LoadBalancer, backends: [far], annotations: {tidegate.io/forwarding: dsr}}}}",
    )?;
    let outside = &lab.cluster.outside;
    for family in Family::ALL {
        for (name, each_way) in [("remote@node-a", 2), ("direct@lb", 1)] {
            let target = lab.target(name, 80, family)?;
            transfer(outside, target)?;
            for transport in [Transport::Tcp, Transport::Udp] {
                // Every other second, tc gets a packet for each next hop.
                eventually(|| {
                    let (before, connection) = (forwarded(&lab)?, outside.open(transport, None, target)?);
                    (0..10).try_for_each(|_| connection.ask(TIMEOUT)?.answer().map(drop))?;
                    let [xdp, tc] = forwarded(&lab)?;
                    let (xdp, tc) = (xdp - before[0], tc - before[1]);
                    ensure!(
                        xdp >= 10 * each_way && tc == 0,
                        "{name}, {transport:?}: {xdp} in XDP, {tc} in tc"
                    );
                    Ok(())
                })?;
            }
        }
    }
    let status = output_of(lab.agent(Node::A).command("status").args(["-o", "json"]))?;
    let status: serde_json::Value = serde_json::from_str(&status)?;
    assert_eq!(status["paths"][0]["xdpTo"], serde_json::json!(["eth0", "overlay"]), "{status}");
    Ok(())
}

#[test]
fn xdp_follows_the_fdb_and_leaves_the_rest_to_the_kernel() -> Result<()> {
    let site = Site::new(&[Tunnel::vxlan("nolearning"), Tunnel::vxlan("nolearning gbp")])?;
    let (outside, node) = (&site.lab.cluster.outside, &site.lab.cluster.node(Node::A).netns);
    let connections =
        [0, 1].map(|number| outside.open(Transport::Udp, None, site.frontend(number, Family::V4)));
    let [plain, extended] = connections.each_ref().map(|it| it.as_ref().expect("a socket can be made"));
    // Whether five exchanges are answered, and how many of their packets XDP forwards.
    let expect = |connection: &tidegate_lab::Connection, wanted: (bool, u64)| {
        eventually(|| {
            let before = forwarded(&site.lab)?[0];
            let is_answered = (0..5).all(|_| connection.ask(SILENCE).is_ok_and(|it| it.answer().is_ok()));
            let found = (is_answered, forwarded(&site.lab)?[0] - before);
            ensure!(found == wanted, "{found:?}, and not {wanted:?}");
            Ok(())
        })
    };
    let fdb = |verb: &str, rest: String| {
        output_of(
            node.command("bridge")
                .args(format!("fdb {verb} {FAR_MAC} dev tunnel0 {rest}").split_whitespace()),
        )
    };
    expect(plain, (true, 10))?;
    expect(extended, (true, 0))?;
    fdb("replace", format!("dst {}", outside.address))?;
    expect(plain, (false, 1))?;
    fdb("delete", String::new())?;
    expect(plain, (false, 0))?;
    // The replies still have the device's own VNI.
    site.lab
        .cluster
        .node(Node::B)
        .netns
        .ip("link add other up address 02:00:00:00:0b:0b type vxlan id 77 dstport 8472 nolearning")?;
    fdb("add", format!("dst {} vni 77", Node::B.address()))?;
    expect(plain, (true, 5))?;
    fdb("replace", format!("dst {}", Node::B.address()))?;
    expect(plain, (true, 10))?;

    let policy = format!("xfrm policy add dst {} dir out action block", Node::B.address());
    node.ip(&policy)?;
    expect(plain, (false, 0))
}

#[test]
fn the_stack_fragments_the_datagrams_of_a_direct_flow_that_the_tunnel_is_too_narrow_for() -> Result<()> {
    let mut lab = Lab::on(Cluster::with_network(Xdp::Native, Network::Vxlan)?)?;
    lab.play("{pods: {far: {node: b}}, services: {remote: {type: LoadBalancer, ports: ['90:9000/udp'], backends: [far]}}}")?;
    let (outside, far) = (&lab.cluster.outside, lab.host("far")?);
    // Its datagrams then lack DF.
    outside.netns.sysctl("net.ipv4.ip_no_pmtu_disc", "1")?;
    let server = far.netns.run(|| UdpSocket::bind((far.address, 9000)))?;
    let client = outside.netns.run(|| UdpSocket::bind((outside.address, 0)))?;
    [&server, &client].into_iter().try_for_each(|it| it.set_read_timeout(Some(TIMEOUT)))?;
    client.connect(lab.target("remote@lb", 90, Family::V4)?)?;
    let (mut buffer, mut peers) = ([0; 8192], BTreeSet::new());
    for length in [5000, 100, 1422, 1423, 1472, 1473, 100, 100] {
        client.send(&vec![7; length])?;
        let (received, peer) = server.recv_from(&mut buffer).with_context(|| format!("{length} bytes"))?;
        server.send_to(&buffer[..received], peer)?;
        assert_eq!(client.recv(&mut buffer).with_context(|| format!("{length} bytes back"))?, length);
        peers.insert(peer);
    }
    ensure!(peers.len() == 1 && forwarded(&lab)?[0] > 0, "{peers:?}");
    Ok(())
}

#[test]
fn the_firewall_judges_who_may_start_a_connection_through_a_tunnel() -> Result<()> {
    let site = Site::new(&[Tunnel::vxlan("nolearning")])?;
    let [node, far] = Node::ALL.map(|it| site.lab.cluster.node(it));
    // Node B's request comes out of the tunnel, and goes back into it.
    let frontend = (site::address(0, Node::A, 1), site.frontend(0, Family::V4).port()).into();
    let ask = |wait| far.open(Transport::Udp, None, frontend)?.ask(wait);
    eventually(|| ask(SILENCE)?.answer())?;
    output_of(node.netns.command("iptables").args("-A INPUT -p udp --dport 8472 -j DROP".split(' ')))?;
    let before = forwarded(&site.lab)?;
    assert_eq!((ask(SILENCE)?, forwarded(&site.lab)?), (Outcome::Silence, before));
    Ok(())
}

#[test]
fn without_an_agent_the_kernels_fdb_takes_over() -> Result<()> {
    let mut site = Site::new(&[Tunnel::vxlan("nolearning")])?;
    let node = site.lab.cluster.node(Node::A).netns.clone();
    let connection = site.lab.cluster.outside.open(Transport::Udp, None, site.frontend(0, Family::V4))?;
    let set_end = |end| {
        output_of(
            node.command("bridge").args(format!("fdb replace {FAR_MAC} dev tunnel0 dst {end}").split(' ')),
        )
    };
    set_end(site.lab.cluster.outside.address)?;
    eventually(|| {
        let before = forwarded(&site.lab)?[0];
        ensure!(connection.ask(SILENCE)? == Outcome::Silence && forwarded(&site.lab)?[0] > before);
        Ok(())
    })?;
    site.lab.agents[Node::A as usize].kill();
    set_end(Node::B.address())?;
    eventually(|| (0..5).try_for_each(|_| connection.ask(SILENCE)?.answer().map(drop)))
}
