//! What still takes the stack, and what `status` and `doctor` say of the node's rules.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::address::{Node, PODS, WIRE};
use tidegate_lab::{Family, Network, TIMEOUT, Transport, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{close_stacks, iptables, lab_on, restart, routed_packets};

fn routed_lab(flags: &[&str]) -> Result<Lab> {
    let mut lab = lab_on(Network::Routed)?;
    restart(&mut lab, &[&["--host-routing"], flags].concat())?;
    Ok(lab)
}

#[test]
fn masquerade_host_ports_and_other_translations_work_as_before() -> Result<()> {
    let mut lab = routed_lab(&[])?;
    lab.hosts().pod("near")?.map_host_port(9080, 8080)?;
    let (node, far, elsewhere) =
        (lab.cluster.node(Node::A).netns.clone(), lab.host("far")?.address, WIRE.host(77));
    output_of(
        node.command("iptables")
            .args(format!("-t nat -A PREROUTING -d {elsewhere} -j DNAT --to {far}").split(' ')),
    )?;
    let before = routed_packets(&lab, Node::A)?;
    lab.expect(&["client -> outside:80 = outside from node-a", "outside -> local@node-a:80 = near"])?;
    for transport in [Transport::Tcp, Transport::Udp] {
        for (client, target, server) in [
            ("client", (Node::A.address(), 9080), "near"),
            ("far", (Node::A.address(), 9080), "near"),
            ("client", (elsewhere, 80), "far"),
        ] {
            let connection = lab.host(client)?.open(transport, None, target.into())?;
            for _ in 0..3 {
                assert_eq!(connection.ask(TIMEOUT)?.answer().context(client)?.server, server);
            }
        }
    }
    assert_eq!(routed_packets(&lab, Node::A)?, before);
    Ok(())
}

#[test]
fn a_shaped_pods_connections_take_the_stack() -> Result<()> {
    let mut lab = routed_lab(&[])?;
    close_stacks(&lab, "-I")?;
    let (node, veth) = (lab.cluster.node(Node::A).netns.clone(), lab.hosts().pod("near")?.veth.clone());
    let tc = |line: String| output_of(node.command("tc").args(line.split(' ')));
    let [skips, takes] = ["near", "ignored"].map(|result| {
        ["client -> near:80", "far -> local:80", "near -> client:80"].map(|it| {
            format!(
                "{it}/udp in 4 = {}",
                if result == "near" && it.starts_with("near") { "client" } else { result }
            )
        })
    });
    let expect =
        |lab: &mut Lab, lines: &[String; 3]| eventually(|| lab.expect(&lines.each_ref().map(String::as_str)));
    expect(&mut lab, &skips)?;
    tc(format!("qdisc add dev {veth} root tbf rate 100mbit burst 1mbit latency 25ms"))?;
    expect(&mut lab, &takes)?;
    tc(format!("qdisc delete dev {veth} root"))?;
    expect(&mut lab, &skips)?;
    lab.hosts().pod("near")?.limit_egress(100_000_000)?;
    expect(&mut lab, &takes)?;
    lab.expect(&["client -> far:80 = far"])
}

#[test]
fn packets_that_are_too_big_for_their_way_get_through() -> Result<()> {
    let lab = routed_lab(&[])?;
    let (client, far) = (lab.host("client")?, lab.host("far")?);
    let (node, pods) = (&lab.cluster.node(Node::A).netns, Node::B.pods());
    for family in Family::ALL {
        let gateway = lab.cluster.node(Node::B).ip(family);
        node.ip(&format!("route replace {} via {gateway} mtu lock 1300", pods.cidr(family)))?;
        let (data, target) = (vec![7; 1 << 18], lab.target("remote", 80, family)?);
        ensure!(client.open(Transport::Tcp, None, target)?.echo(&data)? == data, "the data changed");

        let server = far.netns.run(|| UdpSocket::bind((far.ip(family), 9000)))?;
        let socket = client.netns.run(|| UdpSocket::bind((client.ip(family), 0)))?;
        [&server, &socket].into_iter().try_for_each(|it| it.set_read_timeout(Some(TIMEOUT)))?;
        socket.connect(lab.target("remote", 90, family)?)?;
        for length in [100, 5000, 100, 1400, 100] {
            let mut buffer = [0; 8192];
            socket.send(&data[..length])?;
            let (received, peer) =
                server.recv_from(&mut buffer).with_context(|| format!("{length} bytes"))?;
            server.send_to(&buffer[..received], peer)?;
            assert_eq!(socket.recv(&mut buffer).with_context(|| format!("{length} bytes back"))?, length);
        }
    }
    Ok(())
}

#[test]
fn another_policy_agent_keeps_every_connection() -> Result<()> {
    let mut lab = routed_lab(&["--check-period=1s"])?;
    let node = lab.cluster.node(Node::A).netns.clone();
    for rule in ["-N cali-FORWARD", "-I FORWARD -j cali-FORWARD", "-A cali-FORWARD -p tcp --dport 81 -j DROP"]
    {
        iptables(&node, rule)?;
    }
    eventually(|| {
        let status = output_of(&mut lab.agent(Node::A).command("status"))?;
        ensure!(
            status.contains("--host-routing leaves every connection to netfilter, since Calico"),
            "{status}"
        );
        Ok(())
    })?;
    lab.expect(&[
        "client -> near:81/tcp = ignored",
        "far -> near:81/tcp = ignored",
        "client -> far:80 = far",
    ])?;
    ensure!(finding(&lab, &[])?.starts_with("warn: no connection skips the stack, since Calico"));
    Ok(())
}

/// What `doctor` says on node A.
fn finding(lab: &Lab, flags: &[&str]) -> Result<String> {
    let mut doctor = lab.agent(Node::A).command("doctor");
    let output = doctor
        .args(["-o", "json", "--host-routing", "--cluster-cidr", &PODS.dual_stack()])
        .args(flags)
        .output()?;
    let report: Value = serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
    let check = report["checks"].as_array().into_iter().flatten().find(|it| it["check"] == "host-routing");
    let text = |field: &str| check.and_then(|it| it[field].as_str()).context("the check is missing");
    Ok(format!("{}: {}", text("result")?, text("detail")?))
}

#[test]
fn doctor_names_the_rules_that_would_be_skipped() -> Result<()> {
    let mut lab = Lab::with_manifests(tidegate_lab::Xdp::Auto)?;
    lab.play(super::WORLD)?;
    let node = lab.cluster.node(Node::A).netns.clone();
    for rule in
        ["-N unused", "-A unused -j DROP", "-A INPUT -p tcp --dport 23 -j DROP", "-A FORWARD -j ACCEPT"]
    {
        iptables(&node, rule)?;
    }
    let harmless = "add table inet own; add chain inet own inner; add rule inet own inner tcp dport 25 drop; \
                    add chain inet own forward { type filter hook forward priority 0; }";
    output_of(node.command("nft").arg(harmless))?;
    assert_eq!(finding(&lab, &[])?, "ok: no rule was found that connections between pods depend on");

    for rule in [
        "-N mail",
        "-A mail -p tcp --dport 25 -j REJECT",
        "-I FORWARD -j mail",
        "-t nat -A POSTROUTING -j MASQUERADE",
    ] {
        iptables(&node, rule)?;
    }
    output_of(node.command("nft").arg("add rule inet own forward jump inner"))?;
    lab.expect(&["client -> far:80 = far from node-a"])?;
    iptables(&node, "-t raw -A PREROUTING -p tcp --dport 26 -j DROP")?;
    iptables(&node, "-t mangle -P FORWARD DROP")?;
    let by_map = "add chain inet own last { type filter hook postrouting priority 0; }; add rule inet own last tcp dport vmap { 27 : drop }";
    output_of(node.command("nft").arg(by_map))?;
    let found = finding(&lab, &["--policy-mark-bits=0x1,0x2"])?;
    for part in [
        "warn: ",
        "filters in mail of",
        "filters in inner, last of nftables table inet own",
        "filters in PREROUTING of",
        "filters in FORWARD of",
        "masquerades",
        "mark-bits",
    ] {
        assert!(found.contains(part) && !found.contains("unused"), "no `{part}` in: {found}");
    }
    Ok(())
}

#[test]
fn a_pod_that_takes_an_address_while_no_agent_runs_is_reached() -> Result<()> {
    let mut lab = lab_on(Network::Vxlan)?;
    let address = Node::A.pods().host(99);
    let first = lab.cluster.add_pod("first", Node::A, address)?;
    restart(&mut lab, &["--host-routing"])?;
    let answers = |lab: &Lab, server: &str| {
        ["client", "far"].into_iter().try_for_each(|client| {
            let answer = lab.host(client)?.ask(Transport::Tcp, (address, 80).into(), TIMEOUT)?.answer();
            ensure!(answer.context(client)?.server == server);
            Ok(())
        })
    };
    answers(&lab, "first")?;
    ensure!(routed_packets(&lab, Node::A)? > 0);
    lab.agents[Node::A as usize].kill();
    drop(first);
    let _second = lab.cluster.add_pod("second", Node::A, address)?;
    // With or without Tidegate, ARP would take many seconds to notice.
    [lab.host("client")?, lab.cluster.node(Node::A)]
        .iter()
        .try_for_each(|it| it.netns.ip("neighbour flush all").map(drop))?;
    answers(&lab, "second")
}

#[test]
fn a_pod_cannot_draw_anothers_traffic_by_claiming_its_address() -> Result<()> {
    let mut lab = lab_on(Network::Vxlan)?;
    let far = lab.host("far")?.address;
    lab.host("stranger")?.netns.ip(&format!("address add {far} dev eth0"))?;
    restart(&mut lab, &["--host-routing"])?;
    close_stacks(&lab, "-I")?;
    lab.expect(&["client -> far:80 = far", "client -> remote:80 = far", "far -> client:80 = client"])
}

#[test]
fn routing_rules_decide_between_local_pods_too() -> Result<()> {
    let mut lab = routed_lab(&[])?;
    let near = lab.host("near")?.address;
    lab.cluster.node(Node::A).netns.ip(&format!("rule add to {near} blackhole"))?;
    lab.expect(&[
        "client -> near:80 in 4 = ignored",
        "far -> near:80 in 4 = ignored",
        "client -> stranger:80 = stranger",
    ])
}

#[test]
fn a_way_in_without_hooks_keeps_every_connection_in_the_stack() -> Result<()> {
    let mut lab = lab_on(Network::Routed)?;
    let node = lab.cluster.node(Node::A).netns.clone();
    node.ip("link add side link eth0 up type macvlan")?;
    node.ip("address add 192.168.101.1/24 dev side")?;
    restart(&mut lab, &["--host-routing", "--uplink=eth0"])?;
    lab.expect(&["client -> remote:80 = far", "client -> local:80 = near"])?;
    let status = output_of(&mut lab.agent(Node::A).command("status"))?;
    ensure!(status.contains("replies may arrive on side") && routed_packets(&lab, Node::A)? == 0, "{status}");
    Ok(())
}
