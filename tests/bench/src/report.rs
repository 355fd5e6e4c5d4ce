//! The figures beside their targets, as the Markdown tables of docs/performance.md.

use std::{fmt, fs, iter, thread};

use anyhow::Result;
use serde::Serialize;

use crate::agent::Start;
use crate::compare::{self, Change, direct_return, many_flows};
use crate::fairness::greedy::{self, Neighbour};
use crate::fairness::{self, Latency};
use crate::objects::{ENDPOINTS, MOST_SERVICES};
use crate::pod_burst::{self, Burst};
use crate::timing::Comparison;
use crate::{domains, instructions, plugin, policy, questions, schedulers};

pub const START_HEADINGS: [&str; 5] =
    ["Agent on", "First sync, s", "Kernel maps, MiB", "Peak memory, MiB", "Target"];

#[derive(Serialize)]
struct Targets {
    operations_at_most: u64,
    ratio_at_most: f64,
    ratio_to_floor_at_most: f64,
    peak_mib_under: f64,
}

#[derive(Serialize)]
pub struct Report {
    machine: String,
    services: u32,
    targets: Targets,
    pub comparison: compare::Figures,
    pub changes: Vec<Change>,
    pub instructions: Vec<instructions::Count>,
    pub many_flows: Option<many_flows::Rates>,
    pub two_cpus: Vec<Comparison>,
    pub xdp: Vec<Comparison>,
    pub known_flows: Vec<Comparison>,
    pub new_flows: Vec<Comparison>,
    pub pod_bursts: Vec<Burst>,
    pub starts: Vec<Start>,
    pub questions: Vec<questions::Cost>,
    pub plugin: Vec<plugin::Run>,
    pub domains: Vec<domains::Cost>,
    pub schedulers: Vec<schedulers::Latency>,
    pub direct_return: Option<direct_return::Rates>,
    pub fairness: Vec<Latency>,
    pub tenants: Vec<Neighbour>,
    pub policy: policy::Figures,
}

impl Report {
    pub fn new(services: u32, policy: policy::Figures) -> Result<Self> {
        Ok(Self {
            machine: machine()?,
            services,
            targets: Targets {
                operations_at_most: 4,
                ratio_at_most: 1.15,
                ratio_to_floor_at_most: 2.0,
                peak_mib_under: 100.0,
            },
            comparison: compare::Figures::default(),
            changes: Vec::new(),
            instructions: Vec::new(),
            many_flows: None,
            two_cpus: Vec::new(),
            xdp: Vec::new(),
            known_flows: Vec::new(),
            new_flows: Vec::new(),
            pod_bursts: Vec::new(),
            starts: Vec::new(),
            questions: Vec::new(),
            plugin: Vec::new(),
            domains: Vec::new(),
            schedulers: Vec::new(),
            direct_return: None,
            fairness: Vec::new(),
            tenants: Vec::new(),
            policy,
        })
    }

    pub fn most_services(&self) -> u32 {
        MOST_SERVICES.min(10 * self.services)
    }

