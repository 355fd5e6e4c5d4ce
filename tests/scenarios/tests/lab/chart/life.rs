//! One installation from beginning to end: real helm, a real API server, and the chart's own account.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate::source::manifests::documents;
use tidegate_lab::address::{API_SERVER, Node, SERVICES};
use tidegate_lab::objects::{self, Edit, Port, app, endpoint};
use tidegate_lab::{
    Cluster, Daemon, Family, KubeProxy, Network, Outcome, Pod, SILENCE, TIMEOUT, Transport, Xdp, eventually,
    http_get, output_of,
};

use super::kubelet::{Kubelet, Running};
use super::release::{Release, items};
use super::{budget, pools, taint};

const CONFLIST: &str = "/etc/cni/net.d/10-pods.conflist";
const NODE_PORT: u16 = 30080;
const CHAIN: &str = r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp"}]}"#;

struct Site {
    release: Release,
    kubelet: Kubelet,
    /// `web`, then `client`, which may reach it, and `stranger`.
    pods: [Pod; 3],
    cluster: Cluster,
}

#[test]
fn the_chart_installs_upgrades_and_leaves() -> Result<()> {
    let site = Site::new()?;
    let story = || {
        site.examine_before_any_agent().context("helm test")?;
        let first = site.install_with_no_values().context("install")?;
        site.each_capability_is_needed(&first.pod).context("capabilities")?;
        let second = site.surge_to_everything(first).context("upgrade")?;
        budget::only_a_whole_minimum_works(&site.cluster, &site.release, &second.pod).context("budget")?;
        site.keep_the_gate_until_uninstall(second).context("gate")?;
        site.install_for_policy_only().context("policy only")?;
        site.install_for_services_only().context("Services only")?;
        site.clean_the_node().context("cleanup")?;
        pools::each_node_has_one_agent_and_the_canary_goes_first(&site.release).context("pools")
    };
    story().with_context(|| site.kubelet.log())
}

impl Site {
    fn new() -> Result<Self> {
        let cluster = Cluster::with_network(Xdp::Off, Network::Bridged)?;
        let (release, kubelet) = (Release::on_bare_cluster(&cluster)?, Kubelet::boot(&cluster)?);
        let pod = |name, number| cluster.add_pod(name, Node::A, Node::A.pods().host(number));
        let pods = [pod("web", 10)?, pod("client", 11)?, pod("stranger", 12)?];
        release.api.apply(&objects(&pods))?;
        fs::create_dir_all(kubelet.file("/etc/cni/net.d"))?;
        fs::write(kubelet.file(CONFLIST), CHAIN)?;
        Ok(Self { release, kubelet, pods, cluster })
    }

    /// The node has a firewall that drops, and neither a bpffs nor its sysctl yet.
    fn examine_before_any_agent(&self) -> Result<()> {
        self.release.deploy(&["doctor.only=true"])?;
        ensure!(self.release.get("daemonsets")?["items"] == json!([]));
        let hooks = output_of(self.release.api.helm().args(["get", "hooks", "tidegate"]))?;
        self.release.api.create(&documents(hooks.as_bytes())?)?;
        let pod = self.release.get("pod tidegate-doctor")?;
        self.kubelet.mount_token(&self.release, &pod, &self.release.token(&pod)?)?;
        let forward = |policy| {
            output_of(
                self.cluster.node(Node::A).netns.command("iptables-nft").args(["-P", "FORWARD", policy]),
            )
        };
        forward("DROP")?;
        let report = self.kubelet.exec(&pod, &pod["spec"]["containers"][0]["args"])?;
        forward("ACCEPT")?;
        let has_all = ["prepare-node will mount", "Services can be listed", "dropped unless"]
            .map(|it| report.contains(it));
        ensure!(has_all == [true; 3] && !report.contains("cannot tell"), "{report}");
        self.release.forget(&pod)
    }

