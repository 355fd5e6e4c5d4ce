//! What the chart makes of its values, with no cluster.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate::source::manifests::documents;
use tidegate_lab::output_of;

use super::release::{CHART, items};

fn render(flag: &str) -> Result<Vec<Value>> {
    let programs =
        std::env::var_os("TIDEGATE_PROGRAMS").context("use `cargo xtask test`, which installs helm")?;
    let mut helm = Command::new(Path::new(&programs).join("helm"));
    documents(output_of(helm.args(["template", "tidegate", CHART, "--namespace=net", flag]))?.as_bytes())
}

fn only<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).unwrap_or_else(|| panic!("there is no {kind}"))
}

#[test]
fn bad_values_are_refused_with_the_reason() {
    let budget = "podDisruptionBudget.enabled=true,podDisruptionBudget";
    for (values, reason) in [
        (&format!("{budget}.maxUnavailable=1")[..], "maxUnavailable needs the expected number of pods"),
        (&format!("{budget}.maxUnavailable=0"), "maxUnavailable needs the expected number of pods"),
        (&format!("{budget}.minAvailable=50%"), "a percentage needs the expected number of pods"),
        (&format!("{budget}.minAvailable=most"), "not a whole number"),
        ("mode=services,cni.enabled=true", "enforces none"),
        ("extraArgs={--pin-dir=/sys/fs/bpf/other}", "only the default --pin-dir"),
        ("mode=neither", "/mode"),
        ("cni.enable=true", "'enable' not allowed"),
        ("clusterCIDRs={10.244.0.0}", "/clusterCIDRs/0"),
        ("apiServer.addresses={http://192.0.2.1}", "/apiServer/addresses/0"),
        ("startupTaint.key=a' || true", "/startupTaint/key"),
        ("maxSurge=0", "/maxSurge"),
        (
            "updateStrategy.rollingUpdate.maxSurge=1,updateStrategy.rollingUpdate.maxUnavailable=1",
            "exactly one",
        ),
        ("fullnameOverride=on", "/fullnameOverride"),
        ("platform=k4s", "/platform"),
        ("nameOverride=a: b", "/nameOverride"),
        ("pools[0].name=a", "nodeSelector"),
        ("pools[0].name=a,pools[0].nodeSelector.a=b,pools[0].mode=policy", "'mode' not allowed"),
        (
            "pools[0].name=a,pools[0].nodeSelector.a=b,pools[1].name=a,pools[1].nodeSelector.c=d",
            "two are called",
        ),
    ] {
        let error = render(&format!("--set={values}")).expect_err(values).to_string();
        assert!(error.contains(reason), "{values}: {error}");
    }
}

#[test]
fn free_text_stays_text() -> Result<()> {
    let odd = "a: \"b\"\n- {{ c }} #d";
    let values = json!({"extraArgs": [odd], "podAnnotations": {"note": odd}, "apiServer": {"tlsName": odd}, "podLabels": {"n": "007"}});
    let objects = render(&format!("--set-json={values}"))?;
    let pod = &only(&objects, "DaemonSet")["spec"]["template"];
    let arguments = items(&pod["spec"]["containers"][0]["args"]);
    assert!(arguments.ends_with(&[json!(format!("--api-tls-name={odd}")), json!(odd)]), "{arguments:?}");
    assert_eq!([&pod["metadata"]["annotations"]["note"], &pod["metadata"]["labels"]["n"]], [odd, "007"]);
    Ok(())
}

#[test]
fn a_platform_sets_the_folders_that_the_user_has_not() -> Result<()> {
    for (values, conf, bin) in [
        ("platform=k3s", "/var/lib/rancher/k3s/agent/etc/cni/net.d", "/var/lib/rancher/k3s/data/cni"),
        ("platform=microk8s,cni.binDir=/own", "/var/snap/microk8s/current/args/cni-network", "/own"),
        ("platform=talos", "/etc/cni/net.d", "/opt/cni/bin"),
    ] {
        let objects = render(&format!("--set=cni.enabled=true,{values}"))?;
        let pod = &only(&objects, "DaemonSet")["spec"]["template"]["spec"];
        let [.., on_conf, on_bin] = items(&pod["volumes"]) else { panic!("{pod}") };
        assert_eq!([&on_conf["hostPath"]["path"], &on_bin["hostPath"]["path"]], [conf, bin]);
        assert_eq!(
            items(&pod["containers"][1]["args"])[1..3],
            [format!("--conf-dir={conf}"), format!("--bin-dir={bin}")]
        );
    }
    Ok(())
}

