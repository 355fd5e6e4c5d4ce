//! The CNI plugin, chained after the real ones, leaves no window at a pod's start.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self, Edit, NO_ADDRESS};
use tidegate_lab::{
    Agent, ApiServer, Cluster, Family, Host, Network, Outcome, Pod, SILENCE, TIMEOUT, Transport, Xdp,
    eventually, output_of, tidegate_binary,
};
use tidegate_scenarios::on_small_node;

const LONG_TIMEOUT_SECONDS: u16 = 60;

/// The plugin at work.
struct Call(Child);

impl Call {
    fn start(command: &str, arguments: &str, config: &str) -> Result<Self> {
        let mut plugin = Command::new(tidegate_binary()?);
        plugin.env("CNI_COMMAND", command).env("CNI_ARGS", arguments);
        let mut child = plugin.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        child.stdin.take().expect("it is piped").write_all(config.as_bytes())?;
        Ok(Self(child))
    }

    /// What it printed, as it succeeded or as it failed.
    fn finish(self) -> Result<Result<Value, Value>> {
        let output = self.0.wait_with_output()?;
        let printed =
            if output.stdout.is_empty() { Value::Null } else { serde_json::from_slice(&output.stdout)? };
        Ok(if output.status.success() { Ok(printed) } else { Err(printed) })
    }
}

/// One node, on which pods labelled `guarded` may use port 80 and no other.
struct Lab {
    agent: Agent,
    api: ApiServer,
    cluster: Cluster,
}

impl Lab {
    fn new(network: Network) -> Result<Self> {
        let cluster = Cluster::with_network(Xdp::Off, network)?;
        let mut api = ApiServer::new(&cluster)?;
        api.start()?;
        let rules = json!([{"ports": [{"protocol": "UDP", "port": 80}]}]);
        let spec = json!({"podSelector": objects::app("guarded"), "ingress": rules, "egress": rules});
        api.create(&[objects::policy("guard", spec)])?;
        let mut agent = on_small_node(Agent::new(&cluster, Node::A, &tidegate_binary()?, api.source()));
        agent.start()?;
        agent.wait_ready()?;
        Ok(Self { agent, api, cluster })
    }

    fn sandbox(&self, name: &str, number: u8) -> Result<Pod> {
        self.cluster.add_pod(name, Node::A, Node::A.pods().host(number))
    }

    /// A Pod as the scheduler leaves it, with no status. Returns its UID.
    fn schedule(&self, name: &str, app: &str) -> Result<String> {
        self.api.create(&[objects::pod(name, NO_ADDRESS).label("app", app).on_node(Node::A.name())])?;
        output_of(self.api.kubectl().args(["get", "pod", name, "--output=jsonpath={.metadata.uid}"]))
    }

    fn call(&self, command: &str, pod: &Pod, uid: &str, seconds: u16) -> Result<Call> {
        let config = json!({
            "cniVersion": "1.0.0", "name": "lab", "type": "tidegate", "prevResult": pod.cni_result()?,
            "stateDir": self.agent.state_dir, "timeoutSeconds": seconds,
        });
        let arguments =
            format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={};K8S_POD_UID={uid}", pod.name);
        Call::start(command, &arguments, &config.to_string())
    }

    fn add(&self, pod: &Pod, uid: &str) -> Result<()> {
        assert_eq!(
            self.call("ADD", pod, uid, LONG_TIMEOUT_SECONDS)?.finish()?.as_ref(),
            Ok(pod.cni_result()?)
        );
        Ok(())
    }

    /// A busy machine may take a whole timeout to give the first answer.
    fn refuses(&self, command: &str, pod: &Pod, uid: &str, reason: &str) -> Result<()> {
        eventually(|| {
            let outcome = self.call(command, pod, uid, 1)?.finish()?;
            let failure = outcome.expect_err("the plugin let the pod start");
            let message = failure["msg"].as_str().context("there is no message")?;
            ensure!(
                failure["code"] == 11 && message.contains(&pod.name) && message.contains(reason),
                "{failure}"
            );
            Ok(())
        })
    }

    /// The denied packets go first, with no pause after the plugin has returned.
    fn ensure_guarded(&self, pod: &Pod) -> Result<()> {
        let outside = &self.cluster.outside;
        let paths: [(&Host, &Host); 2] = [(pod, outside), (outside, pod)];
        for (port, wait) in [(81, SILENCE), (80, TIMEOUT)] {
            for ((from, to), family) in
                paths.into_iter().flat_map(|path| Family::ALL.map(|family| (path, family)))
            {
                let outcome = from.ask(Transport::Udp, (to.ip(family), port).into(), wait)?;
                let is_right =
                    if port == 81 { outcome == Outcome::Silence } else { outcome.clone().answer().is_ok() };
                ensure!(is_right, "{} -> {}:{port} in {family:?}: {outcome:?}", from.name, to.name);
            }
        }
        Ok(())
    }

    fn ensure_open(&self, pod: &Pod) -> Result<()> {
        pod.ask(Transport::Udp, (self.cluster.outside.address, 81).into(), TIMEOUT)?.answer().map(drop)
    }
}