    fn install_with_no_values(&self) -> Result<Running> {
        self.release.deploy(&[])?;
        let role = self.release.get("clusterrole tidegate")?;
        ensure!(items(&role["rules"]).iter().all(|rule| rule["verbs"] == json!(["list", "watch"])), "{role}");
        let running = self.start(self.release.schedule(Node::A)?)?;
        ensure!(running.pod["spec"]["priorityClassName"] == "system-node-critical");
        self.release.report_ready(&running.pod)?;

        let status = fs::read_to_string(format!("/proc/{}/status", running.containers[0].id()))?;
        ensure!(
            status.contains("CapEff:\t000000c000001800"),
            "other capabilities than the chart's: {status}"
        );
        self.expect([true, false])?;
        for command in ["flows", "policies", "services"] {
            ensure!(self.kubelet.exec(&running.pod, &json!([command]))?.contains("web"), "{command}");
        }
        self.has_no_problem(&running)?;
        ensure!(!self.kubelet.log().contains("WARN"));
        Ok(running)
    }

    /// The agent is shown a full set, so that it is the kernel which refuses, and not the agent's own check.
    /// One that gets as far as its manifests ends there.
    fn each_capability_is_needed(&self, pod: &Value) -> Result<()> {
        let status = self.cluster.folder().join("status");
        fs::write(&status, "CapEff:\t000001ffffffffff\n")?;
        let container = &pod["spec"]["containers"][0];
        let all = items(&container["securityContext"]["capabilities"]["add"]);
        for lacking in all {
            let mut fewer = container.clone();
            fewer["securityContext"]["capabilities"]["add"] =
                all.iter().filter(|it| *it != lacking).cloned().collect();
            let mut command = self.kubelet.command(
                pod,
                &fewer,
                &json!(["agent", "--pin-dir=/sys/fs/bpf/trial", "--state-dir=/none", "--manifests=/none"]),
            )?;
            let errors = String::from_utf8(command.env("STATUS", &status).output()?.stderr)?;
            let refusals = ["Operation not permitted", "Permission denied", "the kernel refuse"];
            ensure!(refusals.iter().any(|it| errors.contains(it)), "without {lacking}: {errors}");
        }
        Ok(fs::remove_dir_all(self.kubelet.file("/sys/fs/bpf/trial"))?)
    }

    fn surge_to_everything(&self, old: Running) -> Result<Running> {
        let Self { release, kubelet, .. } = self;
        release.kubectl(&format!("taint nodes --all {}:NoSchedule", taint::KEY))?;
        let open = self.pods[1].open(Transport::Tcp, None, (SERVICES.host(10), 80).into())?;
        open.ask(TIMEOUT)?.answer()?;
        // So that only node `a` has a pod to replace.
        release.kubectl("label node node-b kubernetes.io/os=none --overwrite")?;
        release.deploy(&[
            "cni.enabled=true,startupTaint.enabled=true,flowSchema.enabled=true,podDisruptionBudget.enabled=true",
            &format!("apiServer.addresses={{https://{API_SERVER}:6443}},clusterCIDRs={{10.244.0.0/16}}"),
        ])?;
        let pod = release.schedule(Node::A)?;
        ensure!(!pod["spec"].to_string().contains("containerPort"));
        taint::an_agent_may_only_untaint_its_own_node(release, &pod)?;

        self.probes_do_not_take_the_old_agent_for_the_new(&pod)?;
        let new = self.start(pod)?;
        ensure!(kubelet.log().contains("waiting as a standby"));
        release.report_ready(&new.pod)?;
        release.await_deletion(&old.pod)?;
        release.forget(&old.pod)?;
        old.stop()?;

        eventually(|| {
            let taints = release.get("node node-a")?["spec"]["taints"].to_string();
            ensure!(!taints.contains(taint::KEY), "{taints}");
            let status = self.has_no_problem(&new)?;
            ensure!(status["apiServer"]["flowControl"][0]["flowSchema"] == "tidegate", "{status}");
            Ok(())
        })?;
        open.ask(TIMEOUT)?.answer()?;
        self.expect([true, false])?;
        release.kubectl("label node node-b kubernetes.io/os=linux --overwrite")?;
        release.report_ready(&release.schedule(Node::B)?)?;
        Ok(new)
    }