#[test]
fn another_name_leaves_no_reference_to_the_usual_one() -> Result<()> {
    let all =
        "cni.enabled=true,startupTaint.enabled=true,flowSchema.enabled=true,podDisruptionBudget.enabled=true";
    let text = json!(render(&format!("--set=nameOverride=gate,{all}"))?).to_string();
    assert!(
        !["\"tidegate\"", ":tidegate", "net/tidegate", "\"tidegate-"].iter().any(|it| text.contains(it)),
        "{text}"
    );
    Ok(())
}

/// A flag may name a file on any of the agent's volumes.
#[test]
fn whatever_gets_the_agents_flags_gets_its_files() -> Result<()> {
    let objects =
        render("--set=config.mode=ipvs,extraVolumeMounts[0].name=own,extraVolumeMounts[0].mountPath=/own")?;
    let pod = &only(&objects, "DaemonSet")["spec"]["template"]["spec"];
    let (_probe, agents) = items(&pod["containers"][0]["volumeMounts"]).split_last().context("no mounts")?;
    assert_eq!(agents.len(), 4);
    for other in [&pod["initContainers"][1], &only(&objects, "Pod")["spec"]["containers"][0]] {
        assert_eq!(items(&other["volumeMounts"]), agents);
    }
    Ok(())
}

/// `helm upgrade --reuse-values` from the first release brings none of the later ones.
#[test]
fn later_values_may_be_missing() -> Result<()> {
    let later = "nameOverride fullnameOverride platform config extraEnv extraVolumes extraVolumeMounts pools doctor \
        updateStrategy minReadySeconds";
    let nulls = Vec::from_iter(later.split(' ').map(|key| format!("{key}=null"))).join(",");
    assert_eq!(render(&format!("--set=cni.enabled=true,{nulls}"))?, render("--set=cni.enabled=true")?);
    Ok(())
}

#[test]
fn monitoring_ships_the_tested_files_and_finds_the_agents() -> Result<()> {
    let all =
        "metrics.serviceMonitor.enabled=true,metrics.alerts.enabled=true,metrics.dashboard.enabled=true";
    let objects =
        render(&format!("--set={all},mode=policy,maglev=true,algorithm=round-robin,forwarding=dsr"))?;
    let file = |name| fs::read_to_string(format!("{CHART}/files/{name}"));
    assert_eq!(only(&objects, "PrometheusRule")["spec"], documents(file("alerts.yaml")?.as_bytes())?[0]);
    assert_eq!(only(&objects, "ConfigMap")["data"]["tidegate.json"], file("dashboard.json")?);

    let (monitor, service) = (&only(&objects, "ServiceMonitor")["spec"], only(&objects, "Service"));
    let (pod, port) = (&only(&objects, "DaemonSet")["spec"]["template"], &service["spec"]["ports"][0]);
    assert_eq!(monitor["selector"]["matchLabels"], service["metadata"]["labels"]);
    assert_eq!(service["spec"]["selector"], pod["metadata"]["labels"]);
    assert_eq!((&monitor["endpoints"][0]["port"], &port["port"]), (&port["name"], &json!(10349)));
    for flag in [
        "--metrics-port=10349",
        "--metrics-bind-address=$(HOST_IP)",
        "--healthz-port=0",
        "--maglev",
        "--algorithm=round-robin",
        "--forwarding=dsr",
    ] {
        assert!(items(&pod["spec"]["containers"][0]["args"]).contains(&json!(flag)), "{flag}");
    }
    Ok(())
}

#[test]
fn the_chart_is_of_this_version_and_the_manual_has_each_value() -> Result<()> {
    let read = |name| anyhow::Ok(documents(&fs::read(format!("{CHART}/{name}"))?)?.remove(0));
    assert_eq!(read("Chart.yaml")?["appVersion"], env!("CARGO_PKG_VERSION"));
    let page = fs::read_to_string(format!("{CHART}/../../../docs/install.md"))?;
    for key in read("values.yaml")?.as_object().context("no values")?.keys() {
        assert!(
            page.contains(&format!("`{key}`")) || page.contains(&format!("`{key}.")),
            "docs/install.md lacks {key}"
        );
    }
    Ok(())
}
