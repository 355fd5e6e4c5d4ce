//! `tidegate flows`, with and without `--follow`.

use std::fs;
use std::net::UdpSocket;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate::bpf::{LEASE, uptime};
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self, Edit};
use tidegate_lab::{Daemon, Family, SILENCE, TIMEOUT, eventually};
use tidegate_scenarios::Lab;

use super::{has_line, json, printed, send, shop};

#[test]
fn the_table_names_pods_services_and_rules_and_shows_the_marks() -> Result<()> {
    let mut lab = shop(&[])?;
    lab.agents[Node::A as usize].shrink_flow_table()?;
    lab.expect(&["client -> shop:80/tcp on kept = web", "stranger -> web:81/tcp on other = web"])?;
    let table = printed(&lab, "flows")?;
    for words in [
        &[
            "TCP",
            "default/client",
            "default/web",
            "default/shop",
            "open",
            "egress",
            "allow",
            "0x0000",
            "not isolated",
        ][..],
        &["default/client", "default/web", "ingress", "allow", "0x2000", "default/web ingress[0]"],
        &["default/stranger", "default/web", "egress", "allow", "0x1000", "default/stay-home egress[0]"],
        &["default/stranger", "default/web", "ingress", "allow", "0x3000", "default/web ingress[1]"],
    ] {
        assert!(has_line(&table, words), "no {words:?} in\n{table}");
    }
    let both = |flow: &Value| flow["marks"] == 0x3000;
    assert!(lab.agent(Node::A).dump_flows()?.iter().any(both));

    // Each connection is there in two families, at two veths.
    let count = |lab: &Lab, filter: &str| {
        json(lab, &format!("flows {filter}"))?.as_array().map(Vec::len).context("no list")
    };
    let client = lab.host("client")?.address;
    for (filter, rows) in [
        ("-n default", 8),
        ("--pod default/client", 4),
        ("--pod default/client,default/stranger --port 81", 4),
        ("--service default/shop", 2),
        ("--policy default/stay-home", 2),
        (&format!("--ip {client}/32"), 2),
        ("-n default --protocol udp", 0),
        ("-n default --limit 3", 3),
        ("-n default --verdict deny", 0),
    ] {
        assert_eq!(count(&lab, filter)?, rows, "{filter}");
    }

    lab.play(
        "{policies: {web: {podSelector: {matchLabels: {app: web}}, ingress: [{ports: [{port: 81}]}]}},
               expect: ['client -> shop:80/tcp on kept = dropped', 'stranger -> web:81/tcp on other = web']}",
    )?;
    assert_eq!(count(&lab, "-n default --verdict deny")?, 2);

    lab.agents[Node::A as usize].kill();
    assert_eq!(count(&lab, "--port 8080 --verdict deny")?, 2, "the table needs no agent");
    assert!(count(&lab, "--pod default/client").is_err(), "names do");
    Ok(())
}

struct Listener {
    process: Daemon,
    log: PathBuf,
}

impl Listener {
    fn start(lab: &Lab, name: &str, arguments: &str) -> Result<Self> {
        let (mut command, log) = (lab.agent(Node::A).command("flows"), lab.cluster.folder().join(name));
        command.arg("--follow").args(arguments.split_whitespace());
        let mut process = Daemon::start(command, &log)?;
        process.wait_until(|| {
            ensure!(fs::read_to_string(&log)?.contains("following"));
            Ok(())
        })?;
        Ok(Self { process, log })
    }

    /// All that it printed, once it has reached its limit.
    fn finish(self) -> Result<String> {
        let status = self.process.wait();
        let text = fs::read_to_string(self.log)?;
        ensure!(status.context(text.clone())?.success(), "{text}");
        Ok(text)
    }
}

