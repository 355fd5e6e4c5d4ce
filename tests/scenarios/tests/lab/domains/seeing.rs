//! What `explain`, `flows`, `plan`, `graph` and `draft` say of names, before and after an answer expires.

use std::io::{BufReader, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use tidegate_lab::address::Node;
use tidegate_lab::{SILENCE, TIMEOUT, eventually, output_of};
use tidegate_scenarios::Lab;

use super::allow_list;
use super::site::{PORT, Site};

const NAME: &str = "db.example.com";

fn run(lab: &Lab, line: &str) -> Result<String> {
    let (command, arguments) = line.split_once(' ').unwrap_or((line, ""));
    output_of(lab.agent(Node::A).command(command).args(arguments.split_whitespace()))
}

fn await_text(lab: &Lab, line: &str, parts: &[&str]) -> Result<()> {
    eventually(|| {
        let text = run(lab, line)?;
        ensure!(parts.iter().all(|part| text.contains(part)), "`{line}` does not say {parts:?}:\n{text}");
        Ok(())
    })
}

pub fn check(lab: &mut Lab, site: &Site, resolver: IpAddr) -> Result<()> {
    // A new pod has a history of its own.
    lab.play("{pods: {client: null}}")?;
    lab.play("{pods: {shop/client: {node: a}}}")?;
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags.push("--dns-grace=5s".into());
    agent.start()?;
    agent.wait_ready()?;

    let explain = |to: &str| format!("explain --from shop/client --to {to} --port {PORT}");
    await_text(lab, &explain(NAME), &["allow: ", "once the client has resolved", "spec.egress[1]"])?;
    let refusal = run(lab, &explain("kube-dns.kube-system.svc.cluster.local")).unwrap_err();
    assert!(format!("{refusal:#}").contains("kube-system/service/kube-dns"), "{refusal:#}");
    await_text(lab, &explain("example.com"), &["deny: ", "spec.egress[2]"])?;
    let pod = lab.host("shop/client")?.netns.clone();
    let connect = |address, wait| pod.run(|| TcpStream::connect_timeout(&(address, PORT).into(), wait));
    let (address, mut open) = eventually(|| {
        let address = site.look_up(lab, "shop/client", resolver, NAME)?;
        let open = connect(address, SILENCE)?;
        let answer = run(lab, &explain(NAME))?;
        ensure!(
            answer.contains("has resolved db.example.com to") && answer.contains("Kernel and model agree"),
            "{answer}"
        );
        Ok((address, open))
    })?;
    let mut echoes = |wait: Duration| {
        open.set_read_timeout(Some(wait)).unwrap();
        open.write_all(b"!").is_ok()
            && BufReader::new(&open).bytes().map_while(Result::ok).any(|byte| byte == b'!')
    };
    assert!(echoes(TIMEOUT));
    await_text(lab, &format!("flows --ip {address}"), &[&format!("{NAME} (")])?;

    await_text(
        lab,
        &explain(&address.to_string()),
        &["deny: ", "but its answer expired", "Kernel and model agree"],
    )?;
    assert!(connect(address, SILENCE).is_err());
    await_text(
        lab,
        "flows --since 1h -n shop --verdict deny",
        &[&format!("{NAME} ({address})"), "its answer had expired"],
    )?;
    await_text(lab, "graph --since 1h -n shop --format dot", &[NAME])?;
    // The connection is judged again, by a rule in another place, and keeps its name in the history.
    let earlier = "{action: Deny, to: [networks: [192.0.2.99/32]]}, {action: Accept, to: [domainNames";
    lab.save(
        "outward.yaml",
        &allow_list("'*.example.com'").replace("{action: Accept, to: [domainNames", earlier),
    )?;
    await_text(lab, &explain(NAME), &["allow: ", "spec.egress[2]"])?;
    assert!(echoes(TIMEOUT));

    let without = lab.cluster.folder().join("without.yaml");
    std::fs::write(&without, allow_list("other.example.com"))?;
    let plan = lab.agent(Node::A).command("plan").arg("-f").arg(&without).args(["-o", "json"]).output()?;
    let forecast: Value = serde_json::from_slice(&plan.stdout)?;
    let is_lost = |path: &Value| path["domains"][0] == NAME;
    assert_eq!(
        (plan.status.code(), &forecast["connections"][0]["server"]["address"]),
        (Some(3), &address.to_string().into())
    );
    assert!(forecast["history"].as_array().is_some_and(|it| it.iter().any(is_lost)));

    // The draft takes the list's place, and allows the name that was used and no other.
    let draft = run(lab, "draft --since 1h -n shop --domain-names")?;
    assert!(!draft.contains("ipBlock"), "{draft}");
    lab.save("outward.yaml", &draft)?;
    await_text(lab, &explain("www.example.com"), &["deny: ", "isolated by shop/"])?;
    assert!(echoes(TIMEOUT));
    eventually(|| Ok(connect(site.look_up(lab, "shop/client", resolver, NAME)?, SILENCE)?))?;

    lab.save("outward.yaml", &allow_list("other.example.com"))?;
    await_text(lab, &explain(NAME), &["deny: "])?;
    assert!(!echoes(SILENCE));
    Ok(())
}