fn a_pod_is_guarded_from_its_first_packet(network: Network) -> Result<()> {
    let mut lab = Lab::new(network)?;
    let (uid, pod) = (lab.schedule("first", "guarded")?, lab.sandbox("first", 10)?);
    lab.ensure_open(&pod).context("before the plugin has run, nobody knows the pod")?;
    lab.add(&pod, &uid)?;
    lab.ensure_guarded(&pod)?;
    assert_eq!(lab.call("CHECK", &pod, &uid, LONG_TIMEOUT_SECONDS)?.finish()?, Ok(Value::Null));

    lab.agent.start()?;
    lab.agent.wait_ready()?;
    lab.ensure_guarded(&pod).context("after a restart, still with no status")?;
    assert_eq!(
        lab.agent.metrics()?.by("map", "tidegate_last_sync_deleted_entries")?.values().sum::<u64>(),
        0
    );

    // The address goes to another pod, and the first gets a new sandbox while its status names the old one.
    let status =
        json!({"status": {"podIP": pod.address, "podIPs": Family::ALL.map(|f| json!({"ip": pod.ip(f)}))}});
    let patch = ["patch", "pod", "first", "--subresource=status", "--type=merge", "--patch"];
    output_of(lab.api.kubectl().args(patch).arg(status.to_string()))?;
    drop(pod);
    let (pod, other_uid, other) =
        (lab.sandbox("first", 11)?, lab.schedule("other", "free")?, lab.sandbox("other", 10)?);
    lab.add(&pod, &uid)?;
    lab.add(&other, &other_uid)?;
    lab.ensure_guarded(&pod).context("in its second sandbox")?;
    lab.ensure_open(&other)?;

    lab.agent.stop()?;
    output_of(&mut lab.agent.command("cleanup"))?;
    ensure!(!lab.agent.pin_dir.exists(), "cleanup left pins behind");
    Ok(())
}

#[test]
fn a_pod_is_guarded_on_a_routed_network() -> Result<()> {
    a_pod_is_guarded_from_its_first_packet(Network::Routed)
}

#[test]
fn a_pod_is_guarded_on_a_bridge() -> Result<()> {
    a_pod_is_guarded_from_its_first_packet(Network::Bridged)
}

#[test]
fn the_plugin_waits_for_the_pod_and_the_agent_and_says_which_is_missing() -> Result<()> {
    let mut lab = Lab::new(Network::Routed)?;
    let pod = lab.sandbox("late", 10)?;
    lab.refuses("ADD", &pod, "", "has not seen this Pod")?;
    let uid = lab.schedule("late", "guarded")?;
    lab.refuses("ADD", &pod, "of-an-earlier-pod", "another UID")?;

    lab.agent.kill();
    let waiting = lab.call("ADD", &pod, &uid, LONG_TIMEOUT_SECONDS)?;
    lab.refuses("CHECK", &pod, &uid, "no agent answers")?;
    assert_eq!(lab.call("DEL", &pod, &uid, LONG_TIMEOUT_SECONDS)?.finish()?, Ok(Value::Null));
    lab.agent.start()?;
    assert_eq!(waiting.finish()?.as_ref(), Ok(pod.cni_result()?));
    assert_eq!(lab.call("STATUS", &pod, &uid, LONG_TIMEOUT_SECONDS)?.finish()?, Ok(Value::Null));
    lab.ensure_guarded(&pod)
}

#[test]
fn the_plugin_follows_the_specification_without_an_agent() -> Result<()> {
    let call = |command, arguments, config: &str| Call::start(command, arguments, config)?.finish();
    let versions = call("VERSION", "", r#"{"cniVersion": "0.4.0"}"#)?.expect("VERSION succeeds");
    assert_eq!(versions["cniVersion"], "0.4.0");
    assert_eq!(versions["supportedVersions"], json!(["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]));
    for command in ["DEL", "GC"] {
        assert_eq!(call(command, "", r#"{"cniVersion": "1.1.0"}"#)?, Ok(Value::Null));
    }

    let result =
        json!({"cniVersion": "0.3.1", "ips": [{"version": "4", "address": "10.0.0.2/24"}], "dns": {}});
    let config = json!({"cniVersion": "0.3.1", "prevResult": result}).to_string();
    assert_eq!(call("ADD", "", &config)?, Ok(result), "a container that is no pod is not held");

    let pod = "K8S_POD_NAMESPACE=default;K8S_POD_NAME=web";
    for (command, config, code, named) in [
        ("STATUS", r#"{"cniVersion": "1.1.0", "stateDir": "/absent"}"#, 50, "no agent answers"),
        ("ADD", r#"{"cniVersion": "0.2.0"}"#, 1, "cniVersion"),
        ("MOVE", "{}", 4, "CNI_COMMAND"),
        ("ADD", "{", 6, "not JSON"),
        ("ADD", r#"{"cniVersion": "1.0.0"}"#, 7, "prevResult"),
        ("ADD", r#"{"cniVersion": "1.0.0", "prevResult": {"ips": []}}"#, 7, "prevResult.ips"),
        ("CHECK", r#"{"cniVersion": "1.0.0", "timeoutSeconds": "30s"}"#, 7, "timeoutSeconds"),
    ] {
        let failure = call(command, pod, config)?.expect_err(config);
        assert_eq!(failure["code"], code, "{failure}");
        assert!(failure["msg"].as_str().is_some_and(|message| message.contains(named)), "{failure}");
    }
    Ok(())
}
