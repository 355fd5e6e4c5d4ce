//! Agents, pods and manifests come and go.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tidegate_lab::address::{LOAD_BALANCERS, Node, SERVICES};
use tidegate_lab::{
    Agent, ApiServer, Cluster, Family, Outcome, SILENCE, TIMEOUT, Transport, UPLINK, Xdp, eventually,
    output_of, tidegate_binary,
};
use tidegate_scenarios::Lab;

use super::{WEB, WEB_WORKS, web_lab};

/// Everything below a folder, if it exists. A note about a veth counts without its version, which may yet change.
fn pins(folder: &Path) -> BTreeSet<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    if folder.ends_with("veths") {
        return paths.filter_map(|note| Some(note.to_str()?.rsplit_once('-')?.0.into())).collect();
    }
    paths.flat_map(|path| pins(&path).into_iter().chain([path])).collect()
}

#[test]
fn a_veth_gets_services_before_any_pod_names_it_and_takes_its_pins_along() -> Result<()> {
    let lab = web_lab(Xdp::Off)?;
    let pin_dir = &lab.agent(Node::A).pin_dir;
    let known = pins(pin_dir);
    let pod = lab.cluster.add_pod("unnamed", Node::A, Node::A.pods().host(99))?;
    for family in Family::ALL {
        let service = lab.target("remote", 80, family)?;
        let answer = eventually(|| pod.ask(Transport::Udp, service, SILENCE)?.answer())?;
        assert_eq!((answer.server.as_str(), answer.peer.ip()), ("far", pod.ip(family)));
    }
    eventually(|| {
        ensure!(!pins(pin_dir).is_subset(&known), "the new veth has no pins");
        Ok(())
    })?;
    drop(pod);
    eventually(|| {
        let left = &pins(pin_dir) - &known;
        ensure!(left.is_empty(), "still pinned: {left:?}");
        Ok(())
    })
}

#[test]
fn the_kernel_carries_on_alone_and_a_restart_writes_nothing() -> Result<()> {
    let open = ["client -> remote:80 on inner = far", "outside -> remote@lb:80 on outer = far"];
    let traffic = [WEB_WORKS, &open].concat();
    let mut lab = Lab::with_shared_api_server(Xdp::Native)?;
    lab.play(WEB)?;
    lab.expect(&traffic)?;

    lab.agents[0].kill();
    assert!(lab.agents[1].stop()?.success());
    lab.expect(&traffic)?;

    for agent in &mut lab.agents {
        agent.start()?;
        agent.wait_ready()?;
        let metrics = agent.metrics()?;
        let operations = metrics.by("map", "tidegate_map_operations_total")?;
        assert!(operations.values().all(|count| *count == 0), "{operations:?}");
        assert_ne!(metrics.sum("tidegate_map_entries")?, 0);
    }
    lab.expect(&traffic)?;
    lab.play("{policies: {no-strangers: null}, expect: ['stranger -> remote:80 = far']}")
}

#[test]
fn an_agent_is_not_ready_before_its_first_sync() -> Result<()> {
    let cluster = Cluster::new(Xdp::Off)?;
    let mut api = ApiServer::new(&cluster)?;
    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, api.source());
    agent.start()?;
    assert_eq!(eventually(|| agent.health("/readyz"))?, 503);

    api.start()?;
    api.create(&[
        serde_json::json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": Node::A.name()}}),
    ])?;
    agent.wait_ready()?;
    eventually(|| {
        ensure!(agent.health("/healthz")? == 200, "/healthz is not 200");
        Ok(())
    })
}

#[test]
fn a_bad_manifest_is_reported_and_its_last_good_version_stays() -> Result<()> {
    let lab = web_lab(Xdp::Off)?;
    let (agent, client, address) = (lab.agent(Node::A), lab.host("client")?, SERVICES.host(99));
    let external = LOAD_BALANCERS.host(99);
    let save = |port: &str| {
        let spec = format!("{{clusterIP: {address}, externalIPs: [{external}], ports: [{{port: {port}}}]}}");
        lab.save(
            "extra.yaml",
            &format!("apiVersion: v1\nkind: Service\nmetadata: {{name: shop}}\nspec: {spec}\n"),
        )
    };
    // The Service has no endpoints, so a port that is in force refuses, and any other is silent.
    let ask = |port: u16, wait| client.ask(Transport::Tcp, (external, port).into(), wait);
    let wait_for = |port, outcome: Outcome| {
        eventually(|| {
            ensure!(ask(port, SILENCE)? == outcome, "port {port} does not give {outcome:?}");
            Ok(())
        })
    };
    let status = || output_of(&mut agent.command("status"));
    let complains = |text: &str| {
        text.lines().any(|line| {
            ["extra.yaml", "default/shop", "spec.ports[0].port"].iter().all(|part| line.contains(part))
        })
    };
    save("80")?;
    wait_for(80, Outcome::Refused)?;

    save("eighty")?;
    eventually(|| {
        let (log, status) = (agent.log()?, status()?);
        ensure!(complains(&log) && complains(&status), "no complaint in both of:\n{log}\n{status}");
        Ok(())
    })?;
    assert_eq!(ask(80, TIMEOUT)?, Outcome::Refused);

    let file = save("81")?;
    wait_for(81, Outcome::Refused)?;
    wait_for(80, Outcome::Silence)?;
    eventually(|| {
        ensure!(!complains(&status()?), "the complaint stands");
        Ok(())
    })?;

    fs::remove_file(file)?;
    wait_for(81, Outcome::Silence)
}

#[test]
fn cleanup_removes_hooks_and_pins() -> Result<()> {
    let mut lab = web_lab(Xdp::Native)?;
    let has_xdp = |lab: &Lab| {
        lab.cluster.node(Node::A).netns.ip(&format!("link show {UPLINK}")).map(|link| link.contains("xdp"))
    };
    assert!(has_xdp(&lab)?);
    for agent in &mut lab.agents {
        agent.stop()?;
        output_of(&mut agent.command("cleanup"))?;
        assert_eq!(pins(&agent.pin_dir), BTreeSet::new());
    }
    // The kernel releases an unpinned link a little later.
    eventually(|| {
        ensure!(!has_xdp(&lab)?, "the uplink still has an XDP program");
        lab.expect(&[
            "stranger -> near:80 = near",
            "client -> local:80 = ignored",
            "outside -> local@lb:80 = ignored",
        ])
    })
}