    fn probes_do_not_take_the_old_agent_for_the_new(&self, pod: &Value) -> Result<()> {
        let passes = |probe| self.kubelet.probe(pod, probe).is_ok();
        ensure!(!passes("livenessProbe") && !passes("readinessProbe"));
        self.kubelet.mount_token(&self.release, pod, "invalid")?;
        let container = &pod["spec"]["containers"][0];
        let log = self.cluster.folder().join("without-token.log");
        let mut agent = Daemon::start(self.kubelet.command(pod, container, &container["args"])?, &log)?;
        agent.wait_until(|| fs::read_to_string(&log)?.find("standby").map(drop).context("it is loading"))?;
        ensure!(passes("livenessProbe") && !passes("readinessProbe"));
        ensure!(http_get(&self.cluster.node(Node::A).netns, 10256, "/readyz")?.0 == 200);
        Ok(())
    }

    fn keep_the_gate_until_uninstall(&self, mut running: Running) -> Result<()> {
        let chain = || fs::read_to_string(self.kubelet.file(CONFLIST));
        let await_gate = || {
            eventually(|| {
                let chain: Value = serde_json::from_str(&chain()?)?;
                ensure!(chain["plugins"][1]["type"] == "tidegate", "{chain}");
                Ok(())
            })
        };
        await_gate()?;
        ensure!(self.kubelet.file("/opt/cni/bin/tidegate").exists());
        // As if the runtime read another folder.
        fs::remove_file(self.kubelet.file(CONFLIST))?;
        let readiness = || self.kubelet.probe(&running.pod, "readinessProbe");
        eventually(|| {
            readiness()
                .err()
                .filter(|it| it.to_string().contains("no network configuration"))
                .context("it is ready")
        })?;
        self.kubelet.probe(&running.pod, "livenessProbe")?;
        fs::write(self.kubelet.file(CONFLIST), CHAIN)?;
        await_gate()?;
        eventually(readiness)?;

        ensure!(running.containers.remove(1).stop()?.success());
        ensure!(chain()?.contains("tidegate"), "a restart took the gate out");
        fs::write(self.kubelet.file(CONFLIST), CHAIN)?;
        let mut keeper = running.pod.clone();
        keeper["spec"]["containers"] = json!([keeper["spec"]["containers"][1]]);
        running.containers.extend(self.start(keeper)?.containers);
        await_gate()?;

        output_of(self.release.api.helm().args(["uninstall", "tidegate"]))?;
        running.stop()?;
        ensure!(chain()? == CHAIN, "{}", chain()?);
        // No garbage collector runs here.
        self.release.kubectl("delete pods --all --force")?;
        self.expect([true, false])
    }

