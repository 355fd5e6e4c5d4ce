//! The story of docs/default-deny.md: a shop goes from no policy to default-deny, and loses no request.

mod shop;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tidegate::source::manifests::documents;
use tidegate_lab::objects::manifest;
use tidegate_lab::{Agent, Outcome, Plugin, SILENCE, Transport, Xdp, output_of};
use tidegate_scenarios::Lab;

use self::shop::Shop;

const HOUR: SignedDuration = SignedDuration::from_hours(1);

/// The policy to edit, the part of it, the text that goes and the text that comes, and the path that this denies.
type Mistake = (&'static str, &'static str, (&'static str, &'static str), &'static str);

const MISTAKES: [Mistake; 4] = [
    // The Service's port, where the pod's is meant.
    ("redis", "ingress", ("8080", "80"), "cart > redis:8080"),
    // DNS over TCP alone.
    ("checkout", "egress", ("UDP", "TCP"), "checkout > dns:53"),
    // A misspelt label, of a pod that is not running.
    ("catalog", "ingress", ("\"report\"", "\"reports\""), "report > catalog:8080"),
    // The wrong address for the provider.
    ("payment", "egress", ("192.168.100.100/", "192.168.100.10/"), "payment > 192.168.100.100/32:81"),
];

#[test]
fn a_shop_reaches_default_deny_with_no_lost_request_and_mistakes_are_caught_first() -> Result<()> {
    let mut lab = Lab::with_api_server(Xdp::Off)?;
    let plugin = lab.install_plugin()?;
    let shop = Shop::open(&mut lab)?;
    let traffic = shop.traffic(&lab);
    traffic.iter().try_for_each(shop::Call::make)?;
    shop.run_report(&mut lab, 1)?;
    plugin.json("flows --since 1m -n shop", 0)?;
    lab.agents.iter_mut().try_for_each(let_an_hour_pass)?;
    ensure!(plugin.json("flows --since 30m -n shop", 0)?["paths"] == json!([]), "a path was used since");

    let enforced = draft(&lab, &plugin, "enforced.yaml", "")?;
    let audited = draft(&lab, &plugin, "audited.yaml", "--audit")?;
    for mistake in MISTAKES {
        is_caught(&plugin, &enforced, mistake).context(mistake.3)?;
    }

    let is_done = AtomicBool::new(false);
    let (requests, rollout) = std::thread::scope(|scope| {
        let customers = scope.spawn(|| {
            let calls = traffic.iter().cycle().take_while(|_| !is_done.load(Ordering::Relaxed));
            calls
                .map(|call| call.make().map(|()| std::thread::sleep(Duration::from_millis(5))))
                .collect::<Result<Vec<_>>>()
        });
        let rollout =
            roll_out(&mut lab, &plugin, [&audited, &enforced]).and_then(|()| shop.run_report(&mut lab, 2));
        is_done.store(true, Ordering::Relaxed);
        (customers.join().expect("it does not panic"), rollout)
    });
    rollout?;
    let requests = requests?.len();
    println!("0 of {requests} requests were lost");
    ensure!(requests > 2 * traffic.len(), "only {requests} requests were made");
    traffic.iter().try_for_each(shop::Call::make)?;

    let redis = (shop.pod("redis").address, 8080).into();
    ensure!(shop.pod("ads").ask(Transport::Tcp, redis, SILENCE)? == Outcome::Silence, "ads reaches redis");
    let denied = plugin.json("flows --since 15m -n shop --verdict deny,would-drop", 0)?;
    ensure!(paths(&denied["paths"]) == ["ads > redis:8080"], "{denied:#}");
    Ok(())
}

/// The test's clock: every time in the saved history becomes an hour earlier.
fn let_an_hour_pass(agent: &mut Agent) -> Result<()> {
    agent.stop()?;
    let file = agent.state_dir.join("history");
    let earlier =
        |text: &str| text.parse::<Timestamp>().map_or(text.into(), |time| (time - HOUR).to_string());
    fs::write(&file, Vec::from_iter(fs::read_to_string(&file)?.split('"').map(earlier)).join("\""))?;
    agent.start().and_then(|()| agent.wait_ready())
}

fn draft(lab: &Lab, plugin: &Plugin, name: &str, flags: &str) -> Result<PathBuf> {
    let file = lab.cluster.folder().join(name);
    fs::write(&file, output_of(&mut plugin.command(&format!("draft -n shop {flags}")))?)?;
    Ok(file)
}

fn is_caught(plugin: &Plugin, draft: &Path, (workload, part, (right, wrong), path): Mistake) -> Result<()> {
    let mut policies = documents(&fs::read(draft)?)?;
    let policy =
        policies.iter_mut().find(|it| it["spec"]["podSelector"] == json!({"matchLabels": {"app": workload}}));
    let rules =
        &mut policy.context("no policy selects the workload by its stable label alone")?["spec"][part];
    *rules = serde_json::from_str(&rules.to_string().replace(right, wrong))?;
    let file = draft.with_file_name("mistaken.yaml");
    fs::write(&file, manifest(&policies))?;

    let forecast = plugin.json(&format!("plan -f {}", file.display()), 3)?;
    ensure!(paths(&forecast["history"]) == [path], "{forecast:#}");
    let last: Timestamp = serde_json::from_value(forecast["history"][0]["last"].clone())?;
    ensure!(Timestamp::now().duration_since(last) >= HOUR, "it was last used at {last}");
    Ok(())
}

fn roll_out(lab: &mut Lab, plugin: &Plugin, files: [&Path; 2]) -> Result<()> {
    for file in files {
        let forecast = plugin.json(&format!("plan -f {}", file.display()), 0)?;
        ensure!(forecast["history"] == json!([]), "{forecast:#}");
        output_of(lab.api()?.kubectl().args(["apply", "--filename"]).arg(file))?;
        for policy in documents(&fs::read(file)?)? {
            let name = policy["metadata"]["name"].as_str().context("a policy has no name")?;
            plugin.json(&format!("wait policy {name} -n shop"), 0)?;
        }
    }
    Ok(())
}

fn paths(list: &Value) -> Vec<String> {
    let name = |party: &Value| {
        party["workload"]["name"].as_str().or(party["block"].as_str()).unwrap_or("?").to_owned()
    };
    let path = |it: &Value| format!("{} > {}:{}", name(&it["client"]), name(&it["server"]), it["port"]);
    list.as_array().into_iter().flatten().map(path).collect()
}
