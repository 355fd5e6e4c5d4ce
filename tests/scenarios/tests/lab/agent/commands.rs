//! What the commands print for a running node, and when they cannot run.

use std::fs;

use anyhow::Result;
use serde_json::Value;
use tidegate_lab::address::Node;
use tidegate_lab::{Cluster, Daemon, Family, UPLINK, Xdp, output_of, tidegate_binary};
use tidegate_scenarios::Lab;

use super::web_lab;

/// The table and the JSON must both mention each of `facts`.
fn assert_reports(lab: &Lab, subcommand: &str, facts: &[&str]) -> Result<()> {
    let table = output_of(&mut lab.agent(Node::A).command(subcommand))?;
    let json = output_of(lab.agent(Node::A).command(subcommand).args(["-o", "json"]))?;
    assert!(serde_json::from_str::<Value>(&table).is_err(), "not a table: {table}");
    serde_json::from_str::<Value>(&json)?;
    for fact in facts {
        assert!(table.contains(fact) && json.contains(fact), "no {fact} in both of:\n{table}\n{json}");
    }
    Ok(())
}

#[test]
fn status_names_the_node_its_uplink_and_its_maps() -> Result<()> {
    assert_reports(&web_lab(Xdp::Native)?, "status", &["node-a", UPLINK, "frontends"])
}

#[test]
fn services_lists_frontends_and_backends() -> Result<()> {
    let lab = web_lab(Xdp::Off)?;
    for family in Family::ALL {
        let address = |name, port| lab.target(name, port, family).map(|target| target.ip().to_string());
        let node_port = lab.target("remote@node-a", 80, family)?.port().to_string();
        let (cluster_ip, balancer) = (address("remote", 80)?, address("remote@lb", 80)?);
        assert_reports(
            &lab,
            "services",
            &["remote", &cluster_ip, &balancer, &node_port, &address("far", 8080)?],
        )?;
    }
    Ok(())
}

/// What an agent that must fail prints. It runs behind `wrapper`, with its pins in an ordinary folder.
fn complaint(wrapper: &[&str]) -> Result<String> {
    let cluster = Cluster::new(Xdp::Off)?;
    let path = |name: &str| cluster.folder().join(name);
    fs::create_dir(path("manifests"))?;
    let mut command = cluster.node(Node::A).netns.command("unshare");
    command.arg("--mount").args(wrapper).arg(tidegate_binary()?).args(["agent", "--node-name", "node-a"]);
    for name in ["manifests", "pin-dir", "state-dir"] {
        command.arg(format!("--{name}")).arg(path(name));
    }
    command.env_remove("RUST_BACKTRACE");
    assert_eq!(Daemon::start(command, &path("log"))?.wait()?.code(), Some(1));
    Ok(fs::read_to_string(path("log"))?)
}

#[test]
fn without_privileges_the_agent_says_which_it_needs() -> Result<()> {
    let text = complaint(&["setpriv", "--bounding-set=-all", "--inh-caps=-all"])?;
    assert!(text.contains("root") && text.contains("CAP_"), "{text}");
    Ok(())
}

#[test]
fn off_bpffs_the_agent_says_how_to_mount_it() -> Result<()> {
    let text = complaint(&[])?;
    assert!(text.contains("pin-dir") && text.contains("mount -t bpf"), "{text}");
    Ok(())
}
