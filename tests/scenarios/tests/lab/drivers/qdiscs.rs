//! Other owners' qdiscs and filters on the uplink. Linux 6.1 makes us share them; with tcx they must not matter.

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::Node;
use tidegate_lab::{Outcome, SILENCE, TIMEOUT, Transport, Xdp, eventually};

use super::card::statistic;
use super::node::{BULK_BYTES, LOCAL, TestNode, Uplink};
use super::paths::is_linux_6_1;

/// They drop UDP to ports 53 and 81, and take all of TCP through a shaper's device.
const FILTERS: &str = "
ip link add shaper up type ifb
tc -batch - <<END
qdisc add dev eth0 ingress
filter add dev eth0 parent ffff: prio 1 protocol ip handle 5: u32 divisor 1
filter add dev eth0 parent ffff: prio 1 protocol ip u32 ht 5: match ip dport 81 0xffff action drop
filter add dev eth0 parent ffff: prio 1 protocol ip u32 match ip protocol 17 0xff link 5:
filter add dev eth0 parent ffff: prio 1 protocol ip u32 match ip protocol 6 0xff action mirred egress redirect dev shaper
filter add dev eth0 parent ffff: prio 3 protocol ip flower ip_proto udp dst_port 53 action drop
filter add dev eth0 parent ffff: prio 7 matchall action police rate 10gbit burst 10m mtu 100k conform-exceed drop/continue
filter add dev eth0 parent ffff: prio 8 protocol ip handle 3 fw action drop
filter add dev eth0 parent ffff: prio 9 protocol arp basic action pass
filter add dev eth0 parent ffff: prio 10 bpf bytecode '1,6 0 0 0'
END";

fn filters_work(node: &TestNode) -> Result<()> {
    let ask =
        |transport, port, wait| node.cluster.outside.ask(transport, (Node::A.address(), port).into(), wait);
    let shaped = || statistic(node.netns(), "shaper", "rx", "packets");
    let before = shaped()?;
    for transport in [Transport::Tcp, Transport::Udp] {
        ask(transport, 80, TIMEOUT)?.answer()?;
    }
    ensure!(shaped()? > before, "nothing was redirected to the shaper");
    for port in [53, 81] {
        ensure!(ask(Transport::Udp, port, SILENCE)? == Outcome::Silence, "port {port} is no longer filtered");
    }
    Ok(())
}

/// Waits until the only problem has this in it, or for `None` until there is none.
fn expect_problem(node: &TestNode, part: Option<&str>) -> Result<()> {
    eventually(|| {
        let status = node.status()?;
        let problems = status["problems"].as_array().context("it lists no problems")?;
        let is_named = part.is_none_or(|part| problems.iter().any(|it| it.to_string().contains(part)));
        ensure!(problems.len() == usize::from(part.is_some()) && is_named, "{problems:?}");
        Ok(())
    })
}

/// Below Linux 6.6 `status` and `doctor` must name it. From then on it is no obstacle.
fn expect_obstacle(node: &TestNode, result: &str, part: &str) -> Result<()> {
    if !is_linux_6_1()? {
        return expect_problem(node, None).and_then(|()| node.services_work());
    }
    expect_problem(node, Some(part))?;
    let check = node.doctor("qdiscs")?;
    ensure!(check["result"] == result && check["detail"].to_string().contains(part), "{check}");
    Ok(())
}

