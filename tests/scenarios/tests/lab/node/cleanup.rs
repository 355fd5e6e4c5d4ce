//! `tidegate cleanup` takes what is ours, and only that.

use std::fs;

use anyhow::Result;
use tidegate_lab::address::Node;
use tidegate_lab::{Cluster, Xdp, output_of};

use super::{assert_applies, idle_agent, lose_kernel_state, switches};

#[test]
fn cleanup_restores_sysctls_and_removes_the_snapshot_and_our_empty_qdiscs() -> Result<()> {
    let cluster = Cluster::new(Xdp::Off)?;
    let (mut agent, node) = (idle_agent(&cluster)?, &cluster.node(Node::A).netns);
    agent.start()?;
    agent.wait_ready()?;
    for pin_dir in [agent.pin_dir.clone(), agent.pin_dir.with_file_name("mistyped")] {
        let mut command = node.command(tidegate_lab::tidegate_binary()?);
        command.args(["cleanup", "--pin-dir"]).arg(pin_dir).arg("--state-dir").arg(&agent.state_dir);
        assert!(format!("{:#}", output_of(&mut command).unwrap_err()).contains("an agent is running"));
    }
    lose_kernel_state(&cluster, &mut agent)?;
    let file = tidegate::source::snapshot::path(&agent.state_dir);
    let snapshot = fs::read(&file)?;
    let put_back = || fs::create_dir_all(&agent.state_dir).and_then(|()| fs::write(&file, &snapshot));
    let clean_up = || {
        let text = output_of(&mut agent.command("cleanup"))?;
        assert!(!agent.state_dir.exists() && !agent.pin_dir.exists(), "{text}");
        anyhow::Ok(text)
    };
    // After a reboot, only files are left.
    clean_up()?;

    put_back()?;
    assert_applies(&agent, &[], "wrote");
    // This kernel needs no qdisc, so these stand for what the agent adds and notes on an older one.
    let tc = |arguments: &str| output_of(node.command("tc").args(arguments.split(' ')));
    for (index, name) in [(101, "ours"), (102, "shared"), (103, "theirs")] {
        node.ip(&format!("link add {name} index {index} type bridge"))?;
        tc(&format!("qdisc add dev {name} clsact"))?;
    }
    tc("filter add dev shared egress u32 match u32 0 0")?;
    for index in [101, 102, 104] {
        fs::create_dir(agent.pin_dir.join(format!("links/{index}-clsact")))?;
    }
    clean_up()?;
    for (name, stays) in [("ours", false), ("shared", true), ("theirs", true)] {
        assert_eq!(tc(&format!("qdisc show dev {name}"))?.contains("clsact"), stays, "{name}");
    }
    assert_eq!(switches(&cluster)?, [false; 3]);

    put_back()?;
    assert_applies(&agent, &[], "wrote");
    let _pod = cluster.add_pod("pod", Node::A, Node::A.pods().host(10))?;
    assert!(clean_up()?.contains("net.ipv4.ip_forward stays on"));
    assert_eq!(switches(&cluster)?, [false, true, true]);
    Ok(())
}
