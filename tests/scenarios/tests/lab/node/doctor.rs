//! `tidegate doctor` on a sound node, and with one fault after another.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Output;

use anyhow::{Context, Result};
use serde_json::Value;
use tidegate_lab::address::Node;
use tidegate_lab::{Cluster, UPLINK, Xdp, output_of, tidegate_binary};

use super::{ACCEPT_LOCAL, idle_agent, switches};

struct Patient {
    cluster: Cluster,
    pin_dir: PathBuf,
}

impl Patient {
    /// Runs a line of shell in the node's namespace.
    fn run(&self, line: &str) -> Result<()> {
        let mut command = self.cluster.node(Node::A).netns.command("sh");
        output_of(command.args(["-ec", line]).env("XTABLES_LOCKFILE", self.cluster.folder().join("lock")))
            .map(drop)
    }

    fn doctor(&self, wrapper: &str, flags: &str) -> Result<Output> {
        let mut command = self.cluster.node(Node::A).netns.command("env");
        command.args(wrapper.split_whitespace()).arg(tidegate_binary()?).args(["doctor", "--pin-dir"]);
        Ok(command.arg(&self.pin_dir).args(flags.split_whitespace()).output()?)
    }

    /// The checks that are not ok, each as `RESULT: DETAIL: REMEDY`.
    fn complaints(&self, wrapper: &str, flags: &str) -> Result<BTreeMap<String, String>> {
        let output = self.doctor(wrapper, &format!("{flags} -o json"))?;
        let report: Value = serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
        let checks = report["checks"].as_array().context("no checks")?;
        assert_eq!(output.status.success(), checks.iter().all(|check| check["result"] != "fail"), "{report}");
        // The size of netfilter's table is the machine's, and may be anything.
        let faults = checks.iter().filter(|check| check["result"] != "ok" && check["check"] != "conntrack");
        let text =
            |check: &Value, field: &str| check[field].as_str().expect("a fault has every field").to_owned();
        let line = |check| ["result", "detail", "remedy"].map(|field| text(check, field)).join(": ");
        Ok(faults.map(|check| (text(check, "check"), line(check))).collect())
    }

    #[track_caller]
    fn assert_sound(&self, flags: &str) {
        assert_eq!(self.complaints("", flags).unwrap(), BTreeMap::new());
    }

    #[track_caller]
    fn assert_finds(&self, wrapper: &str, flags: &str, check: &str, words: &[&str]) {
        let complaints = self.complaints(wrapper, flags).unwrap();
        let has_words = |line: &String| words.iter().all(|word| line.contains(word));
        assert!(complaints.get(check).is_some_and(has_words), "{check} lacks {words:?} in {complaints:#?}");
    }
}

#[test]
fn each_fault_is_found_with_its_remedy() -> Result<()> {
    let cluster = Cluster::new(Xdp::Native)?;
    let mut agent = idle_agent(&cluster)?;
    let node = Patient { cluster, pin_dir: agent.pin_dir.clone() };
    node.assert_sound("");
    node.assert_sound("--xdp native");
    assert!(!node.pin_dir.exists() && !switches(&node.cluster)?[0], "it has changed the node");

    assert_eq!(node.complaints("setarch --uname-2.6", "")?, BTreeMap::new(), "it goes by the version");
    let unprivileged = "setpriv --bounding-set=-all --inh-caps=-all";
    node.assert_finds(unprivileged, "", "privileges", &["fail", "CAP_BPF", "sudo"]);
    node.assert_finds(unprivileged, "", "forward-policy", &["warn", "cannot tell", "as root"]);
    let elsewhere = format!("--pin-dir {}", node.cluster.folder().display());
    node.assert_finds("", &elsewhere, "bpffs", &["fail", "mount -t bpf"]);
    let [script, folder] = ["mount.sh", "read-only"].map(|name| node.cluster.folder().join(name));
    std::fs::write(&script, format!("mount --mkdir -t bpf -o ro bpf {}; exec \"$@\"", folder.display()))?;
    let (mounted, below) = (
        format!("unshare --mount sh -e {}", script.display()),
        format!("--pin-dir {}/pins", folder.display()),
    );
    node.assert_finds(&mounted, &below, "bpffs", &["fail", "read-only", "writable"]);
    node.assert_finds("", "--uplink eth9", "uplinks", &["warn", "no such interface", "--uplink"]);
    node.run("ip link add slow type bridge")?;
    node.assert_finds("", "--uplink slow --xdp native", "xdp:slow", &["fail", "no native XDP", "--xdp auto"]);
    node.assert_sound("--uplink slow");

    // Tidegate's own programs are no rivals.
    agent.start()?;
    agent.wait_ready()?;
    node.assert_sound("--xdp native");
    agent.stop()?;
    sysctls(&node)?;
    rules(&node)?;
    node.run(&format!("ln -sfn 999 {}/layout", node.pin_dir.display()))?;
    node.assert_finds("", "", "layout", &["fail", "999", "cleanup"]);

    output_of(&mut agent.command("cleanup"))?;
    node.cluster.occupy_xdp(Node::A, UPLINK)?;
    node.assert_finds("", "", "xdp:eth0", &["warn", "holds the hook", "xdp off"]);
    node.assert_finds("", "--xdp native", "xdp:eth0", &["fail", "holds the hook", "--xdp auto"]);
    let table = String::from_utf8(node.doctor("", "")?.stdout)?;
    for part in ["CHECK", "\nconntrack ", "\nRemedies:\n", "  xdp:eth0: stop its owner"] {
        assert!(table.contains(part), "no {part:?} in {table}");
    }
    Ok(())
}

