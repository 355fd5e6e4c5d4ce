//! A packet that skips the stack goes where the stack would have sent it.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{LOAD_BALANCERS, Node, OUTSIDE, Range, WIRE, in_family};
use tidegate_lab::{
    Cable, Family, Host, Neighbour, Network, SILENCE, TIMEOUT, Transport, UPLINK, Xdp, eventually, output_of,
};
use tidegate_scenarios::Lab;

use super::{SIDE_LINK, add_default_route, in_both_families, service_at, web_lab};

/// On the wire, and on the side link too.
const TWIN: Range = Range(WIRE.host(77), 32);

/// A Service whose backend's address two hosts have: `plain`, by the main table, and `ruled`, by table 7.
fn lab_with_twins() -> Result<(Lab, Neighbour, [Host; 2])> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let node = &lab.cluster.node(Node::A).netns;
    node.sysctl("net.ipv4.conf.all.rp_filter", "0")?;
    output_of(node.command("ip6tables").args(["-t", "mangle", "-F"]))?;
    let side = Neighbour::new(node, "eth1", Cable::Veth, SIDE_LINK)?;
    add_default_route(node)?;
    lab.agent(Node::A).wait_for_uplink("eth1")?;
    in_both_families(node, |family| {
        format!("route add {} via {} table 7", TWIN.cidr(family), in_family(family, SIDE_LINK.host(2)))
    })?;
    in_both_families(node, |family| {
        format!("route add {} via {}", TWIN.cidr(family), in_family(family, OUTSIDE))
    })?;
    let twins = [lab.cluster.add_outside_host("plain", TWIN.0)?, side.add_address("ruled", TWIN.0)?];
    lab.save("twins.yaml", &service_at(LOAD_BALANCERS.host(99), 80, TWIN.0))?;
    Ok((lab, side, twins))
}

fn twins_frontend(family: Family) -> SocketAddr {
    SocketAddr::new(in_family(family, LOAD_BALANCERS.host(99)), 80)
}

fn wait_for_answers(client: &Host, server: &str) -> Result<()> {
    for family in Family::ALL {
        let ask = |transport, wait| {
            let answer = client.ask(transport, twins_frontend(family), wait)?.answer()?;
            ensure!(answer.server == server, "{} answers {} in {family:?}", answer.server, client.name);
            Ok(())
        };
        eventually(|| ask(Transport::Udp, SILENCE))?;
        ask(Transport::Tcp, TIMEOUT)?;
    }
    Ok(())
}

fn mangle(host: &Host, chain: &str, target: &str) -> Result<()> {
    for program in ["iptables", "ip6tables"] {
        for protocol in ["tcp", "udp"] {
            let rule = format!("-t mangle -A {chain} -p {protocol} --dport 80 -j {target}");
            output_of(host.netns.command(program).args(rule.split(' ')))?;
        }
    }
    Ok(())
}

fn add_rule(lab: &Lab, selector: &str) -> Result<()> {
    let node = &lab.cluster.node(Node::A).netns;
    ["-4", "-6"].iter().try_for_each(|family| {
        node.ip(&format!("{family} rule add priority 500 {selector} lookup 7")).map(drop)
    })
}

#[test]
fn a_rule_that_selects_by_mark_is_followed() -> Result<()> {
    let (lab, _side, _twins) = lab_with_twins()?;
    let (node, outside) = (lab.host("node-a")?, lab.host("outside")?);
    [node, outside].iter().try_for_each(|client| wait_for_answers(client, "plain"))?;

    add_rule(&lab, "fwmark 7")?;
    mangle(node, "PREROUTING", "MARK --set-mark 7")?;
    mangle(node, "OUTPUT", "MARK --set-mark 7")?;
    [node, outside].iter().try_for_each(|client| wait_for_answers(client, "ruled"))?;
    super::transfer(node, twins_frontend(Family::V4))
}

#[test]
fn a_rule_that_selects_by_traffic_class_is_followed() -> Result<()> {
    let (lab, _side, _twins) = lab_with_twins()?;
    add_rule(&lab, "tos 0x10")?;
    for client in [lab.host("node-a")?, lab.host("outside")?] {
        wait_for_answers(client, "plain")?;
        mangle(client, "OUTPUT", "TOS --set-tos 0x10")?;
        wait_for_answers(client, "ruled")?;
    }
    Ok(())
}

