//! The Grafana dashboard, with no Grafana.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::{eventually, output_of};
use tidegate_scenarios::Lab;

use super::prometheus::Prometheus;
use super::{installed, read};

const DASHBOARD: &str = "deploy/helm/tidegate/files/dashboard.json";

/// Grafana publishes its schema as TypeScript types. In JSON, an enum is its value.
const TYPES: &str = "
import type {Dashboard} from '@grafana/schema';
type Json<T> = T extends string ? `${T}` : T extends object ? {[Key in keyof T]: Json<T[Key]>} : T;
";

#[test]
fn the_dashboard_fits_grafanas_schema() -> Result<()> {
    let dashboard = serde_json::from_str::<Value>(&read(DASHBOARD)?)?.to_string();
    let mut source = format!("{TYPES}({dashboard}) satisfies Json<Dashboard>;\n");
    // The check must be able to fail.
    for (right, wrong) in
        [("gridPos", "gridPosition"), ("\"absolute\"", "\"exact\""), ("\"multi\":true", "\"multi\":1")]
    {
        source += &format!(
            "// @ts-expect-error\n({}) satisfies Json<Dashboard>;\n",
            dashboard.replacen(right, wrong, 1)
        );
    }
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("dashboard.ts"), source)?;
    symlink(installed("node_modules")?, folder.path().join("node_modules"))?;
    let mut tsc = Command::new("node");
    tsc.args([
        "node_modules/typescript/bin/tsc",
        "--strict",
        "--noEmit",
        "--skipLibCheck",
        "--lib",
        "es2020",
        "dashboard.ts",
    ]);
    output_of(tsc.current_dir(&folder)).map(drop)
}

pub fn every_panel_has_data(lab: &mut Lab, prometheus: &Prometheus) -> Result<()> {
    // As the controller manager marks a change.
    let now = output_of(Command::new("date").args(["--utc", "+%FT%T.%NZ"]))?;
    let mark = format!("endpoints.kubernetes.io/last-change-trigger-time={}", now.trim());
    output_of(lab.api()?.kubectl().args(["annotate", "endpointslices", "--all", "--overwrite", &mark]))?;

    let dashboard: Value = serde_json::from_str(&read(DASHBOARD)?)?;
    let (nodes, maps) = (choices(&dashboard, "node", prometheus)?, choices(&dashboard, "map", prometheus)?);
    ensure!(nodes == ["node-a", "node-b"] && maps.contains(&"frontends".into()), "{nodes:?} {maps:?}");
    let expand = |query: &Value, node: &str, map: &str| {
        let query = query.as_str().unwrap_or_default();
        query.replace("$node", node).replace("$map", map).replace("$__rate_interval", "2m")
    };
    let panels = dashboard["panels"].as_array().context("no panels")?;
    for panel in panels.iter().filter(|panel| panel["type"] != "row") {
        ensure!(panel["datasource"]["uid"] == "${datasource}", "{panel}");
        let copies = if panel["repeat"] == "map" { &maps[..] } else { &maps[..1] };
        for target in panel["targets"].as_array().context("a panel has no query")? {
            for map in copies {
                for node in [&nodes[0], &format!("({})", nodes.join("|"))] {
                    let query = expand(&target["expr"], node, map);
                    let has_data = || prometheus.values(&query)?.pop().context("no data");
                    eventually(has_data).with_context(|| format!("{}: {query}", panel["title"]))?;
                }
            }
            let for_no_node = expand(&target["expr"], "node-c", "frontends");
            ensure!(prometheus.series(&for_no_node)?.is_empty(), "{for_no_node} ignores the node");
            legend_has_its_labels(
                target,
                &prometheus.series(&expand(&target["expr"], "node-a", "frontends"))?[0],
            )?;
        }
    }

    // `client` keeps a connection and a flow open in each family.
    for (title, label, value, wanted) in [
        ("Packets by path", "path", "xdp", "> 0"),
        ("Drops by reason", "reason", "policy_ingress", "> 0"),
        ("Top rules", "policy", "web", "> 0"),
        ("Top Services", "service_name", "web", "== 4"),
        ("Top Services", "service_name", "api", "== 4"),
    ] {
        let panel = panels.iter().find(|panel| panel["title"] == title).context(title)?;
        let query = format!("({}) {wanted}", expand(&panel["targets"][0]["expr"], "node-a", ""));
        eventually(|| {
            let series = prometheus.series(&query)?;
            ensure!(
                series.iter().any(|it| it["metric"][label] == value),
                "{title} lacks {value}: {series:?}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

/// What Grafana would offer for a variable.
fn choices(dashboard: &Value, name: &str, prometheus: &Prometheus) -> Result<Vec<String>> {
    let mut variables = dashboard["templating"]["list"].as_array().into_iter().flatten();
    let query =
        variables.find(|it| it["name"] == name).and_then(|it| it["query"].as_str()).context("no variable")?;
    let arguments = query.strip_prefix("label_values(").and_then(|it| it.strip_suffix(')')?.split_once(", "));
    let (metric, label) = arguments.with_context(|| format!("cannot read {query}"))?;
    let series = prometheus.series(metric)?;
    let values: BTreeSet<_> =
        series.iter().filter_map(|it| it["metric"][label].as_str().map(String::from)).collect();
    Ok(values.into_iter().collect())
}

fn legend_has_its_labels(target: &Value, series: &Value) -> Result<()> {
    let legend = target["legendFormat"].as_str().unwrap_or_default();
    for (label, _) in legend.split("{{").skip(1).filter_map(|rest| rest.split_once("}}")) {
        ensure!(series["metric"][label].is_string(), "{series} has no {label}, for the legend {legend}");
    }
    Ok(())
}
