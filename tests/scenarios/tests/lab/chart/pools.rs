//! Node pools, as the real DaemonSet controller places their pods.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::{eventually, output_of};

use super::release::{Release, items, text};

/// `canary` wants two labels, and `big` one.
const POOLS: &str = "fullnameOverride=gate,updateStrategy.type=OnDelete,\
    pools[0].name=canary,pools[0].nodeSelector.stage=early,pools[0].nodeSelector.zone=one,\
    pools[0].updateStrategy.rollingUpdate.maxUnavailable=100%,pools[0].minReadySeconds=30,\
    pools[1].name=big,pools[1].nodeSelector.size=big,pools[1].extraArgs={--maglev}";

pub fn each_node_has_one_agent_and_the_canary_goes_first(release: &Release) -> Result<()> {
    output_of(release.api.helm().args(["uninstall", "tidegate"]))?;
    release.kubectl("delete pods,nodes --all --force")?;
    let node = |(name, mut labels): (&str, Value)| {
        labels["kubernetes.io/os"] = "linux".into();
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}})
    };
    let nodes = [
        ("all", json!({"stage": "early", "zone": "one", "size": "big"})),
        ("half", json!({"stage": "early", "zone": "two"})),
        ("large", json!({"zone": "one", "size": "big"})),
        ("plain", json!({})),
    ];
    release.api.create(&nodes.map(node))?;

    release.deploy(&[POOLS, "image.tag=old"])?;
    await_pods(
        release,
        ["all: gate-canary old", "half: gate old", "large: gate-big old --maglev", "plain: gate old"],
    )?;
    ensure!(release.get("daemonset gate-canary")?["spec"]["minReadySeconds"] == 30);
    // The others wait until their pods are deleted.
    release.deploy(&[POOLS, "image.tag=new"])?;
    await_pods(
        release,
        ["all: gate-canary new", "half: gate old", "large: gate-big old --maglev", "plain: gate old"],
    )?;
    release.kubectl("label node plain size=big")?;
    // No scheduler binds the pods, so the controller sees only in a full sync that one is out of place.
    release.kubectl("annotate daemonset gate sync=now")?;
    await_pods(
        release,
        [
            "all: gate-canary new",
            "half: gate old",
            "large: gate-big old --maglev",
            "plain: gate-big new --maglev",
        ],
    )
}

fn await_pods(release: &Release, expected: [&str; 4]) -> Result<()> {
    let describe = |pod: &Value| {
        let terms =
            &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let node = text(&terms["nodeSelectorTerms"][0]["matchFields"][0]["values"][0]);
        let (owner, agent) =
            (text(&pod["metadata"]["ownerReferences"][0]["name"]), &pod["spec"]["containers"][0]);
        let flag = if items(&agent["args"]).contains(&json!("--maglev")) { " --maglev" } else { "" };
        format!("{node}: {owner} {}{flag}", text(&agent["image"]).trim_start_matches("localhost/tidegate:"))
    };
    eventually(|| {
        let mut found = Vec::from_iter(items(&release.get("pods")?["items"]).iter().map(describe));
        found.sort();
        ensure!(found == expected, "{found:?}");
        Ok(())
    })
}
