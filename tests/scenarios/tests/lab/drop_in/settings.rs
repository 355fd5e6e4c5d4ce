//! kube-proxy's flags and configuration file, and what they do to traffic.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tidegate_lab::address::{LOAD_BALANCERS, Node, OUTSIDE, PODS, SERVICES, WIRE};
use tidegate_lab::{ApiServer, Family, Host, SILENCE, Source, TIMEOUT, Transport, UPLINK, output_of};

use super::node::*;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn kube_proxy(node: &TestNode) -> Result<Command> {
    let programs =
        std::env::var_os("TIDEGATE_PROGRAMS").context("set TIDEGATE_PROGRAMS, or use `cargo xtask test`")?;
    Ok(node.host().netns.command(PathBuf::from(programs).join("kube-proxy")))
}

#[test]
fn every_flag_and_field_of_the_real_kube_proxy_is_accepted_and_documented() -> Result<()> {
    let node = TestNode::new(&[])?;
    let page = include_str!("../../../../../docs/configuration.md");
    let help = output_of(kube_proxy(&node)?.arg("--help"))?;
    let mut flags = Vec::new();
    for line in help.lines().filter(|line| line.starts_with("      --") || line.starts_with("  -v")) {
        let mut words = line.trim_start_matches("  -v,").trim_start().split(' ');
        let flag = words.next().unwrap_or_default();
        assert!(page.contains(&format!("`{flag}`")), "docs/configuration.md lacks {flag}");
        let value = match words.next() {
            Some("") => "true",
            Some("duration") => "1m0s",
            Some("int32" | "Level") => "1",
            _ => "",
        };
        flags.push(format!("{flag}={value}"));
    }
    assert!(flags.len() > 50, "{help}");
    flags.retain(|flag| !flag.starts_with("--write-config-to"));
    output_of(node.agent_command("--write-config-to ours.json").args(flags))?;

    output_of(kube_proxy(&node)?.arg("--write-config-to").arg(node.path("theirs.yaml")))?;
    output_of(&mut node.agent_command("--config theirs.yaml --write-config-to from-theirs.json"))?;
    // Unlike ours, its file spells out these defaults.
    let conntrack = "--conntrack-max-per-core=32768 --conntrack-min=131072 \
        --conntrack-tcp-timeout-established=24h --conntrack-tcp-timeout-close-wait=1h";
    output_of(&mut node.agent_command(&format!("{conntrack} --write-config-to defaults.json")))?;
    let read = |name| fs::read_to_string(node.path(name));
    assert_eq!(read("from-theirs.json")?, read("defaults.json")?);
    Ok(())
}

#[test]
fn a_file_is_put_in_force_and_a_misspelt_one_is_refused() -> Result<()> {
    let mut node = TestNode::new(&[])?;
    let fields = "mode: nftables\nhostnameOverride: other\nmetricsBindAddress: 127.0.0.1:9249\noomScoreAdj: 9\n\
        conntrack: {min: 9000000, udpTimeout: 45s, tcpCloseWaitTimeout: 0s, tcpBeLiberal: true}";
    fs::write(node.path("config.conf"), format!("{HEAD}{fields}"))?;
    node.start("--config=config.conf --hostname-override=Node-A --v=2 --logging-format=json")?;
    assert_eq!(node.local_page(9249, "/proxyMode")?.body, "nftables");
    let configz: Value = serde_json::from_str(&node.local_page(9249, "/configz")?.body)?;
    let settings = &configz["kubeproxy.config.k8s.io"];
    assert_eq!(settings["HostnameOverride"], "node-a");
    assert_eq!(settings["NodePortAddresses"], json!(["primary"]));
    assert_eq!(node.log()?.matches("has no effect").count(), 1);
    assert!(node.log()?.contains("oomScoreAdj"));
    let read = |name| {
        node.host().netns.run(|| fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}")))
    };
    let names = ["udp_timeout", "tcp_timeout_close_wait", "tcp_timeout_established", "tcp_be_liberal"];
    assert_eq!(names.map(read).into_iter().collect::<Result<String, _>>()?, "45\n60\n86400\n1\n");
    // A namespace cannot size the machine's table.
    assert!(
        node.status()?["problems"].to_string().contains("cannot set net.netfilter.nf_conntrack_max=9000000")
    );

    let failed = node.agent_command("--logging-format=json --kubeconfig=absent").output()?;
    let lines = node.log()? + str::from_utf8(&failed.stderr)?;
    let lines = lines.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    assert!(
        lines.iter().all(|line| line["timestamp"].is_string() && line["message"].is_string()),
        "{lines:?}"
    );
    assert!(!failed.status.success() && lines[lines.len() - 1]["level"] == "ERROR", "{lines:?}");

    fs::write(node.path("config.conf"), format!("{HEAD}iptables: {{masqueradeAl: true}}"))?;
    let error = output_of(&mut node.agent_command("--config=config.conf --init-only")).unwrap_err();
    assert!(error.to_string().contains("iptables.masqueradeAl:"), "{error}");
    Ok(())
}

fn source_seen(client: &Host) -> Result<IpAddr> {
    Ok(client.ask(Transport::Tcp, (CLUSTER_IP, 80).into(), TIMEOUT)?.answer()?.peer.ip())
}