    /// Beside the real kube-proxy, with kubeadm's kind of configuration and a proxy that must not be used.
    fn install_for_policy_only(&self) -> Result<()> {
        let mut proxy = KubeProxy::new(&self.cluster, Node::A, &self.release.api)?;
        proxy.start()?;
        self.release.deploy(&[
            "mode=policy,config.iptables.syncPeriod=9s,config.clientConnection.kubeconfig=/var/lib/kube-proxy/absent",
            "extraEnv[0].name=HTTPS_PROXY,extraEnv[0].value=http://127.0.0.1:1",
            &format!("extraEnv[1].name=NO_PROXY,extraEnv[1].value={API_SERVER}"),
        ])?;
        let running = self.start(self.release.schedule(Node::A)?)?;
        self.has_no_problem(&running)?;
        self.expect([true, false])?;
        let node = self.cluster.node(Node::A);
        ensure!(http_get(&node.netns, 10349, "/configz")?.1.contains(r#""SyncPeriod":"9s""#));
        let services = self.kubelet.exec(&running.pod, &json!(["services"]))?;
        ensure!(services.contains("web") && !services.contains(&NODE_PORT.to_string()), "{services}");
        eventually(|| node.ask(Transport::Tcp, (node.address, NODE_PORT).into(), SILENCE)?.answer())?;

        output_of(self.release.api.helm().args(["uninstall", "tidegate"]))?;
        running.stop()?;
        proxy.stop()?;
        proxy.clean_up()?;
        self.release.kubectl("delete pods --all --force").map(drop)
    }

    fn install_for_services_only(&self) -> Result<()> {
        self.release.deploy(&["mode=services"])?;
        let role = self.release.get("clusterrole tidegate")?["rules"].to_string();
        ensure!(!role.contains("pods") && !role.contains("polic"), "{role}");
        let running = self.start(self.release.schedule(Node::A)?)?;
        self.expect([true, true])?;
        self.has_no_problem(&running)?;
        self.release.report_ready(&running.pod)?;

        self.release.deploy(&["cleanup=true,cni.enabled=true"])?;
        self.release.await_deletion(&running.pod)?;
        self.release.forget(&running.pod)?;
        running.stop()
    }

    fn clean_the_node(&self) -> Result<()> {
        let done = self.start(self.release.schedule(Node::A)?)?;
        for folder in ["/sys/fs/bpf", "/var/lib/tidegate", "/opt/cni/bin"] {
            let names = fs::read_dir(self.kubelet.file(folder))?.flatten().map(|entry| entry.file_name());
            // A bpffs may come with files of the kernel's own.
            let left: Vec<_> = names.filter(|name| !name.to_string_lossy().ends_with(".debug")).collect();
            ensure!(left.is_empty(), "{folder} still has {left:?}");
        }
        let node = &self.cluster.node(Node::A).netns;
        ensure!(node.run(|| fs::read_to_string("/proc/sys/net/ipv4/conf/lo/accept_local"))? == "0\n");
        self.expect([false, false])?;
        eventually(|| {
            self.kubelet.log().contains("nothing to remove").then_some(()).context("it has not begun")
        })?;
        done.stop()
    }

    fn start(&self, pod: Value) -> Result<Running> {
        self.kubelet.run(&self.release, pod)
    }

    /// Whether the Service answers `client`, and `stranger`.
    fn expect(&self, answered: [bool; 2]) -> Result<()> {
        for (pod, answered) in self.pods[1..].iter().zip(answered) {
            let wait = if answered { TIMEOUT } else { SILENCE };
            let outcome = pod.ask(Transport::Tcp, (SERVICES.host(10), 80).into(), wait)?;
            ensure!(matches!(outcome, Outcome::Answered(_)) == answered, "{}: {outcome:?}", pod.name);
        }
        Ok(())
    }

    fn has_no_problem(&self, running: &Running) -> Result<Value> {
        eventually(|| {
            let status = self.kubelet.exec(&running.pod, &json!(["status", "-o", "json"]))?;
            let status: Value = serde_json::from_str(&status)?;
            ensure!(status["ready"] == true && status["problems"] == json!([]), "{status}");
            Ok(status)
        })
    }
}

fn objects(pods: &[Pod; 3]) -> Vec<Value> {
    let pod =
        |pod: &Pod| objects::pod(&pod.name, [pod.address]).label("app", &pod.name).on_node(Node::A.name());
    let ports = [Port::tcp(80).node_port(NODE_PORT)];
    let service = objects::service("web", [SERVICES.host(10)], &ports);
    let slice = objects::slice("web", Family::V4, &ports, [endpoint(pods[0].address, None)]);
    let from_client = json!({"from": [{"podSelector": app("client")}]});
    let policy = objects::policy("web", json!({"podSelector": app("web"), "ingress": [from_client]}));
    pods.iter().map(pod).chain([service, slice, policy]).collect()
}
