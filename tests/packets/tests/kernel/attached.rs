//! The real agent on a kernel other than the machine's: tc filters in place of links on Linux 6.1, and VLANs.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, Range, SERVICES, in_family, twins};
use tidegate_lab::objects::{self, Port, endpoint, manifest};
use tidegate_lab::{
    Agent, Cluster, Family, Host, Netns, Outcome, SILENCE, Source, TIMEOUT, Transport, UPLINK, Xdp,
    output_of, tidegate_binary,
};

const VLAN: Range = Range(Ipv4Addr::new(192, 168, 105, 0), 24);
const NEAR_PORT: u16 = 30001;
const FAR_PORT: u16 = 30002;

#[test]
#[ignore = "it needs the 8021q module, so it runs in the guest"]
fn the_agent_serves_and_filters_on_a_vlan_and_leaves_nothing_behind() -> Result<()> {
    let cluster = Cluster::new(Xdp::Native)?;
    let node = cluster.node(Node::A);
    let client = cluster.add_pod("client", Node::A, Node::A.pods().host(10))?;
    let near = cluster.add_pod("near", Node::A, Node::A.pods().host(11))?;
    let far = cluster.add_pod("far", Node::B, Node::B.pods().host(10))?;
    let manifests = cluster.folder().join("objects.yaml");
    fs::write(&manifests, [service(&near, NEAR_PORT), service(&far, FAR_PORT), only_8080(&near)].concat())?;

    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(manifests));
    agent.start()?;
    agent.wait_ready()?;
    let traffic_is_right = || {
        for (backend, port) in [(&near, NEAR_PORT), (&far, FAR_PORT)] {
            reaches(&client, cluster_ip(port), 80, backend)?;
            reaches(node, cluster_ip(port), 80, backend)?;
            reaches(&cluster.outside, node.address, port, backend)?;
        }
        let outcome = client.ask(Transport::Udp, (near.address, 81).into(), SILENCE)?;
        ensure!(outcome == Outcome::Silence, "policy lets through {outcome:?}");
        Ok(())
    };
    traffic_is_right()?;
    agent.kill();
    traffic_is_right().context("with no agent")?;
    agent.start()?;
    agent.wait_ready()?;
    traffic_is_right().context("after a restart")?;

    // It runs on tc, behind the XDP program of the device that carries it.
    let tagged = join_vlan(&cluster)?;
    agent.wait_for_uplink("tagged")?;
    for tags in ["txvlan on rxvlan on", "txvlan off rxvlan off"] {
        for host in [node, &cluster.outside] {
            host.netns.offloads(UPLINK, tags)?;
        }
        for (backend, port) in [(&near, NEAR_PORT), (&far, FAR_PORT)] {
            reaches(&tagged, VLAN.host(1), port, backend).context(tags)?;
        }
    }

    agent.stop()?;
    output_of(&mut agent.command("cleanup"))?;
    let qdiscs = output_of(node.netns.command("tc").args(["qdisc", "show"]))?;
    ensure!(!qdiscs.contains("clsact"), "cleanup left:\n{qdiscs}");
    reaches(&client, near.address, 81, &near).context("after cleanup")
}

/// `cargo xtask test --kernels` also runs it on Linux 5.10.
#[test]
fn doctor_names_what_the_kernel_lacks() -> Result<()> {
    let report = Netns::new()?.command(tidegate_binary()?).args(["doctor", "-o", "json"]).output()?;
    let kernel = serde_json::from_slice::<Value>(&report.stdout)?["checks"][0].take();
    if fs::read_to_string("/proc/sys/kernel/osrelease")?.starts_with("5.10.") {
        let lacks = "this kernel lacks the helper bpf_ktime_get_coarse_ns, the helper bpf_loop, \
            the helper bpf_xdp_get_buff_len";
        assert_eq!([&kernel["result"], &kernel["detail"]], ["fail", lacks]);
    } else {
        assert_eq!([&kernel["check"], &kernel["result"]], ["kernel", "ok"]);
    }
    Ok(())
}

/// Returns a client that reaches the node by the VLAN alone.
fn join_vlan(cluster: &Cluster) -> Result<Host> {
    for (host, number) in [(cluster.node(Node::A), 1), (&cluster.outside, 2)] {
        let address = Range(VLAN.host(number), VLAN.1);
        host.netns.ip(&format!("link add link {UPLINK} name tagged up type vlan id 5"))?;
        host.netns.ip_batch(
            &Family::ALL.map(|family| format!("address add {} dev tagged", address.cidr(family))),
        )?;
    }
    let default_route =
        |family| format!("route add default via {} metric 2000", in_family(family, VLAN.host(2)));
    cluster.node(Node::A).netns.ip_batch(&Family::ALL.map(default_route))?;
    cluster.add_outside_host("tagged", VLAN.host(2))
}

fn reaches(client: &Host, address: Ipv4Addr, port: u16, backend: &Host) -> Result<()> {
    for family in Family::ALL {
        let target = SocketAddr::new(in_family(family, address), port);
        for transport in [Transport::Tcp, Transport::Udp] {
            let answer = client.ask(transport, target, TIMEOUT)?.answer();
            let answer = answer.with_context(|| format!("{} -> {target}, {transport:?}", client.name))?;
            ensure!(answer.server == backend.name, "{} answers at {target}", answer.server);
        }
    }
    Ok(())
}

fn cluster_ip(node_port: u16) -> Ipv4Addr {
    SERVICES.host((node_port % 100) as u8)
}

fn service(backend: &Host, node_port: u16) -> String {
    let (name, ports) = (&backend.name, Port::tcp(80).to(8080).node_port(node_port).and_udp());
    let slice = |family| objects::slice(name, family, &ports, [endpoint(backend.ip(family), None)]);
    manifest([
        objects::service(name, twins(cluster_ip(node_port)), &ports),
        slice(Family::V4),
        slice(Family::V6),
    ])
}

fn only_8080(pod: &Host) -> String {
    let spec = json!({"ingress": [{"ports": [{"port": 8080}, {"port": 8080, "protocol": "UDP"}]}]});
    manifest([objects::pod(&pod.name, twins(pod.address)), objects::policy("only-8080", spec)])
}
