//! A cluster's life with Tidegate, from the released chart to a clean exit.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{API_SERVER, PODS};
use tidegate_lab::{Family, output_of};

use super::guest::{Place, patiently};
use super::plugin;
use super::site::{CONFLIST, KUBECONFIG, RELEASED, Site, is_ready};
use super::traffic::{self, FAR, FAR_BACKEND, FAR_PORT, Mark, ROLLING_PORT, WEB_PORT};
use crate::dist::{Packages, VERSION};
use crate::manifests::CHART;
use crate::released::Release;
use crate::report::Report;
use crate::setup::NodeDisk;

/// All that Tidegate may change on a node and undoes. systemd's own programs are on cgroups.
const TRACES: &str = "bpftool net show; bpftool prog show | grep -E 'sched_cls|xdp' || true; \
    tc qdisc show | grep clsact || true; ls /opt/cni/bin; ls -A /etc/cni/net.d; cat /etc/cni/net.d/*; \
    find /sys/fs/bpf /var/lib -maxdepth 2 -path '*/tidegate/*'; cat /proc/sys/net/ipv4/conf/lo/accept_local";

pub fn play(report: &mut Report, disk: NodeDisk, packages: &Packages, release: &Release) -> Result<()> {
    let mut site = report.step("boot", || Site::boot(disk))?;
    let mut steps = |site: &mut Site| {
        report.step("join", || site.join(disk, packages, &release.binary))?;
        let untouched = site.run(TRACES)?;
        report.step("helm test", || examine(site, &untouched))?;
        report.step("the released chart", || install(site, release))?;
        report.step("Service, policy and DNS", || {
            traffic::deploy(site)?;
            traffic::check_pods(site, Mark::default())
        })?;
        report.step("a canary pool", || without_loss(site, || upgrade_canary(site)))?;
        report.step("helm upgrade", || without_loss(site, || upgrade(site)))?;
        report.step("kubectl tidegate", || plugin::check(site, packages))?;
        report.step("rolling update", || roll(site))?;
        report.step("reboot, API server down", || reboot(site))?;
        report.step("API server back", || recover(site))?;
        report.step("helm uninstall", || uninstall(site, &untouched))?;
        report.step("the .deb's agent", || serve_from_deb(site, &untouched))
    };
    steps(&mut site).with_context(|| site.save_evidence().unwrap_or_else(|error| error.to_string()))
}

fn chart() -> PathBuf {
    crate::shell::checkout().join(CHART)
}

fn settings() -> String {
    let pods = PODS.cidr(Family::V4);
    format!(
        "--set=cni.enabled=true,clusterCIDRs={{{pods}}},apiServer.addresses={{https://{API_SERVER}:6443}}"
    )
}

/// `doctor` runs from the image, sees the node's firewall, and leaves no trace.
fn examine(site: &Site, untouched: &[String]) -> Result<()> {
    // The chart must mount one.
    site.run("umount /sys/fs/bpf; echo 1 > /proc/sys/net/ipv4/ip_forward; iptables -P FORWARD DROP")?;
    site.deploy(&chart(), &[&settings(), "--set=doctor.only=true"])?;
    site.helm("test", &[])?;
    let report = site.run("cat /var/log/pods/*doctor*/doctor/0.log || true")?.concat();
    ensure!(
        report.contains("nftables table ip filter") && !report.contains("cannot tell"),
        "it missed the firewall"
    );
    site.helm("uninstall", &[])?;
    site.run("iptables -P FORWARD ACCEPT")?;
    ensure!(site.run(TRACES)? == untouched, "the test has changed a node");
    Ok(())
}

fn install(site: &Site, release: &Release) -> Result<()> {
    site.deploy(&release.chart, &[&settings(), &format!("--set=image.tag={RELEASED}")])?;
    await_agents(site, [RELEASED, RELEASED], ["1", "1"])
}