fn services_come_back(node: &TestNode) -> Result<()> {
    let local = (Node::A.address(), LOCAL).into();
    eventually(|| node.cluster.outside.ask(Transport::Tcp, local, SILENCE)?.answer())?;
    expect_problem(node, None)?;
    node.services_work()
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn an_ingress_qdisc_keeps_its_filters_and_is_put_back() -> Result<()> {
    let mut node = TestNode::new(Uplink::Veth)?;
    node.run(FILTERS)?;
    filters_work(&node)?;
    let show = "tc qdisc show dev eth0; tc filter show dev eth0 parent ffff:";
    let before = node.run(show)?;

    if let Some(earlier) = super::node::earlier_binary() {
        node.start_binary(&earlier, Xdp::Auto)?;
    }
    node.start(Xdp::Auto)?;
    expect_problem(&node, None)?;
    node.services_work()?;
    filters_work(&node)?;

    node.clean_up()?;
    // The actions count the trial's copies as users until the kernel has freed those.
    eventually(|| {
        let after = node.run(show)?;
        ensure!(after == before, "before:\n{before}\nafter:\n{after}");
        Ok(())
    })?;
    ensure!(!node.run("ip link show")?.contains("tidegate"), "the trial's device is left");
    filters_work(&node)
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn services_outlast_what_others_do_to_the_qdisc_or_the_obstacle_is_named() -> Result<()> {
    let mut node = TestNode::new(Uplink::Veth)?;
    // It accepts every packet, at our usual priority.
    node.run("tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress prio 2 matchall action pass")?;
    node.start(Xdp::Auto)?;
    services_come_back(&node).context("with a filter at our priority")?;

    node.run("tc qdisc del dev eth0 clsact")?;
    services_come_back(&node).context("after the qdisc was deleted")?;

    // With tcx there is no qdisc of ours to delete.
    let with_qdisc = |kind: &str, filter: &str| {
        let lines = format!(
            "qdisc del dev eth0 parent ffff:fff1\nqdisc add dev eth0 {kind}\nfilter add dev eth0 ingress {filter}"
        );
        node.run(&format!("tc qdisc add dev eth0 clsact || true; tc -batch - <<END\n{lines}\nEND"))
    };
    with_qdisc("clsact", "prio 1 matchall action pass")?;
    expect_obstacle(&node, "warn", "a matchall filter with priority 1 on eth0's ingress")?;
    node.run("tc filter del dev eth0 ingress prio 1")?;
    services_come_back(&node).context("after the first filter was deleted")?;

    node.run("tc filter add dev eth0 ingress prio 1 bpf da bytecode '1,6 0 0 0'")?;
    // Until ours has moved ahead of it, this accepts every packet.
    services_come_back(&node).context("with a BPF filter ahead")?;

    // Any eBPF program will do for another owner's, in a filter that sees no IP.
    let pin = node.agent.pin_dir.with_file_name("foreign");
    let pin = pin.display();
    node.run(&format!(
        "id=$(bpftool --json prog show name to_pod | jq 'last([.] | flatten[]).id'); bpftool --nomount prog pin id $id {pin}"
    ))?;
    with_qdisc("ingress", &format!("prio 5 protocol lldp bpf da object-pinned {pin}"))?;
    expect_obstacle(&node, "fail", "CAP_SYS_ADMIN")?;
    let filters = node.run("tc qdisc show dev eth0; tc filter show dev eth0 ingress")?;
    ensure!(
        filters.contains("qdisc ingress") && filters.contains("pref 5") && !filters.contains("uplink"),
        "{filters}"
    );
    node.run("tc filter del dev eth0 ingress prio 5")?;
    services_come_back(&node).context("after the other program was removed")
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn a_pod_whose_bandwidth_is_limited_is_served_and_shaped() -> Result<()> {
    let mut node = TestNode::new(Uplink::Veth)?;
    let veth = node.near.as_ref().context("there is a pod")?.veth.clone();
    // As the `bandwidth` plugin does.
    node.run(&format!(
        "ip link add shaper up type ifb; tc qdisc add dev {veth} ingress
         tc filter add dev {veth} parent ffff: prio 1 protocol all u32 match u32 0 0 action mirred egress redirect dev shaper"
    ))?;
    node.start(Xdp::Auto)?;
    expect_problem(&node, None)?;
    let before = statistic(node.netns(), "shaper", "rx", "bytes")?;
    node.services_work()?;
    let shaped = statistic(node.netns(), "shaper", "rx", "bytes")? - before;
    ensure!(shaped > BULK_BYTES as u64, "only {shaped} bytes were shaped");
    node.clean_up()?;
    ensure!(node.run(&format!("tc qdisc show dev {veth}"))?.contains("qdisc ingress"));
    Ok(())
}