    /// Those of the parts that have run.
    pub fn sections(&self) -> Vec<Section> {
        let size = format!("{} Services of {ENDPOINTS} endpoints.", self.services);
        let machine = format!("On {}.", self.machine);
        let headings = ["Endpoint change", "Writes", "Deletions", "Map operations", "Target"];
        let changes = table(headings, self.changes.iter().map(|change| self.change_row(change)));

        let Targets { ratio_at_most, ratio_to_floor_at_most, .. } = self.targets;
        let all = format!("{} Services", self.services);
        let xdp = comparison_table(["Packet in XDP", "1 Service", &all], &self.xdp, ratio_at_most);
        let known = ["Known flow", "One lookup", "Tidegate"];
        let known = comparison_table(known, &self.known_flows, ratio_to_floor_at_most);
        let many = format!("{} Services or {} rules", self.most_services(), policy::verdict::RULES);
        let new = comparison_table(["Packets", "One", &many], &self.new_flows, ratio_at_most);
        let two_cpus = ["Packets in XDP", "Baseline", "Two CPUs on one node"];
        let two_cpus = comparison_table(two_cpus, &self.two_cpus, ratio_at_most);

        let limit = Some(self.targets.peak_mib_under);
        let starts = table(START_HEADINGS, self.starts.iter().map(|start| start_row(start, limit)));
        let mut sections = vec![
            Section::new("machine", machine + "\n"),
            Section::new("comparison", self.comparison.table()).under(&size),
            Section::new("growth", self.comparison.growth_table()),
            Section::new("api-load", self.comparison.load_table()),
            Section::new("changes", changes),
            Section::new("instructions", instructions::show(&self.instructions)),
            Section::new("many-flows", many_flows::show(self.many_flows.as_ref())),
            Section::new("two-cpus", two_cpus),
            Section::new("known-flows", known),
            Section::new("xdp", xdp),
            Section::new("new-flows", new),
            Section::new("pod-burst", pod_burst::show(&self.pod_bursts)),
            Section::new("starts", starts).under(&size),
            Section::new("questions", questions::show(&self.questions)).under(&size),
            Section::new("plugin", plugin::show(&self.plugin)),
            Section::new("domains", domains::show(&self.domains)),
            Section::new("schedulers", schedulers::show(&self.schedulers)),
            Section::new("direct-return", direct_return::show(self.direct_return.as_ref())),
            Section::new("fairness", fairness::show(&self.fairness)),
            Section::new("tenants", greedy::show(&self.tenants)),
        ];
        sections.extend(self.policy.sections());
        sections.retain(|section| !section.text.is_empty());
        sections
    }

    fn change_row(&self, change: &Change) -> [String; 5] {
        let (operations, limit) = (change.writes + change.deletions, self.targets.operations_at_most);
        [
            change.change.into(),
            change.writes.to_string(),
            change.deletions.to_string(),
            operations.to_string(),
            verdict(format!("at most {limit}"), operations <= limit),
        ]
    }
}

/// The headings are those of the traffic and of the two things compared.
pub fn comparison_table([traffic, small, large]: [&str; 3], rows: &[Comparison], limit: f64) -> String {
    let row = |times: &Comparison| {
        [
            times.traffic.into(),
            times.small.to_string(),
            times.large.to_string(),
            format!("{:.2}", times.ratio),
            verdict(format!("at most {limit}"), times.ratio.median <= limit),
        ]
    };
    table(
        [traffic, &format!("{small}, ns"), &format!("{large}, ns"), "Ratio", "Target"],
        rows.iter().map(row),
    )
}

pub fn start_row(start: &Start, limit: Option<f64>) -> [String; 5] {
    [
        start.source.into(),
        format!("{:.2}", start.seconds_to_ready),
        format!("{:.0}", start.kernel_maps_mib),
        format!("{:.0}", start.peak_mib),
        limit.map(|limit| verdict(format!("under {limit}"), start.peak_mib < limit)).unwrap_or_default(),
    ]
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "A range in brackets is the middle half of the samples, after their median.")?;
        self.sections().iter().try_for_each(|section| write!(out, "\n{}", section.text))
    }
}

/// A piece of Markdown, and the name of its place in docs/performance.md.
pub struct Section {
    pub name: &'static str,
    pub text: String,
}

impl Section {
    pub fn new(name: &'static str, text: String) -> Self {
        Self { name, text }
    }

    /// An empty section stays empty.
    pub fn under(self, caption: &str) -> Self {
        if self.text.is_empty() { self } else { Self { text: format!("{caption}\n\n{}", self.text), ..self } }
    }
}

pub fn verdict(target: String, is_met: bool) -> String {
    format!("{target}: {}", if is_met { "met" } else { "MISSED" })
}

/// Empty for a part that did not run.
pub fn table<const COLUMNS: usize>(
    headings: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> String {
    let mut lines: Vec<_> = iter::once(headings.map(String::from)).chain(rows).collect();
    if lines.len() == 1 {
        return String::new();
    }
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).fold(0, usize::max)
    });
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    let line = |cells: &[String; COLUMNS]| {
        let cells = cells.iter().zip(widths).map(|(cell, width)| format!("| {cell:width$} "));
        cells.chain(["|\n".into()]).collect::<String>()
    };
    lines.iter().map(line).collect()
}

fn machine() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let count = thread::available_parallelism()?;
    Ok(format!("{count} CPUs ({}) with Linux {}", model.unwrap_or("unknown model"), kernel.trim()))
}