/// With this chart, the first node keeps the released image.
fn upgrade_canary(site: &Site) -> Result<()> {
    output_of(&mut site.kubectl(&["label", "node", &Place::SECOND.name(), "canary=yes"]))?;
    let pool =
        format!("--set=pools[0].name=canary,pools[0].nodeSelector.canary=yes,pools[0].image.tag={VERSION}");
    site.deploy(&chart(), &["--reuse-values", &pool])?;
    await_agents(site, [RELEASED, VERSION], ["1", "2"])
}

/// The new agents are given no address, so they reach the API server through the old ones' `kubernetes` Service.
fn upgrade(site: &Site) -> Result<()> {
    let values =
        r#"--set-json=pools=[],apiServer.addresses=[],image.tag="",config={"conntrack":{"min":400000}}"#;
    site.deploy(&chart(), &["--reuse-values", values])?;
    await_agents(site, [VERSION, VERSION], ["2", "2"])?;
    let limits =
        site.run("cd /proc/sys/net/netfilter; cat nf_conntrack_max nf_conntrack_tcp_timeout_established")?;
    ensure!(limits == ["400000\n86400"; 2], "netfilter's limits are {limits:?}");

    // The old pods' exit must not take the gate with it, and the new agents must answer it.
    site.add_pod("latecomer", Place::SECOND, &[], 0)?;
    site.wait_for_pod("latecomer")?;
    output_of(&mut site.kubectl(&["delete", "pod", "latecomer", "--wait=false"])).map(drop)
}

fn without_loss(site: &Site, change: impl FnOnce() -> Result<()>) -> Result<()> {
    under_load(site, [&[WEB_PORT, FAR_PORT]; 2], change).map(drop)
}

/// Returns who answered the host outside.
fn under_load(
    site: &Site,
    ports: [&[u16]; 2],
    change: impl FnOnce() -> Result<()>,
) -> Result<BTreeSet<String>> {
    let before = Mark::now(site)?;
    let servers = traffic::asking_from_outside(site, ports, || {
        change()?;
        traffic::check_pods(site, Mark::now(site)?)
    })?;
    traffic::check_pods(site, before)?;
    let (from_outside, from_pods) = (servers.len(), Mark::now(site)?.requests_since(before));
    eprintln!("None lost or let through, of {from_outside} requests from outside and {from_pods} from pods.");
    Ok(servers.into_iter().collect())
}

/// The real controllers replace a Deployment's pods, and CoreDNS under the client's lookups.
fn roll(site: &Site) -> Result<()> {
    const DEPLOYMENTS: [&str; 2] = ["deployment/rolling", "deployment/coredns"];
    site.apply("rolling.yaml")?;
    site.await_rollout("default", DEPLOYMENTS[0])?;
    Place::BOTH
        .into_iter()
        .try_for_each(|place| patiently(|| traffic::ask(site, place, ROLLING_PORT)).map(drop))?;
    let pods = || {
        output_of(&mut site.kubectl(&["get", "pods", "--selector=app in (rolling,coredns)", "--output=name"]))
    };
    let old = pods()?;
    let servers = under_load(site, [&[ROLLING_PORT], &[]], || {
        output_of(site.kubectl(&["rollout", "restart"]).args(DEPLOYMENTS))?;
        DEPLOYMENTS.into_iter().try_for_each(|deployment| site.await_rollout("default", deployment))?;
        patiently(|| {
            ensure!(pods()?.lines().all(|pod| !old.contains(pod)), "an old pod is still there");
            Ok(())
        })
    })?;
    ensure!(servers.len() == 4, "two old pods and two new ones should have answered, and not {servers:?}");
    output_of(&mut site.kubectl(&["delete", DEPLOYMENTS[0], "--cascade=foreground"])).map(drop)
}

/// With no API server kubelet starts no pod, so only the .deb's unit can bring Services back.
fn reboot(site: &mut Site) -> Result<()> {
    site.api.kill();
    let guest = site.guest(Place::FIRST);
    guest.reboot()?;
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
    check_far(site)
}

