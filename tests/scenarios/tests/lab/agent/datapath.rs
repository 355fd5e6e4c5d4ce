//! Which way packets go through a node, and that they arrive whole.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Netns, Options, TIMEOUT, Transport, UPLINK, Xdp, output_of};
use tidegate_scenarios::Lab;

use super::{WEB_WORKS, web_lab};

const REQUESTS: u64 = 20;

/// Packets on node a.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Counts {
    xdp: u64,
    tc: u64,
    routed: u64,
    netfilter: u64,
}

impl Counts {
    fn read(lab: &Lab) -> Result<Self> {
        let paths = lab.agent(Node::A).metrics()?.by("path", "tidegate_packets_total")?;
        let node = &lab.cluster.node(Node::A).netns;
        let rules = output_of(node.command("nft").arg("list ruleset"))?;
        let netfilter = word_after("packets", &rules)?.parse()?;
        Ok(Self { xdp: paths["xdp"], tc: paths["tc"], routed: routed(node)?, netfilter })
    }

    /// What new connections from outside add, in each family.
    fn of_requests(lab: &Lab, transport: Transport, target: &str) -> Result<Self> {
        let before = Self::read(lab)?;
        for family in Family::ALL {
            for _ in 0..REQUESTS {
                lab.cluster.outside.ask(transport, lab.target(target, 80, family)?, TIMEOUT)?.answer()?;
            }
        }
        let after = Self::read(lab)?;
        Ok(Self {
            xdp: after.xdp - before.xdp,
            tc: after.tc - before.tc,
            routed: after.routed - before.routed,
            netfilter: after.netfilter - before.netfilter,
        })
    }
}

fn routed(node: &Netns) -> Result<u64> {
    let read = |file| node.run(|| fs::read_to_string(format!("/proc/thread-self/net/{file}")));
    let snmp = read("snmp")?;
    let mut rows = snmp.lines().map(str::split_whitespace);
    let mut columns = rows.next().context("no names")?.zip(rows.next().context("no values")?);
    let ipv4: u64 = columns.find(|(name, _)| *name == "ForwDatagrams").context("no counter")?.1.parse()?;
    Ok(ipv4 + word_after("Ip6OutForwDatagrams", &read("snmp6")?)?.parse::<u64>()?)
}

fn word_after<'a>(word: &str, text: &'a str) -> Result<&'a str> {
    text.split_whitespace().skip_while(|other| *other != word).nth(1).with_context(|| format!("no {word}"))
}

/// Neighbours are resolved, and netfilter counts what comes in by the uplink.
fn counting_lab(xdp: Xdp) -> Result<Lab> {
    let mut lab = web_lab(xdp)?;
    let rules = format!(
        "add table inet lab; add chain inet lab seen {{ type filter hook prerouting priority raw; }}; \
         add rule inet lab seen iifname {UPLINK} meta l4proto {{ tcp, udp }} counter"
    );
    output_of(lab.cluster.node(Node::A).netns.command("nft").arg(rules))?;
    lab.expect(&["outside -> remote@lb:80/udp = far"])?;
    Ok(lab)
}

/// A request and a reply, in each family.
const DATAGRAMS: u64 = 4 * REQUESTS;

#[test]
fn xdp_forwards_both_directions_past_the_stack() -> Result<()> {
    let lab = counting_lab(Xdp::Native)?;
    let ordinary = Counts::of_requests(&lab, Transport::Udp, "near")?;
    assert_eq!((ordinary.xdp, ordinary.routed, ordinary.netfilter), (0, DATAGRAMS, DATAGRAMS / 2));

    let started = Instant::now();
    let mut by_tc = 0;
    for target in ["remote@node-a", "remote@lb"] {
        let udp = Counts::of_requests(&lab, Transport::Udp, target)?;
        assert_eq!((udp.xdp + udp.tc, udp.routed, udp.netfilter), (DATAGRAMS, 0, 0), "{target}");
        assert!(udp.xdp >= DATAGRAMS / 2, "{udp:?}");
        by_tc += udp.tc;
    }
    let tcp = Counts::of_requests(&lab, Transport::Tcp, "remote@node-a")?;
    assert!(tcp.xdp > 2 * DATAGRAMS, "{tcp:?}");
    assert_eq!((tcp.routed, tcp.netfilter), (0, 0));
    // So that the kernel keeps its neighbours fresh, tc gets a packet for each every other second.
    let (next_hops, turns) = (4, 2 + started.elapsed().as_secs() / 2);
    assert!(by_tc + tcp.tc <= next_hops * turns, "{by_tc} and {tcp:?}");
    Ok(())
}

#[test]
fn tc_does_the_same_without_xdp() -> Result<()> {
    let lab = counting_lab(Xdp::Off)?;
    let udp = Counts::of_requests(&lab, Transport::Udp, "remote@node-a")?;
    assert_eq!(udp, Counts { xdp: 0, tc: DATAGRAMS, routed: 0, netfilter: 0 });
    Ok(())
}

#[test]
fn auto_mode_serves_on_a_veth_whose_far_end_takes_no_xdp_frames() -> Result<()> {
    let mut lab = web_lab(Xdp::Auto)?;
    // The first round resolves the neighbours, and only then could XDP forward.
    lab.expect(WEB_WORKS)?;
    lab.expect(WEB_WORKS)
}

fn bulk_transfers_arrive_intact(xdp: Xdp, pod_offloads: bool) -> Result<()> {
    let lab = web_lab(Options { xdp, pod_offloads })?;
    let mut data = vec![0; 4 << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);
    for (client, target) in [
        ("client", "local"),
        ("client", "remote"),
        ("near", "local"),
        ("outside", "local@node-a"),
        ("outside", "remote@node-a"),
    ] {
        for family in Family::ALL {
            let connection = lab.host(client)?.open(Transport::Tcp, None, lab.target(target, 80, family)?)?;
            let path = format!("{client} -> {target} over {family:?}");
            assert!(connection.echo(&data).context(path.clone())? == data, "{path}: the data changed");
        }
    }
    Ok(())
}

#[test]
fn bulk_through_xdp_with_offloads() -> Result<()> {
    bulk_transfers_arrive_intact(Xdp::Native, true)
}

#[test]
fn bulk_through_xdp_without_offloads() -> Result<()> {
    bulk_transfers_arrive_intact(Xdp::Native, false)
}

#[test]
fn bulk_through_tc_with_offloads() -> Result<()> {
    bulk_transfers_arrive_intact(Xdp::Off, true)
}

#[test]
fn bulk_through_tc_without_offloads() -> Result<()> {
    bulk_transfers_arrive_intact(Xdp::Off, false)
}
