//! The real `bandwidth` plugin limits a pod's egress. On Linux 6.1 it wants the qdisc that our hooks are on.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self, Edit, manifest};
use tidegate_lab::{Outcome, SILENCE, TIMEOUT, Transport, Xdp, eventually};

use super::card::statistic;
use super::node::{TestNode, Uplink, find};

const BYTES: usize = 100_000;

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn a_pod_with_an_egress_limit_starts_and_is_shaped_and_isolated() -> Result<()> {
    let mut node = TestNode::new(Uplink::Veth)?;
    let (file, address) = (node.cluster.folder().join("services.yaml"), Node::A.pods().host(20));
    let (services, draft) = (fs::read_to_string(&file)?, file.with_extension("draft"));
    let publish = |address: Option<Ipv4Addr>| {
        let pod = objects::pod("limited", address)
            .on_node(Node::A.name())
            .annotation("kubernetes.io/egress-bandwidth", "100M");
        let rules = json!([{"ports": [{"protocol": "TCP", "port": 80}]}]);
        let policy = objects::policy("guard", json!({"ingress": rules, "egress": rules}));
        fs::write(&draft, services.clone() + &manifest([pod, policy]))?;
        fs::rename(&draft, &file)
    };
    publish(None)?;
    node.start(Xdp::Auto)?;

    let pod = node.cluster.add_pod("limited", Node::A, address)?;
    eventually(|| find(&node.status()?["interfaces"], "name", &pod.veth).map(drop))?;
    pod.limit_egress(100_000_000).context("the pod cannot start")?;
    publish(Some(address))?;

    let shaper = node.run("ip -brief link show type ifb | grep -o '^bwp[0-9a-f]*'")?;
    let check = |node: &TestNode| {
        let outside = &node.cluster.outside;
        for (from, to) in [(&*pod, outside), (outside, &*pod)] {
            eventually(|| {
                from.ask(Transport::Tcp, (to.address, 80).into(), TIMEOUT)?.answer()?;
                let denied = from.ask(Transport::Udp, (to.address, 80).into(), 3 * SILENCE)?;
                ensure!(denied == Outcome::Silence, "{} reaches {}", from.name, to.name);
                Ok(())
            })?;
        }
        let shaped = || statistic(node.netns(), shaper.trim(), "rx", "bytes");
        let before = shaped()?;
        pod.open(Transport::Tcp, None, (outside.address, 80).into())?.echo(&[0; BYTES])?;
        ensure!(shaped()? - before > BYTES as u64, "the pod's traffic passes the shaper by");
        let status = node.status()?;
        ensure!(status["unenforcedPods"] == json!([]) && status["problems"] == json!([]), "{status}");
        Ok(())
    };
    check(&node)?;

    node.clean_up()?;
    node.start(Xdp::Auto)?;
    check(&node).context("as a pod that is older than the agent")
}
