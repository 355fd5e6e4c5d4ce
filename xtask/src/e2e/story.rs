//! A node's life with Tidegate, from `helm install` to a clean exit.

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{API_SERVER, PODS};
use tidegate_lab::{Family, output_of};

use super::guest::patiently;
use super::node::{CONFLIST, KUBECONFIG, Node, is_ready};
use super::traffic::{self, FAR, FAR_BACKEND, FAR_PORT, Mark};
use crate::dist::{Packages, REPOSITORY, VERSION};
use crate::report::Report;
use crate::setup::NodeDisk;

/// All that Tidegate may change on a node. systemd's own programs are on cgroups.
const TRACES: &str = "bpftool net show; bpftool prog show | grep -E 'sched_cls|xdp' || true; \
    tc qdisc show | grep clsact || true; ls /opt/cni/bin; ls -A /etc/cni/net.d; cat /etc/cni/net.d/*; \
    find /sys/fs/bpf /var/lib -maxdepth 2 -path '*/tidegate/*'; cat /proc/sys/net/ipv4/conf/lo/accept_local";

pub fn play(report: &mut Report, disk: NodeDisk, packages: &Packages) -> Result<()> {
    let mut node = report.step("boot", || Node::boot(disk))?;
    let mut steps = |node: &mut Node| {
        report.step("join", || node.join(disk, packages))?;
        let untouched = node.guest.run(TRACES)?;
        report.step("helm install", || install(node))?;
        report.step("Service and policy", || {
            traffic::deploy(node)?;
            traffic::check_pods(node, Mark::default())
        })?;
        report.step("helm upgrade", || upgrade(node))?;
        report.step("reboot, API server down", || reboot(node))?;
        report.step("API server back", || recover(node))?;
        report.step("helm uninstall", || uninstall(node, &untouched))?;
        report.step("the .deb's agent", || serve_from_deb(node, &untouched))
    };
    steps(&mut node).with_context(|| node.save_evidence().unwrap_or_else(|error| error.to_string()))
}

fn install(node: &Node) -> Result<()> {
    // The chart must mount one.
    node.guest.run("umount /sys/fs/bpf")?;
    let settings = format!(
        "--set=cni.enabled=true,clusterCIDRs={{{}}},\
         apiServer.addresses={{https://{API_SERVER}:6443}}",
        PODS.cidr(Family::V4)
    );
    node.helm("install", &[&settings])?;
    the_agent(node)?;
    wait_for_gate(node)
}

/// The new agent is given no address, so it reaches the API server through the old one's `kubernetes` Service.
fn upgrade(node: &Node) -> Result<()> {
    node.guest.run(&format!("ctr --namespace=k8s.io images tag {REPOSITORY}:{VERSION} {REPOSITORY}:next"))?;
    let (old, before) = (the_agent(node)?, Mark::now(node)?);
    let from_outside = traffic::asking_from_outside(node, || {
        node.helm(
            "upgrade",
            &["--reuse-values", "--set=image.tag=next", "--set-json=apiServer.addresses=[]"],
        )?;
        ensure!(the_agent(node)? != old, "the upgrade left the old pod");
        traffic::check_pods(node, Mark::now(node)?)
    })?;
    traffic::check_pods(node, before)?;
    let from_pods = Mark::now(node)?.requests_since(before);
    eprintln!("None lost or let through, of {from_outside} requests from outside and {from_pods} from pods.");

    // The old pod's exit must not take the gate with it, and the new agent must answer it.
    wait_for_gate(node)?;
    node.add_pod("latecomer", &[], 0)?;
    node.wait_for_pod("latecomer")?;
    output_of(&mut node.kubectl(&["delete", "pod", "latecomer", "--wait=false"])).map(drop)
}

/// With no API server kubelet starts no pod, so only the .deb's unit can bring Services back.
fn reboot(node: &mut Node) -> Result<()> {
    node.api.kill();
    node.guest.reboot()?;
    let guest = &node.guest;
    patiently(|| guest.run("systemctl is-active kubelet"))?;
    let show = |unit: &str, property: &str| {
        guest.run(&format!("systemctl show --value --property={property} {unit}"))
    };
    let applied: u64 = show("tidegate-apply", "ExecMainExitTimestampMonotonic")?.parse()?;
    let kubelet: u64 = show("kubelet", "ExecMainStartTimestampMonotonic")?.parse()?;
    ensure!(show("tidegate-apply", "Result")? == "success", "tidegate-apply.service failed");
    ensure!(
        0 < applied && applied <= kubelet,
        "apply ended at {applied} µs, and kubelet began at {kubelet} µs"
    );
    ensure!(guest.run("tidegate status").is_err(), "an agent is running");
    check_far(node)
}