fn sysctls(node: &Patient) -> Result<()> {
    let netns = &node.cluster.node(Node::A).netns;
    for (name, flags, check, result) in [
        (ACCEPT_LOCAL, "", "accept-local", "fail"),
        ("net.ipv4.ip_forward", "", "forwarding-ipv4", "fail"),
        ("net.ipv6.conf.all.forwarding", "", "forwarding-ipv6", "warn"),
        ("net.ipv6.conf.all.forwarding", "--cluster-cidr fd00::/64", "forwarding-ipv6", "fail"),
    ] {
        netns.sysctl(name, "0")?;
        node.assert_finds("", flags, check, &[result, &format!("sysctl -w {name}=1")]);
        netns.sysctl(name, "1")?;
    }
    netns.sysctl("net.ipv4.ip_local_port_range", "20000 60000")?;
    netns.sysctl("net.ipv4.ip_local_reserved_ports", "25000")?;
    node.assert_sound("");
    netns.sysctl("net.ipv4.ip_local_port_range", "2000 60000")?;
    node.assert_finds("", "", "source-ports", &["warn", "27999 ports", "reserved_ports=25000,1024-29999"]);
    node.assert_sound("--source-ports 61000-65535");
    netns.sysctl("net.ipv4.ip_local_reserved_ports", "25000,1024-29999")?;
    node.assert_sound("");
    Ok(())
}

fn rules(node: &Patient) -> Result<()> {
    for (harm, cure, check, word) in [
        ("iptables-nft -P FORWARD DROP", "iptables-nft -P FORWARD ACCEPT", "forward-policy", "ip filter"),
        (
            "ip6tables-legacy -P FORWARD DROP",
            "ip6tables-legacy -P FORWARD ACCEPT",
            "forward-policy",
            "ip6tables",
        ),
        (
            "iptables-legacy -P FORWARD DROP",
            "iptables-legacy -P FORWARD ACCEPT",
            "forward-policy",
            "iptables-legacy",
        ),
        ("iptables-nft -t nat -N KUBE-SERVICES", "iptables-nft -t nat -X", "kube-proxy", "ip nat"),
        ("iptables-legacy -t nat -N KUBE-SERVICES", "iptables-legacy -t nat -X", "kube-proxy", "legacy"),
        ("nft add table ip kube-proxy", "nft delete table ip kube-proxy", "kube-proxy", "--cleanup"),
        (
            "tc qdisc add dev eth0 clsact; tc filter add dev eth0 egress u32 match u32 0 0",
            "tc filter del dev eth0 egress",
            "tc-programs",
            "a u32 filter on eth0",
        ),
    ] {
        node.run(harm)?;
        // As in the image, it finds no other program, and has only the agent's capabilities.
        let confined =
            "setpriv --inh-caps=-all --bounding-set=-all,+bpf,+net_admin,+perfmon env PATH=/absent";
        node.assert_finds(confined, "", check, &["warn", word]);
        node.run(cure)?;
        node.assert_sound("");
    }
    Ok(())
}
