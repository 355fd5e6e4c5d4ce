//! `status`, the metric and `explain` name a pod whose policy is not in force.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::address::{Node, SERVICES};
use tidegate_lab::objects::{self, Port, endpoint};
use tidegate_lab::{Family, UPLINK, eventually, output_of, quiet_namespace};

use super::node::{TestNode, Wiring, pod};

impl TestNode {
    /// The metric goes first, since `status` would bring it up to date.
    fn wait_for_metric(&self, pods: u64) -> Result<()> {
        eventually(|| {
            let counted = self.agent.metrics()?.sum("tidegate_unenforced_pods")?;
            ensure!(counted == pods, "{counted} pods are counted");
            Ok(())
        })
    }

    /// Each pod comes with a part of its reason.
    fn ensure_named(&self, expected: &[(&str, &str)]) -> Result<()> {
        let status = self.status()?;
        let named = status["unenforcedPods"].as_array().context("the list is missing")?;
        let fits = |(found, (pod, reason)): (&Value, &(&str, &str))| {
            found["pod"] == format!("default/{pod}") && found["reason"].to_string().contains(reason)
        };
        ensure!(named.len() == expected.len() && named.iter().zip(expected).all(fits), "{named:?}");
        self.wait_for_metric(expected.len() as u64)
    }

    /// Whether `explain` says that kernel and model agree.
    fn agrees(&self, from: &str, to: &str) -> Result<Option<bool>> {
        let question = ["--from", from, "--to", to, "--port", "80/UDP", "-o", "json"];
        let output = self.agent.command("explain").args(question).output()?;
        let answer: Value = serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
        Ok(answer["kernel"]["agrees"].as_bool())
    }
}

#[test]
fn a_pod_on_a_macvlan_is_named_while_a_policy_selects_it() -> Result<()> {
    let mut node = TestNode::start()?;
    let client = node.add_pod(10, 100, Wiring::Routed, "free")?;
    let (netns, address) = (quiet_namespace(false)?, Node::A.pods().host(11));
    node.netns().ip(&format!("link add net1 link {UPLINK} netns {} type macvlan", netns.path().display()))?;
    netns.ip_batch(&["link set net1 up".into(), format!("address add {address}/32 dev net1")])?;
    node.objects.insert("direct".into(), pod("direct", Node::A, address, "guarded"));
    node.objects.insert("remote".into(), pod("remote", Node::B, Node::B.pods().host(11), "guarded"));
    node.publish()?;

    node.wait_for_metric(1)?;
    node.ensure_named(&[("direct", "no veth")])?;
    assert!(output_of(&mut node.agent.command("status"))?.contains("Pod default/direct is not in force"));
    let from = format!("default/{}", client.name);
    assert_eq!(node.agrees(&from, "default/direct")?, Some(false));
    assert_eq!(node.agrees(&from, "default/remote")?, Some(true));

    node.objects.remove("guard");
    node.publish()?;
    node.wait_for_metric(0)?;
    assert_eq!(node.agrees(&from, "default/direct")?, None);
    Ok(())
}

#[test]
fn a_hook_that_is_missing_or_not_first_and_a_failing_write_are_named() -> Result<()> {
    let mut node = TestNode::start()?;
    let (first, second) = (
        node.add_pod(10, 100, Wiring::Routed, "guarded")?,
        node.add_pod(11, 101, Wiring::Routed, "guarded")?,
    );
    let ports = [Port::udp(80)];
    let service = objects::service("web", [SERVICES.host(10)], &ports);
    let slice = objects::slice("web", Family::V4, &ports, [endpoint(second.address, Some(Node::A.name()))]);
    node.objects.extend([("service".into(), service), ("slice".into(), slice)]);
    node.catch_up()?;
    let outside = node.cluster.outside.address.to_string();
    let answers = |node: &TestNode| {
        anyhow::Ok([node.agrees(&outside, "default/pod-10")?, node.agrees(&outside, "10.96.0.10")?])
    };
    node.ensure_named(&[])?;
    assert_eq!(answers(&node)?, [Some(true); 2]);

    let uplink = node.netns().run(|| nix::net::if_::if_nametoindex(UPLINK))?;
    for hook in [format!("{}-egress", first.index), format!("{uplink}-ingress")] {
        let mut detach = Command::new("bpftool");
        detach
            .args(["--nomount", "link", "detach", "pinned"])
            .arg(node.agent.pin_dir.join("links").join(hook));
        output_of(&mut detach)?;
    }
    ensure!(node.is_open(&first)?, "the hook is still there");
    node.ensure_named(&[("pod-10", "a hook is missing")])?;
    assert_eq!(answers(&node)?, [Some(false); 2]);
    node.restart()?;
    node.ensure_isolated(&first)?;
    node.ensure_named(&[])?;

    // Tidegate's own programs will do for another owner's.
    let empty = node.cluster.folder().join("empty");
    fs::create_dir(&empty)?;
    let other = |node: &TestNode, subcommand| {
        let mut command = node.netns().command(&node.agent.binary);
        command.arg(subcommand).arg("--pin-dir").arg(node.agent.pin_dir.with_file_name("other"));
        command.arg("--state-dir").arg(node.cluster.folder().join("other"));
        command
    };
    output_of(
        other(&node, "apply").args(["--node-name", "other", "--xdp", "off", "--manifests"]).arg(empty),
    )?;
    node.ensure_named(&[("pod-10", "runs before"), ("pod-11", "runs before")])?;
    output_of(&mut other(&node, "cleanup"))?;
    node.ensure_named(&[])?;

    let mut freeze = Command::new("bpftool");
    output_of(
        freeze.args(["--nomount", "map", "freeze", "pinned"]).arg(node.agent.pin_dir.join("policy_rules")),
    )?;
    node.objects.get_mut("guard").context("it has a policy")?["spec"]["ingress"][0]["ports"][0]["port"] =
        82.into();
    node.publish()?;
    node.wait_for_metric(2)?;
    node.ensure_named(&[("pod-10", "cannot be written"), ("pod-11", "cannot be written")])
}
