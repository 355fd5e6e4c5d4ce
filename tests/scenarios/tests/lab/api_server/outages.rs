//! The server is out of reach, silent, down or forgetful.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_lab::address::{API_SERVER, Node, SERVICES};
use tidegate_lab::{eventually, output_of};
use tidegate_scenarios::Lab;

use super::{await_status, failures, has_problem, is_up_to_date, lab_with_traffic, metric, restart_with};

const STALENESS: &str = "tidegate_api_staleness_seconds";
const SHUT: &str = "policies: {shut: {podSelector: {matchLabels: {name: spare}}}}";

fn url(port: u16) -> String {
    format!("https://{API_SERVER}:{port}")
}

fn await_traffic(lab: &mut Lab, lines: &[&str]) -> Result<()> {
    eventually(|| lab.expect(lines))
}

#[test]
fn what_went_while_the_server_was_down_and_compacted_is_gone_after_it() -> Result<()> {
    let (mut lab, traffic) = lab_with_traffic()?;
    lab.change("services: {old: {backends: [spare]}}")?;
    lab.change(SHUT)?;
    let port = lab.api()?.open_port(7001)?;
    restart_with(&mut lab, &["--master", &url(7001)])?;
    let before = await_status(&lab, is_up_to_date)?;

    drop(port);
    lab.change("{services: {old: null, new: {backends: [spare]}}, policies: {shut: null}}")?;
    lab.api()?.compact()?;
    lab.api()?.kill();
    let _port = lab.api()?.open_port(7001)?;
    let down = await_status(&lab, |status| status["apiServer"]["stalenessSeconds"].as_f64() > Some(1.0))?;
    assert!(has_problem(&down, "is unreachable") && down["objects"] == before["objects"], "{down}");
    assert!(metric(&lab, STALENESS)? >= 1);
    assert_eq!(lab.agent(Node::A).health("/livez")?, 200);
    lab.expect(&["client -> spare:80/udp = dropped"])?;

    lab.api()?.restart()?;
    await_status(&lab, is_up_to_date)?;
    await_traffic(&mut lab, &["client -> new:80 = spare"])?;
    let services = output_of(&mut lab.agent(Node::A).command("services"))?;
    assert!(services.contains("default/new") && !services.contains("default/old"), "{services}");
    assert_ne!(failures(&lab, "expired")?, 0);
    assert_eq!(metric(&lab, STALENESS)?, 0);
    traffic.finish()
}

#[test]
fn the_agent_goes_back_with_a_restored_etcd() -> Result<()> {
    let (mut lab, traffic) = lab_with_traffic()?;
    lab.play("services: {moving: {backends: [spare]}}")?;
    lab.change(SHUT)?;
    lab.api()?.back_up()?;
    // More than a starting server writes, so that it stays behind the agent's versions.
    let filler = |n| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{n}")}});
    lab.api()?.create(&Vec::from_iter((0..60).map(filler)))?;
    lab.play("{services: {moving: {backends: [stranger]}}, policies: {shut: null}}")?;
    lab.expect(&["client -> moving:80 = stranger", "client -> spare:80 = spare"])?;

    lab.api()?.restore()?;
    await_traffic(&mut lab, &["client -> moving:80/udp = dropped", "client -> spare:80/udp = dropped"])?;
    await_status(&lab, is_up_to_date)?;
    traffic.finish()
}

#[test]
fn silence_is_noticed_and_real_addresses_fail_over() -> Result<()> {
    let (mut lab, traffic) = lab_with_traffic()?;
    let kubeconfig = known_only_by_cluster_ip(&mut lab)?;
    let flags = ["--api-timeout=3", "--kubeconfig", &kubeconfig];
    restart_with(&mut lab, &flags)?;
    await_status(&lab, |status| has_problem(status, "give its real addresses with --master"))?;

    let ports = [7001, 7002, 7003];
    let masters = format!("--master={}", ports.map(url).join(","));
    let mut relays = Vec::new();
    for port in ports {
        relays.push((url(port), lab.api()?.open_port(port)?));
    }
    restart_with(&mut lab, &[&flags[..], &[&masters]].concat())?;
    await_status(&lab, |status| has_problem(status, "with --api-tls-name"))?;
    restart_with(&mut lab, &[&flags[..], &[&masters, "--api-tls-name=kubernetes"]].concat())?;

    let mut in_use = |lab: &Lab| {
        let status = await_status(lab, is_up_to_date)?;
        let found = relays.iter().position(|(url, _)| status["apiServer"]["address"] == *url);
        anyhow::Ok(relays.swap_remove(found.context("the address in use has failed")?).1)
    };
    let silent = in_use(&lab)?;
    silent.silence();
    lab.change(SHUT)?;
    await_traffic(&mut lab, &["client -> spare:80/udp = dropped"])?;
    assert!(lab.agent(Node::A).log()?.contains("silent or overloaded for 3 s"));

    drop(in_use(&lab)?);
    lab.play("{policies: {shut: null}, expect: ['client -> spare:80 = spare']}")?;
    assert!(metric(&lab, "tidegate_api_failovers_total")? >= 2);

    // With no address left, the agent keeps what it has and says how old that is.
    in_use(&lab)?.silence();
    await_status(&lab, |status| status["apiServer"]["stalenessSeconds"].as_f64() > Some(3.0))?;
    traffic.finish()
}

/// A kubeconfig with a ClusterIP that nothing serves, and a name that the certificate lacks.
fn known_only_by_cluster_ip(lab: &mut Lab) -> Result<String> {
    let path = lab.api()?.account_kubeconfig();
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(&path)?)?;
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    cluster["server"] = format!("https://{}", SERVICES.host(199)).into();
    cluster["tls-server-name"] = "other".into();
    fs::write(&path, kubeconfig.to_string())?;
    Ok(path.display().to_string())
}
