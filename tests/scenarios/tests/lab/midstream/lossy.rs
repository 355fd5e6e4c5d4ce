//! Real transfers over a path that loses packets.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytemuck::pod_read_unaligned;
use tidegate::bpf::RawMap;
use tidegate_common::table::Group;
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Transport, Xdp, output_of};
use tidegate_scenarios::{Lab, WEB};

#[test]
fn every_transfer_leaves_a_closed_record() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Native)?;
    lab.play(WEB)?;
    lab.host("far")?.netns.sysctl("net.ipv4.tcp_syncookies", "2")?;
    let rules = "add table inet lossy; add chain inet lossy forward { type filter hook forward priority 0; }; \
                 add rule inet lossy forward meta length > 200 numgen inc mod 50 == 0 drop";
    output_of(lab.host("node-b")?.netns.command("nft").arg(rules))?;
    let data = vec![7; 4 << 20];
    for path in ["client -> remote:80", "outside -> remote@node-a:80", "node-a -> remote:80"] {
        for family in Family::ALL {
            let (client, target) = lab.path(path, family)?;
            for _ in 0..6 {
                ensure!(lab.host(client)?.open(Transport::Tcp, None, target)?.echo(&data)? == data);
            }
        }
    }
    thread::sleep(Duration::from_secs(1));
    let mut lasting = Vec::new();
    for node in [Node::A, Node::B] {
        RawMap::open(&lab.agent(node).pin_dir.join("flow_table"))?.visit(|_, value| {
            let flows = pod_read_unaligned::<Group>(value).flows;
            lasting.extend(flows.iter().map(|flow| flow.life).filter(|life| life.is_lasting()));
        })?;
    }
    ensure!(lasting.is_empty(), "{} records are still lasting: {lasting:?}", lasting.len());
    Ok(())
}
