//! The figures for network policy.

pub mod memory;
pub mod objects;
pub mod verdict;
pub mod writes;

use anyhow::Result;
use serde::Serialize;
use tidegate_common::{InterfaceIndex, capacity};
use tidegate_core::model::Event;
use tidegate_packets::{Device, Rig};

use self::objects::{LOCAL_PODS, Objects, local_address};
use self::writes::Cost;
use crate::agent::Start;
use crate::report::{START_HEADINGS, Section, comparison_table, start_row, table, verdict};
use crate::timing::Comparison;

const RATIO_AT_MOST: f64 = 1.2;
const PEAK_MIB_UNDER: f64 = 150.0;

#[derive(Default, Serialize)]
pub struct Figures {
    pods: u32,
    policies: usize,
    pub verdicts: Vec<Comparison>,
    pub costs: Vec<Cost>,
    pub starts: Vec<Start>,
    /// It has no target.
    pub bad_case_start: Option<Start>,
}

impl Figures {
    pub fn new(objects: Objects) -> Self {
        Self { pods: objects.pod_count(), policies: objects.policies().count(), ..Self::default() }
    }

    pub fn sections(&self) -> [Section; 3] {
        let Self { pods, policies, verdicts, costs, starts, bad_case_start } = self;
        let size = format!("{pods} pods, {LOCAL_PODS} of them local, and {policies} policies.");

        let all = format!("{policies} policies");
        let verdicts = comparison_table(["New flow", "1 policy", &all], verdicts, RATIO_AT_MOST);

        let rules = format!("Rule entries, of {}", capacity::POLICY_RULES);
        let headings =
            ["Change", "Compile, ms", "Write, ms", "Peer entries", &rules, "Map operations", "Target"];
        let costs = table(headings, costs.iter().map(cost_row));

        let ordinary = starts.iter().map(|start| start_row(start, Some(PEAK_MIB_UNDER)));
        let starts = ordinary.chain(bad_case_start.iter().map(|start| start_row(start, None)));
        [
            Section::new("policy-verdicts", verdicts).under(&size),
            Section::new("policy-costs", costs),
            Section::new("policy-starts", table(START_HEADINGS, starts)).under(&size),
        ]
    }
}

fn cost_row(cost: &Cost) -> [String; 7] {
    [
        cost.change.into(),
        format!("{:.2}", cost.compile_ms),
        format!("{:.2}", cost.write_ms),
        cost.peers.to_string(),
        cost.rules.to_string(),
        cost.operations.to_string(),
        cost.target.map(|target| verdict(target.to_string(), cost.operations == target)).unwrap_or_default(),
    ]
}

/// The first is behind [`Device::Client`]. No packet comes by the others' veths, so those need not exist.
fn place_local_pods(rig: &mut Rig) -> Result<()> {
    let veth = |pod| InterfaceIndex { id: Device::Client as u32 + 100 * pod };
    rig.sync((0..LOCAL_PODS).map(|pod| Event::PodAddress(local_address(pod).into(), Some(veth(pod)))))
        .map(drop)
}
