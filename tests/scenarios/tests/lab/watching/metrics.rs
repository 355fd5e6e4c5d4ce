//! What an agent exports, against promtool and the manual.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Command;

use anyhow::{Result, ensure};
use tidegate_lab::address::Node;
use tidegate_lab::{http_get, output_of};
use tidegate_scenarios::Lab;

use super::{checkout, installed, metric_names, read};

pub fn pass_promtool_and_match_the_manual(lab: &Lab) -> Result<()> {
    let (_, scrape) = http_get(&lab.cluster.node(Node::A).netns, 10249, "/metrics")?;
    // kube-proxy's names break the conventions, as they do in kube-proxy.
    let native = scrape.split_inclusive('\n').filter(|line| !line.contains("kubeproxy_"));
    let file = lab.cluster.folder().join("metrics.txt");
    fs::write(&file, native.collect::<String>())?;
    output_of(Command::new(installed("promtool")?).args(["check", "metrics"]).stdin(File::open(file)?))?;

    let exported: BTreeMap<_, _> =
        scrape.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).collect();
    let reference = read("docs/metrics.md")?;
    let listed: BTreeMap<_, _> = reference.lines().flat_map(names_and_type).collect();
    for (name, kind) in &exported {
        ensure!(listed.get(name) == Some(kind), "docs/metrics.md does not list {name} as a {kind}");
    }
    for name in listed.keys() {
        ensure!(exported.contains_key(name), "docs/metrics.md lists {name}, which the agent lacks");
    }
    for page in fs::read_dir(checkout("docs"))?.flatten().map(|it| it.path()).filter(|it| it.is_file()) {
        let text = fs::read_to_string(&page)?;
        // A package's file name goes on with its version.
        for name in metric_names(&text).filter(|name| !name.ends_with(|last: char| last.is_ascii_digit())) {
            let family = ["_bucket", "_sum", "_count"].iter().find_map(|part| name.strip_suffix(part));
            let is_known = [Some(name), family].iter().flatten().any(|name| exported.contains_key(name));
            ensure!(is_known, "{} speaks of {name}, which the agent lacks", page.display());
        }
    }
    Ok(())
}

/// Of a table's row.
fn names_and_type(line: &str) -> Vec<(&str, &str)> {
    match line.split('|').map(str::trim).collect::<Vec<_>>()[..] {
        ["", names, kind @ ("gauge" | "counter" | "histogram"), ..] => {
            names.split(", ").map(|name| (name.trim_matches('`'), kind)).collect()
        }
        _ => Vec::new(),
    }
}
