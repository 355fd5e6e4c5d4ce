//! Connections between pods skip the stack, and are otherwise as before.

use std::io::IoSliceMut;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Netns, Network, Outcome, TIMEOUT, Transport, UPLINK};
use tidegate_packets::craft;
use tidegate_scenarios::{Lab, Traffic};

use super::{close_stacks, lab_on, restart, routed_packets};

const ALLOWED: [&str; 5] = [
    "client -> near:8080",
    "client -> far:8080",
    "client -> local:80",
    "client -> remote:80",
    "far -> local:80",
];
const POLICY: &str = "
policies:
  web: {podSelector: {matchLabels: {app: web}}, ingress: [from: [podSelector: {matchExpressions: [{key: name, operator: NotIn, values: [stranger]}]}]]}
";

fn they_skip_the_stack(network: Network) -> Result<()> {
    let mut lab = lab_on(network)?;
    let before = ttls(&lab)?;
    restart(&mut lab, &["--host-routing"])?;
    lab.play(POLICY)?;
    close_stacks(&lab, "-I")?;
    lab.expect(&[
        "client -> near:8080 = near from client",
        "client -> far:8080 = far from client",
        "client -> local:80 on first = near from client",
        "client -> remote:80 on second = far from client",
        "far -> local:80 = near from far",
        "stranger -> local:80 = dropped",
        "stranger -> remote:80 = dropped",
    ])?;
    assert_eq!(ttls(&lab)?, before);
    let mut data = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);
    for (family, line) in Family::ALL.into_iter().flat_map(|family| ALLOWED.map(|line| (family, line))) {
        let (client, target) = lab.path(line, family)?;
        let echoed = lab.host(client)?.open(Transport::Tcp, None, target)?.echo(&data).context(line)?;
        ensure!(echoed == data, "{line}: the data changed");
    }
    // netfilter would call these errors invalid. Nothing listens there.
    for (family, line) in Family::ALL.into_iter().flat_map(|it| [(it, "local"), (it, "remote")]) {
        let outcome = lab.host("client")?.ask(Transport::Udp, lab.target(line, 90, family)?, TIMEOUT)?;
        assert_eq!(outcome, Outcome::Refused, "{line} in {family:?}");
    }

    close_stacks(&lab, "-D")?;
    lab.play("policies: {web: {podSelector: {matchLabels: {app: web}}}}")?;
    lab.expect(&["client -> local:80 on first = dropped", "client -> remote:80 on second = dropped"])?;
    ensure!(routed_packets(&lab, Node::A)? > 100 && routed_packets(&lab, Node::B)? > 100);
    Ok(())
}