/// The agent knows the server only by the ClusterIP that the snapshot has restored.
fn recover(site: &mut Site) -> Result<()> {
    site.api.restart()?;
    traffic::wait_for_servers(site)?;
    // Until its pod has started again, a client's log is that of the last boot.
    for pod in ["client", "confined"] {
        patiently(|| site.guest(Place::FIRST).run(&format!("ls /var/log/pods/default_{pod}_*/main/1.log")))?;
    }
    // The other node must hear of the client's new address.
    patiently(|| traffic::check_pods(site, Mark::next(site)?))?;
    traffic::check_denied_from_the_start(site)
}

fn uninstall(site: &Site, untouched: &[String]) -> Result<()> {
    ensure!(site.run(TRACES)? != untouched, "the search for traces finds none");
    site.deploy(&chart(), &["--reuse-values", "--set=cleanup=true"])?;
    site.helm("uninstall", &[])?;
    patiently(|| {
        ensure!(site.agents()?.is_empty(), "the chart's pods are still there");
        Ok(())
    })?;
    check_clean(site, untouched)?;
    site.add_pod("afterwards", Place::FIRST, &[], 0)?;
    site.wait_for_pod("afterwards")
}

/// As on nodes that have no chart.
fn serve_from_deb(site: &Site, untouched: &[String]) -> Result<()> {
    site.run(&format!("install -D {KUBECONFIG} /etc/tidegate/kubeconfig; systemctl enable --now tidegate"))?;
    traffic::wait_for_servers(site)?;
    check_far(site)?;
    // A lookup that began with no agent takes a while to fail.
    patiently(|| traffic::check_pods(site, Mark::next(site)?))?;
    site.run("systemctl disable --now tidegate; tidegate cleanup; dpkg --purge tidegate")?;
    // It began behind the gate, whose program is gone.
    output_of(&mut site.kubectl(&["delete", "pod", "confined", "--timeout=2m"]))?;
    check_clean(site, untouched)
}

/// Waits until each node has one pod of the chart, which has that tag, has taken over, and has never restarted.
fn await_agents(site: &Site, tags: [&str; 2], layouts: [&str; 2]) -> Result<()> {
    let pods = patiently(|| {
        let mut pods = site.agents()?;
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        let images =
            Vec::from_iter(pods.iter().filter_map(|pod| pod["spec"]["containers"][0]["image"].as_str()));
        let has_tags = images.iter().filter_map(|image| image.rsplit(':').next()).eq(tags);
        ensure!(
            has_tags && pods.iter().all(is_ready),
            "the chart's pods have {images:?}, or one is not ready"
        );
        ensure!(site.run("readlink /sys/fs/bpf/tidegate/layout")? == layouts, "a node has another layout");
        site.run(&format!("tidegate status; grep tidegate {}", CONFLIST.0))?;
        Ok(pods)
    })?;
    for status in pods.iter().map(|pod| &pod["status"]) {
        let mut containers = status["containerStatuses"].as_array().into_iter().flatten();
        ensure!(containers.all(|container| container["restartCount"] == 0), "it has restarted: {status}");
    }
    Ok(())
}

/// From outside at its NodePort, and from the node at its ClusterIP.
fn check_far(site: &Site) -> Result<()> {
    let from_outside = traffic::ask(site, Place::FIRST, FAR_PORT)?;
    let from_node =
        site.guest(Place::FIRST).run(&format!("echo who | busybox nc -w 10 {}", FAR.replace(':', " ")))?;
    ensure!(from_outside == FAR_BACKEND && from_node.starts_with(FAR_BACKEND), "{from_outside}, {from_node}");
    Ok(())
}

fn check_clean(site: &Site, untouched: &[String]) -> Result<()> {
    // The kernel releases a program a little after its last pin.
    tidegate_lab::eventually(|| {
        let traces = site.run(TRACES)?;
        ensure!(
            traces == untouched,
            "the nodes have:\n{traces:#?}\nand before Tidegate they had:\n{untouched:#?}"
        );
        Ok(())
    })?;
    ensure!(traffic::ask(site, Place::FIRST, FAR_PORT).is_err(), "the NodePort still answers");
    Ok(())
}