#[test]
fn the_detection_mode_decides_who_is_masqueraded() -> Result<()> {
    let (client, backend) = (Node::A.pods().host(10), Node::A.pods().host(11));
    let mut node = TestNode::new(&[node_object(), web_service(), web_slice(Node::A, backend)])?;
    let _backend = node.cluster.add_pod("web", Node::A, backend)?;
    let pod = node.cluster.add_pod("client", Node::A, client)?;
    node.cluster.outside.netns.ip(&format!(
        "route add {} via {}",
        SERVICES.cidr(Family::V4),
        Node::A.address()
    ))?;
    let gateway = Node::A.gateway();
    for (flags, sources) in [
        ("", [client, OUTSIDE]),
        (&format!("--cluster-cidr={} --masquerade-all=true", PODS.dual_stack()), [gateway, gateway]),
        ("--detect-local-mode=NodeCIDR", [client, gateway]),
        ("--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=veth", [client, gateway]),
    ] {
        node.start(flags)?;
        assert_eq!([source_seen(&pod)?, source_seen(&node.cluster.outside)?], sources, "{flags}");
    }
    Ok(())
}

#[test]
fn addresses_and_ports_can_be_narrowed_and_all_cleaned_up() -> Result<()> {
    let (backend, second, external) = (Node::A.pods().host(10), WIRE.host(50), LOAD_BALANCERS.host(9));
    let mut service = web_service();
    service["spec"]["externalIPs"] = json!([external]);
    let mut node = TestNode::new(&[node_object(), service, web_slice(Node::A, backend)])?;
    let _backend = node.cluster.add_pod("web", Node::A, backend)?;
    node.host().netns.ip(&format!("address add {second}/24 dev {UPLINK}"))?;

    for (flags, on_primary, on_second, on_external, on_localhost) in [
        ("--nodeport-addresses=all,primary", true, true, true, true),
        ("--nodeport-addresses=primary", true, false, true, false),
        ("--proxy-mode=nftables --nodeport-addresses=localhost,primary", true, false, true, true),
        (&format!("--nodeport-addresses=primary,{second}/32"), true, true, true, false),
        (&format!("--nodeport-addresses={second}/32 --external-ips=false"), false, true, false, false),
    ] {
        node.start(&format!("{flags} --healthz-bind-address="))?;
        assert!(!node.log()?.contains('\x1b'), "the log has colours in a file");
        let outcome = node.host().ask(Transport::Tcp, (Ipv4Addr::LOCALHOST, NODE_PORT).into(), TIMEOUT)?;
        assert_eq!(outcome.answer().is_ok(), on_localhost, "localhost with {flags:?}");
        let assert_served = |address: Ipv4Addr, port, expected| {
            let wait = if expected { TIMEOUT } else { SILENCE };
            let outcome = node.cluster.outside.ask(Transport::Tcp, (address, port).into(), wait)?;
            assert_eq!(outcome.answer().is_ok(), expected, "{address} with {flags:?}");
            anyhow::Ok(())
        };
        assert_served(external, 80, on_external)?;
        for (address, expected) in [(Node::A.address(), on_primary), (second, on_second)] {
            assert_served(address, NODE_PORT, expected)?;
            if expected {
                await_status(200, || node.check(address.into()))?;
            } else {
                assert!(is_refused(node.check(address.into())), "{address} with {flags:?}");
            }
        }
        assert!(is_refused(node.local_page(HEALTH_PORT, "/healthz")));
    }

    node.stop();
    let agent = node.agent_command("--manifests objects.json");
    let mut read_only = Command::new("unshare");
    read_only.args(["--mount", "sh", "-c", r#"mount --bind -o ro node-a node-a && exec "$@""#, "sh"]);
    let error =
        output_of(read_only.arg(agent.get_program()).args(agent.get_args()).current_dir(node.path("")));
    assert!(error.as_ref().is_err_and(|it| it.to_string().contains("Read-only file system")), "{error:?}");

    assert!(output_of(&mut node.agent_command("--cleanup"))?.starts_with("removed"));
    assert!(output_of(&mut node.agent_command("--cleanup=true"))?.starts_with("nothing to remove"));
    Ok(())
}

#[test]
fn master_replaces_the_kubeconfigs_server_and_a_missing_node_is_not_eligible() -> Result<()> {
    let mut node = TestNode::new(&[])?;
    let mut api = ApiServer::new(&node.cluster)?;
    api.start()?;
    let Source::Kubeconfig(path) = api.source() else { bail!("an API server has a kubeconfig") };
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(&path)?)?;
    let closed_port = json!("https://127.0.0.1:1");
    let server = std::mem::replace(&mut kubeconfig["clusters"][0]["cluster"]["server"], closed_port);
    fs::write(&path, kubeconfig.to_string())?;
    fs::write(node.path("config.conf"), format!("{HEAD}clientConnection: {{kubeconfig: {path:?}}}"))?;

    node.start_with_source(&format!(
        "--config config.conf --master {}",
        server.as_str().unwrap_or_default()
    ))?;
    assert_eq!(node.local_page(HEALTH_PORT, "/healthz")?.status, 503);
    api.create(&[node_object()])?;
    await_status(200, || node.local_page(HEALTH_PORT, "/healthz")).map(drop)
}
