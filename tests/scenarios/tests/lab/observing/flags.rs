//! The `--policy-` flags.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Network, SILENCE, TIMEOUT, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{has_line, printed, restart, send, shop, shop_on};

const ONLY_81: &str =
    "policies: {web: {podSelector: {matchLabels: {app: web}}, ingress: [{ports: [{port: 81}]}]}}";

#[test]
fn audit_mode_lets_through_what_it_reports() -> Result<()> {
    let mut lab = shop(&["--policy-audit"])?;
    for target in ["shop", "client"] {
        assert_eq!(send(&lab, "stranger", target, TIMEOUT)?, 2);
    }
    let table = printed(&lab, "policies")?;
    assert!(has_line(&table, &["Would drop", " 4 policy_egress", " 4 policy_ingress"]), "{table}");
    restart(&mut lab, &["--policy-audit=false"])?;
    lab.expect(&["stranger -> shop:80 = dropped", "stranger -> client:80 = dropped"])
}

#[test]
fn denied_connections_are_refused_on_a_routed_network() -> Result<()> {
    refused_wherever_the_client_is(Network::Routed)
}

#[test]
fn denied_connections_are_refused_on_a_bridge_with_an_overlay() -> Result<()> {
    refused_wherever_the_client_is(Network::Vxlan)
}

fn refused_wherever_the_client_is(network: Network) -> Result<()> {
    let mut lab = shop_on(network, &["--policy-reject"])?;
    lab.expect(&[
        "stranger -> client:80 = refused",
        "stranger -> web:80 = refused",
        "stranger -> shop:80 = refused",
        "faraway -> shop:80 = refused",
        "outside -> shop@node-a:80 = refused",
        "outside -> shop@node-b:80 = refused",
        "client -> shop:80 on cut = web",
        "client -> web:81/tcp on spared = web",
    ])?;
    // The refusals now have to pass an egress policy that allows nothing.
    lab.play(&ONLY_81.replace("ingress:", "policyTypes: [Ingress, Egress], ingress:"))?;
    lab.expect(&[
        "client -> shop:80 on cut = refused",
        "faraway -> shop:80 = refused",
        "client -> web:81/tcp on spared = web",
    ])
}

#[test]
fn open_connections_can_be_kept_through_a_change() -> Result<()> {
    let mut lab = shop(&["--policy-keep-connections"])?;
    lab.expect(&["client -> shop:80 on kept = web"])?;
    lab.play(ONLY_81)?;
    lab.expect(&["client -> shop:80 on kept = web", "client -> shop:80 = dropped"])?;
    restart(&mut lab, &[])?;
    lab.expect(&["client -> shop:80 on kept = dropped"])
}

#[test]
fn netfilter_sees_the_copied_mark() -> Result<()> {
    let lab = shop(&["--policy-mark-bits", "0x10000,0x20000"])?;
    let rules = "add table inet marks; add chain inet marks forward { type filter hook forward priority 0; }; \
                 add rule inet marks forward udp dport 8080 meta mark 0x10000 counter";
    let nft = |lab: &Lab, line| output_of(lab.cluster.node(Node::A).netns.command("nft").arg(line));
    nft(&lab, rules)?;
    // Only the stranger has an egress rule to mark its packets.
    assert_eq!([send(&lab, "client", "shop", TIMEOUT)?, send(&lab, "stranger", "shop", SILENCE)?], [2, 0]);
    let listed = nft(&lab, "list table inet marks")?;
    assert!(listed.contains("counter packets 2 "), "{listed}");
    Ok(())
}

#[test]
fn only_the_pods_that_the_operator_names_may_send_from_other_addresses() -> Result<()> {
    let mut lab = shop(&["--policy-any-source", "default:name in (client)", "--policy-any-source", "vpn"])?;
    // The node would not answer an ARP request from the other address.
    lab.expect(&["client -> web:81/tcp = web", "stranger -> web:81/tcp = web"])?;
    let (routed, port) = ("10.244.1.99", 7000);
    let target = SocketAddr::new(lab.host("web")?.ip(Family::V4), 53);
    for pod in ["stranger", "client"] {
        let netns = &lab.host(pod)?.netns;
        netns.ip(&format!("address add {routed}/32 dev lo"))?;
        netns.run(|| UdpSocket::bind((routed, port))?.send_to(b"who\n", target))?;
    }
    eventually(|| {
        let flows = printed(&lab, &format!("flows --ip {routed} --pod default/client"))?;
        let spoofed = lab.agent(Node::A).metrics()?.by("reason", "tidegate_drops_total")?["spoofed_source"];
        ensure!(
            has_line(&flows, &[routed, "egress", "allow"]) && spoofed == 1,
            "{spoofed} dropped, and\n{flows}"
        );
        Ok(())
    })
}
