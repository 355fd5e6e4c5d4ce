//! Reads the files in `nodes/`, and the `parts/` that they use.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tidegate_lab::Family;
use tidegate_lab::address::{LOAD_BALANCERS, Range};

use crate::plan::{Host, NODES, PODS, SECOND_PODS, SIDE, USUAL};

/// `README.md` says what each field means.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layout {
    #[serde(skip)]
    pub name: String,
    pub guest: bool,
    ipv4_only: bool,
    pub no_cluster_cidr: bool,
    pub no_host_routing: bool,
    balancers_in_subnet: bool,
    second_pods: bool,
    side_host: bool,
    pub second_addresses: Option<[Ipv4Addr; 2]>,
    pub encrypted: bool,
    pub unanswered: Vec<String>,
    pub other_source: Vec<String>,
    pub tuns: BTreeMap<String, [String; 2]>,
    steps: Vec<Entry>,
}

type Entry = BTreeMap<String, String>;

/// Lines, and where they run.
pub struct Step {
    pub place: String,
    pub lines: String,
}

impl Layout {
    pub fn all() -> Result<Vec<Self>> {
        let files = fs::read_dir(folder().join("nodes"))?.map(|entry| Ok(entry?.path()));
        let mut files = files.collect::<Result<Vec<_>>>()?;
        files.sort();
        let layout = |file: &PathBuf| {
            let name = file.file_stem().context("a layout has no name")?.display().to_string();
            Ok(Self { name, ..read(file, "")? })
        };
        files.iter().map(layout).collect()
    }

    pub fn steps(&self) -> Result<Vec<Step>> {
        flatten(&self.steps)
    }

    pub fn families(&self) -> &'static [Family] {
        if self.ipv4_only { &[Family::V4] } else { &Family::ALL }
    }

    pub fn hosts(&self) -> Vec<Host> {
        let second_pods = SECOND_PODS.into_iter().filter(|_| self.second_pods);
        USUAL.into_iter().chain(second_pods).chain(self.side_host.then_some(SIDE)).collect()
    }

    pub fn balancers(&self) -> Range {
        if self.balancers_in_subnet { NODES } else { LOAD_BALANCERS }
    }

    pub fn cluster_cidr(&self) -> Option<String> {
        let ranges: Vec<_> = self.families().iter().map(|&family| PODS.cidr(family)).collect();
        (!self.no_cluster_cidr).then(|| ranges.join(","))
    }
}

fn flatten(entries: &[Entry]) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for (place, lines) in entries.iter().flatten() {
        if place == "use" {
            let (part, arguments) = lines.split_once(' ').unwrap_or((lines, ""));
            let entries: Vec<Entry> = read(&folder().join(format!("parts/{part}.yaml")), arguments)?;
            steps.extend(flatten(&entries)?);
        } else {
            steps.push(Step { place: place.clone(), lines: lines.clone() });
        }
    }
    Ok(steps)
}

/// `arguments` is a list of `NAME=VALUE`, each of which replaces `$NAME`.
fn read<T: DeserializeOwned>(file: &Path, arguments: &str) -> Result<T> {
    let mut text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    for argument in arguments.split_whitespace() {
        let (name, value) = argument.split_once('=').with_context(|| format!("{argument} has no value"))?;
        text = text.replace(&format!("${name}"), value);
    }
    serde_saphyr::from_str(&text).with_context(|| format!("cannot parse {}", file.display()))
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/layouts")
}