/// The client has a link to each card, and takes a reply only on the one that it sends by.
#[test]
fn replies_follow_a_connection_that_moves_to_another_card() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let (node, outside) = (&lab.cluster.node(Node::A).netns, &lab.cluster.outside.netns);
    node.sysctl("net.ipv4.conf.all.rp_filter", "2")?;
    outside.sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    node.ip(&format!("link add eth1 type veth peer name eth1 netns {}", outside.path().display()))?;
    outside.offloads("eth1", "gro on tx off")?;
    for (netns, number) in [(node, 1), (outside, 2)] {
        netns.ip_batch(&[
            "link set eth1 up".into(),
            format!("address add {}/24 dev eth1", SIDE_LINK.host(number)),
        ])?;
    }
    node.ip(&format!("route add default via {} metric 2000", SIDE_LINK.host(2)))?;
    lab.agent(Node::A).wait_for_uplink("eth1")?;
    for netns in [node, outside] {
        netns.sysctl("net.ipv4.conf.all.arp_announce", "2")?;
    }

    let client = lab.cluster.add_outside_host("roaming", "198.51.100.7".parse()?)?;
    let mut connections = Vec::new();
    for service in ["local@lb", "remote@lb"] {
        connections.push((service, client.open(Transport::Tcp, None, lab.target(service, 80, Family::V4)?)?));
    }
    for gateway in [SIDE_LINK.host(1), Node::A.address(), SIDE_LINK.host(1)] {
        outside.ip(&format!("route replace {} via {gateway}", LOAD_BALANCERS.cidr(Family::V4)))?;
        for (service, connection) in &connections {
            connection.ask(TIMEOUT)?.answer().with_context(|| format!("{service} by {gateway}"))?;
        }
    }
    Ok(())
}

#[test]
fn xdp_finds_a_next_hop_whose_mac_address_has_changed_in_silence_with_no_agent() -> Result<()> {
    let mut lab = web_lab(Network::Routed, Xdp::Native)?;
    lab.agents[Node::A as usize].kill();
    next_hop_changes_in_silence(&lab, "500")
}

#[test]
fn the_agent_finds_it_however_long_the_kernel_trusts_a_neighbour() -> Result<()> {
    let mut lab = web_lab(Network::Routed, Xdp::Native)?;
    let agent = &mut lab.agents[Node::A as usize];
    agent.kill();
    agent.flags.push("--check-period=500ms".into());
    agent.start()?;
    agent.wait_ready()?;
    let node = &lab.cluster.node(Node::A).netns;
    let mac = lab.cluster.outside.netns.ip(&format!("-brief link show {UPLINK}"))?;
    let mac = mac.split_whitespace().nth(2).context("no MAC address")?;
    node.ip(&format!("neighbour replace {} lladdr {mac} dev {UPLINK}", lab.cluster.outside.address))?;
    next_hop_changes_in_silence(&lab, "3600000")?;
    let kept = node.ip(&format!("neighbour show {}", lab.cluster.outside.address))?;
    ensure!(kept.contains("PERMANENT"), "{kept}");
    Ok(())
}

fn next_hop_changes_in_silence(lab: &Lab, reachable_ms: &str) -> Result<()> {
    let (node, next_hop) = (&lab.cluster.node(Node::A).netns, &lab.cluster.node(Node::B).netns);
    for family in ["ipv4", "ipv6"] {
        for (timer, value) in [
            ("base_reachable_time_ms", reachable_ms),
            ("delay_first_probe_time", "1"),
            ("retrans_time_ms", "200"),
        ] {
            node.sysctl(&format!("net.{family}.neigh.{UPLINK}.{timer}"), value)?;
        }
    }
    node.ip(&format!("neighbour flush dev {UPLINK}"))?;
    let open =
        |family| lab.cluster.outside.open(Transport::Udp, None, lab.target("remote@node-a", 80, family)?);
    let flows = [open(Family::V4)?, open(Family::V6)?];
    flows.iter().try_for_each(|flow| flow.ask(TIMEOUT)?.answer().map(drop))?;

    // The next hop never asks for the node's address, which would give its own away.
    let mac = node.ip(&format!("-brief link show {UPLINK}"))?;
    let mac = mac.split_whitespace().nth(2).context("no MAC address")?;
    next_hop.ip(&format!("link set {UPLINK} address 02:00:00:00:00:77"))?;
    in_both_families(next_hop, |family| {
        format!("neighbour replace {} lladdr {mac} dev {UPLINK}", in_family(family, Node::A.address()))
    })?;
    flows.iter().try_for_each(|flow| eventually(|| flow.ask(SILENCE)?.answer().map(drop)))
}