#[test]
fn two_listeners_each_hear_what_they_asked_for() -> Result<()> {
    let lab = shop(&[])?;
    let spec = json!({"podSelector": {"matchLabels": {"name": "client"}}, "policyTypes": ["Egress"]});
    let audited = objects::policy("trial", spec).annotation("tidegate.io/audit", "true");
    lab.save("audited.yaml", &audited.to_string())?;
    eventually(|| {
        ensure!(has_line(&printed(&lab, "policies")?, &["default/trial", "audited"]));
        Ok(())
    })?;
    let everything = Listener::start(&lab, "text", "-n default --limit 8")?;
    let denials = Listener::start(&lab, "json", "--verdict deny --pod default/stranger --limit 2 -o json")?;
    assert_eq!([send(&lab, "client", "shop", TIMEOUT)?, send(&lab, "stranger", "shop", SILENCE)?], [2, 0]);

    let text = everything.finish()?;
    for words in [
        &[
            "would-drop",
            "egress",
            "UDP",
            "default/client",
            "default/web",
            "via default/shop",
            "no rule matches",
        ][..],
        &["allow", "ingress", "0x2000", "default/client", "default/web ingress[0]"],
        &["allow", "egress", "0x1000", "default/stranger", "default/stay-home egress[0]"],
        &["deny", "ingress", "default/stranger", "default/web", "no rule matches"],
    ] {
        assert!(has_line(&text, words), "no {words:?} in\n{text}");
    }
    let rows: Vec<Value> =
        denials.finish()?.lines().skip(1).map(serde_json::from_str).collect::<Result<_, _>>()?;
    assert_eq!(rows.len(), 2);
    for row in rows {
        let facts =
            json!([row["verdict"], row["reason"], row["pod"]["name"], row["server"]["port"], row["marks"]]);
        assert_eq!(facts, json!(["deny", "policy_ingress", "default/web", 8080, 0x1000]));
    }
    let would_drop = lab.agent(Node::A).metrics()?.by("reason", "tidegate_would_drop_total")?;
    assert_eq!((would_drop["policy_egress"], would_drop["policy_ingress"]), (4, 0));
    Ok(())
}

#[test]
fn the_kernel_is_asked_only_for_what_is_wanted_and_only_for_a_moment() -> Result<()> {
    let mut lab = shop(&[])?;
    let deadlines = |lab: &Lab| -> Result<Vec<u64>> {
        let leases = lab.agent(Node::A).dump("verdict_leases")?;
        leases.iter().map(|lease| lease["value"]["deadline"].as_u64().context("no deadline")).collect()
    };
    assert_eq!(deadlines(&lab)?, [0; 3]);
    let listener = Listener::start(&lab, "log", "--verdict deny")?;
    lab.agents[Node::A as usize].kill();
    assert_eq!(listener.process.wait()?.code(), Some(1));
    let [0, deadline, 0] = deadlines(&lab)?[..] else { panic!("{:?}", deadlines(&lab)) };
    assert!((1..=(uptime()? + LEASE).as_secs() + 1).contains(&deadline));
    Ok(())
}

#[test]
fn a_flood_is_either_printed_or_reported_as_lost() -> Result<()> {
    const DATAGRAMS: u64 = 30_000;
    let lab = shop(&[])?;
    let listener = Listener::start(&lab, "log", "--verdict deny")?;
    let (stranger, target) = (lab.host("stranger")?, lab.target("client", 80, Family::V4)?);
    let socket = stranger.netns.run(|| UdpSocket::bind((stranger.address, 0)))?;
    (0..DATAGRAMS).try_for_each(|_| socket.send_to(b"who\n", target).map(drop))?;
    eventually(|| {
        let text = fs::read_to_string(&listener.log)?;
        let printed = text.lines().filter(|line| line.contains("default/stranger")).count() as u64;
        let losses = text.lines().filter(|line| line.contains("were lost"));
        let lost = losses.filter_map(|line| line.split(' ').nth(1)?.parse::<u64>().ok()).sum::<u64>();
        ensure!(printed > 0 && printed + lost == DATAGRAMS, "{printed} were printed, and {lost} lost");
        ensure!(lab.agent(Node::A).metrics()?.sum("tidegate_verdicts_lost_total")? == lost);
        Ok(())
    })
}