/// The agent knows the server only by the ClusterIP that the snapshot has restored.
fn recover(node: &mut Node) -> Result<()> {
    node.api.restart()?;
    traffic::wait_for_servers(node)?;
    // Until its pod has started again, a client's log is that of the last boot.
    let is_restarted = |pod: &str| node.guest.run(&format!("ls /var/log/pods/default_{pod}_*/main/1.log"));
    for pod in traffic::clients() {
        patiently(|| is_restarted(pod))?;
    }
    traffic::check_pods(node, Mark::next(node)?)?;
    traffic::check_denied_from_the_start(node)
}

fn uninstall(node: &Node, untouched: &str) -> Result<()> {
    ensure!(node.guest.run(TRACES)? != untouched, "the search for traces finds none");
    node.helm("upgrade", &["--reuse-values", "--set=cleanup=true"])?;
    let rolled_out = ["rollout", "status", "--namespace=kube-system", "--timeout=5m", "daemonset/tidegate"];
    output_of(&mut node.kubectl(&rolled_out))?;
    node.helm("uninstall", &[])?;
    patiently(|| {
        ensure!(node.agents()?.is_empty(), "the chart's pod is still there");
        Ok(())
    })?;
    check_clean(node, untouched)?;
    node.add_pod("afterwards", &[], 0)?;
    node.wait_for_pod("afterwards")
}

/// As on a node that has no chart.
fn serve_from_deb(node: &Node, untouched: &str) -> Result<()> {
    let guest = &node.guest;
    guest
        .run(&format!("install -D {KUBECONFIG} /etc/tidegate/kubeconfig; systemctl enable --now tidegate"))?;
    traffic::wait_for_servers(node)?;
    check_far(node)?;
    traffic::check_pods(node, Mark::next(node)?)?;
    guest.run("systemctl disable --now tidegate; tidegate cleanup; dpkg --purge tidegate")?;
    // It began behind the gate, whose program is gone.
    output_of(&mut node.kubectl(&["delete", "pod", "confined", "--timeout=2m"]))?;
    check_clean(node, untouched)
}

/// Waits until the chart has one pod, which is ready, and returns its name.
fn the_agent(node: &Node) -> Result<String> {
    let pod = patiently(|| match &node.agents()?[..] {
        [pod] if is_ready(pod) => Ok(pod.clone()),
        pods => anyhow::bail!("the chart has {} pods, or its pod is not ready", pods.len()),
    })?;
    let mut containers = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
    ensure!(
        containers.all(|container| container["restartCount"] == 0),
        "it has restarted: {}",
        pod["status"]
    );
    Ok(pod["metadata"]["name"].to_string())
}

fn wait_for_gate(node: &Node) -> Result<()> {
    patiently(|| node.guest.run(&format!("grep tidegate {}", CONFLIST.0))).map(drop)
}

/// From outside at its NodePort, and from the node at its ClusterIP.
fn check_far(node: &Node) -> Result<()> {
    let from_outside = traffic::ask(node, FAR_PORT)?;
    let from_node = node.guest.run(&format!("echo who | busybox nc -w 10 {}", FAR.replace(':', " ")))?;
    ensure!(from_outside == FAR_BACKEND && from_node.starts_with(FAR_BACKEND), "{from_outside}, {from_node}");
    Ok(())
}

fn check_clean(node: &Node, untouched: &str) -> Result<()> {
    // The kernel releases a program a little after its last pin.
    tidegate_lab::eventually(|| {
        let traces = node.guest.run(TRACES)?;
        ensure!(traces == untouched, "the node has:\n{traces}\nand before Tidegate it had:\n{untouched}");
        Ok(())
    })?;
    ensure!(traffic::ask(node, FAR_PORT).is_err(), "the NodePort still answers");
    Ok(())
}