/// No key is installed, so the stack sends nothing that a policy covers. Whatever arrives has left in clear.
#[test]
fn nothing_that_an_ipsec_policy_covers_leaves_in_clear() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let (node, far) = (&lab.cluster.node(Node::A).netns, lab.host("far")?);
    let set_policies = |selector: &str, mode: &str| {
        node.ip("xfrm policy flush")?;
        in_both_families(node, |family| {
            let [own, other] = Node::ALL.map(|node| in_family(family, node.address()));
            let template = format!("tmpl src {own} dst {other} proto esp mode {mode}");
            format!("xfrm policy add dst {} {selector} dir out {template}", Node::B.pods().cidr(family))
        })
    };
    let wait_for_status = |text: &str| {
        eventually(|| {
            let status = output_of(&mut lab.agent(Node::A).command("status"))?;
            ensure!(status.contains(text), "{status}");
            Ok(())
        })
    };
    let receivers = Family::ALL.map(|family| far.netns.run(|| UdpSocket::bind((far.ip(family), 9000))));
    let receivers = receivers.into_iter().collect::<Result<Vec<_>, _>>()?;
    let arrivals = || {
        let mut arrived = 0;
        for (family, receiver) in Family::ALL.into_iter().zip(&receivers) {
            receiver.set_read_timeout(Some(SILENCE))?;
            for client in ["node-a", "outside"] {
                // The node may be told that it cannot send.
                let _ = lab.host(client)?.ask(Transport::Udp, lab.target("remote@lb", 90, family)?, SILENCE);
                arrived += usize::from(receiver.recv(&mut [0; 16]).is_ok());
            }
        }
        anyhow::Ok(arrived)
    };
    assert_eq!(arrivals()?, 4);

    set_policies("", "transport")?;
    wait_for_status("IPsec in transport mode covers")?;
    assert_eq!(arrivals()?, 0);
    set_policies("proto udp dport 9000", "tunnel")?;
    wait_for_status("Problems: none")?;
    assert_eq!(arrivals()?, 0);

    // What only an overlay's port needs takes no other traffic through the node's firewall.
    output_of(node.command("iptables").args(["-P", "FORWARD", "DROP"]))?;
    set_policies("proto udp dport 4789", "transport")?;
    eventually(|| (arrivals()? == 4).then_some(()).context("they do not all arrive"))?;
    wait_for_status("Problems: none")
}

#[test]
fn no_reply_leaves_in_clear_whose_service_address_an_ipsec_policy_covers() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let (node, outside) = (&lab.cluster.node(Node::A).netns, lab.host("outside")?);
    for family in Family::ALL {
        let [own, other] = [Node::A.address(), outside.address].map(|it| in_family(family, it));
        let template = format!("tmpl src {own} dst {other} proto esp mode tunnel");
        for service in ["local@lb", "remote@lb"] {
            let target = lab.target(service, 80, family)?;
            outside.ask(Transport::Udp, target, TIMEOUT)?.answer()?;
            node.ip(&format!("xfrm policy add src {} dst {other} dir out {template}", target.ip()))?;
            eventually(|| {
                ensure!(outside.ask(Transport::Udp, target, SILENCE)?.answer().is_err(), "{target} answers");
                Ok(())
            })?;
            node.ip("xfrm policy flush")?;
            eventually(|| outside.ask(Transport::Udp, target, SILENCE)?.answer())?;
        }
    }
    Ok(())
}