/// Of a flow's first datagram and of its third, as each backend gets them.
fn ttls(lab: &Lab) -> Result<Vec<i32>> {
    let (client, mut found) = (lab.host("client")?, Vec::new());
    for name in ["near", "far"] {
        let address = SocketAddr::from((lab.host(name)?.address, 9001));
        let server = lab.host(name)?.netns.run(|| UdpSocket::bind(address))?;
        server.set_read_timeout(Some(TIMEOUT))?;
        setsockopt(&server, sockopt::Ipv4RecvTtl, &true)?;
        let socket = client.netns.run(|| UdpSocket::bind((client.address, 0)))?;
        for _ in 0..3 {
            socket.send_to(b"?", address)?;
            let (mut byte, mut control) = ([0], nix::cmsg_space!(i32));
            let mut parts = [IoSliceMut::new(&mut byte)];
            let message =
                recvmsg::<()>(server.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
            let Some(ControlMessageOwned::Ipv4Ttl(ttl)) = message.cmsgs()?.next() else {
                anyhow::bail!("no TTL")
            };
            found.push(ttl);
        }
    }
    Ok(found)
}

#[test]
fn on_routed_veths() -> Result<()> {
    they_skip_the_stack(Network::Routed)
}

#[test]
fn on_a_bridge_and_through_vxlan() -> Result<()> {
    they_skip_the_stack(Network::Vxlan)
}

#[test]
fn through_a_tunnel_without_ethernet() -> Result<()> {
    they_skip_the_stack(Network::Tun)
}

#[test]
fn a_refusal_by_policy_reaches_its_client() -> Result<()> {
    let mut lab = lab_on(Network::Vxlan)?;
    restart(&mut lab, &["--host-routing", "--policy-reject"])?;
    lab.change(POLICY)?;
    for (family, target) in Family::ALL.into_iter().flat_map(|it| [(it, "local"), (it, "remote")]) {
        for transport in [Transport::Tcp, Transport::Udp] {
            tidegate_lab::eventually(|| {
                let outcome =
                    lab.host("stranger")?.ask(transport, lab.target(target, 80, family)?, TIMEOUT)?;
                ensure!(outcome == Outcome::Refused, "{target}, {transport:?}, {family:?}: {outcome:?}");
                Ok(())
            })?;
        }
    }
    ensure!(routed_packets(&lab, Node::B)? >= 8);
    Ok(())
}

#[test]
fn turning_it_on_and_off_cuts_no_connection() -> Result<()> {
    let mut lab = lab_on(Network::Vxlan)?;
    lab.play(POLICY)?;
    // netfilter must not pick up a connection that it has not seen begin.
    for node in Node::ALL {
        lab.cluster.node(node).netns.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0")?;
    }
    let mut kept = Vec::new();
    let traffic = Traffic::start(&lab, &ALLOWED, &["stranger -> local:80", "stranger -> remote:80"])?;
    for (turn, flags) in [&[][..], &["--host-routing"], &[], &["--host-routing"], &[]].into_iter().enumerate()
    {
        if turn > 0 {
            restart(&mut lab, flags)?;
        }
        let backend =
            |line: &str| if line.contains("far:") || line.contains("remote") { "far" } else { "near" };
        kept.extend(ALLOWED.map(|line| {
            format!("{line}/tcp on kept-{turn}-{} = {}", line.replace([' ', '>', ':'], ""), backend(line))
        }));
        lab.expect(&Vec::from_iter(kept.iter().map(String::as_str)))?;
        traffic.whole_round();
    }
    traffic.finish()?;

    let before = routed_packets(&lab, Node::A)?;
    ensure!(before > 0);
    close_stacks(&lab, "-I")?;
    lab.expect(&["client -> local:80 = ignored", "client -> remote:80 = ignored"])
}

#[test]
fn fragments_follow_their_connection() -> Result<()> {
    let mut lab = lab_on(Network::Vxlan)?;
    restart(&mut lab, &["--host-routing"])?;
    close_stacks(&lab, "-I")?;
    for (service, backend) in [("local", "near"), ("remote", "far")] {
        for family in Family::ALL {
            let (client, target) = (lab.host("client")?, lab.target(service, 90, family)?);
            crate::networks::exchange_datagram(client, target, lab.host(backend)?).context(service)?;
        }
    }
    Ok(())
}

#[test]
fn neither_a_vlan_tag_nor_a_local_source_from_the_wire_is_host_routed() -> Result<()> {
    let mut lab = lab_on(Network::Routed)?;
    restart(&mut lab, &["--host-routing"])?;
    let (client, node) = (lab.host("client")?, &lab.cluster.node(Node::A).netns);
    let (veth, outside) = (lab.hosts().pod("client")?.veth.clone(), &lab.cluster.outside.netns);
    // Returns how many packets node A host-routes. The hooks have run by the time that a veth's `send` returns.
    let send = |from: &Netns, to: &str, tag: &[u8], backend: &str| {
        let ends = [(client.address, 40_000), (lab.host(backend)?.address, 9001)].map(SocketAddr::from);
        let (frame, before) = (craft::udp(ends[0], ends[1], 1).frame(), routed_packets(&lab, Node::A)?);
        let mac = node.link_address(to)?.addr().context("no MAC address")?;
        from.packet_socket(UPLINK)?.send(&[&mac, &frame[6..12], tag, &frame[12..]].concat())?;
        anyhow::Ok(routed_packets(&lab, Node::A)? - before)
    };
    let listen =
        |name| lab.host(name).and_then(|it| Ok(it.netns.run(|| UdpSocket::bind((it.address, 9001)))?));
    let _servers = [listen("near")?, listen("far")?];
    const TAG: &[u8] = &[0x81, 0, 0, 100];
    assert_eq!(send(&client.netns, &veth, &[], "far")?, 1);
    assert_eq!(send(&client.netns, &veth, TAG, "far")?, 0);
    assert_eq!(send(&client.netns, &veth, &[], "near")?, 1);
    assert_eq!(send(outside, UPLINK, &[], "near")?, 0);
    Ok(())
}
