//! Uplinks, XDP, and other programs on the hooks that Tidegate uses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs};
use tidegate_common::InterfaceIndex;

use super::{Finding, Level, Report};
use crate::agent::XdpMode;
use crate::bpf::Program;
use crate::host::{Device, Filter, Role, Survey, Topology, driver_has_xdp};

/// How many interfaces to name for one program.
const EXAMPLES: usize = 3;

pub fn examine(report: &mut Report, mode: XdpMode, topology: &Topology, survey: &Survey) {
    let uplinks: Vec<_> = topology.devices.iter().filter(|(_, device)| device.role == Role::Uplink).collect();
    let finding = if topology.problems.is_empty() {
        Finding::ok(uplinks.iter().map(|(_, device)| device.name.as_str()).collect::<Vec<_>>().join(", "))
    } else {
        // The agent also knows the Node's addresses, and may find an uplink by those.
        Finding::new(
            Level::Warn,
            topology.problems.join("; "),
            "give the agent --uplink for each way off the node",
        )
    };
    report.add("uplinks", finding);

    let programs = Names::of_loaded_programs();
    for (&index, device) in uplinks {
        let finding = xdp(mode, (index, device), survey, &programs);
        report.add(format!("xdp:{}", device.name), finding.unwrap_or_else(Finding::unknown));
    }
    report.add("tc-programs", tc(topology, survey, &programs).unwrap_or_else(Finding::unknown));
}

/// By id. Without privileges there are none.
struct Names(BTreeMap<u32, String>);

impl Names {
    fn of_loaded_programs() -> Self {
        let entry = |info: ProgramInfo| (info.id(), String::from_utf8_lossy(info.name()).into());
        Self(loaded_programs().flatten().map(entry).collect())
    }

    /// `None` if it is one of ours.
    fn rival(&self, id: u32) -> Option<String> {
        match self.0.get(&id).filter(|name| !name.is_empty()) {
            Some(name) if Program::ALL.iter().any(|ours| ours.name() == name) => None,
            Some(name) => Some(format!("the program {name}")),
            None => Some(format!("the program with id {id}")),
        }
    }
}

fn xdp(
    mode: XdpMode,
    (index, device): (InterfaceIndex, &Device),
    survey: &Survey,
    programs: &Names,
) -> Result<Finding> {
    let (level, fall_back) = match mode {
        XdpMode::Native => (Level::Fail, "use --xdp auto to fall back to tc"),
        _ => (Level::Warn, "leave it: Tidegate falls back to tc"),
    };
    let attached = survey.xdp_programs(index)?;
    if let Some(rival) = attached.iter().find_map(|&id| programs.rival(id)) {
        let remedy =
            format!("stop its owner and run `ip link set dev {} xdp off`, or {fall_back}", device.name);
        return Ok(Finding::new(level, format!("{rival} holds the hook, and sees packets first"), remedy));
    }
    if !attached.is_empty() {
        return Ok(Finding::ok("Tidegate runs on native XDP"));
    }
    if let Some(reason) = mode.objection(device) {
        return Ok(Finding::ok(format!("tc is used: {reason}")));
    }
    Ok(match driver_has_xdp(index) {
        Some(true) => Finding::ok("the driver has native XDP"),
        Some(false) => Finding::new(
            level,
            "the driver has no native XDP",
            format!("use a driver that has, or {fall_back}"),
        ),
        None => Finding::new(
            Level::Warn,
            "before Linux 6.3, only attaching shows whether the driver has native XDP",
            "start the agent, and see `tidegate status`",
        ),
    })
}

fn tc(topology: &Topology, survey: &Survey, programs: &Names) -> Result<Finding> {
    let mut rivals: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
    for (&index, device) in &topology.devices {
        // An error means a kernel without tcx, or a lack of privileges, which has its own check.
        let links = [TcAttachType::Ingress, TcAttachType::Egress]
            .into_iter()
            .flat_map(|direction| SchedClassifier::query_tcx(&device.name, direction).unwrap_or_default().1);
        for filter in links.map(|info| Filter::Program(info.id())).chain(survey.filters(index)?) {
            let rival = match filter {
                Filter::Program(id) => programs.rival(id),
                Filter::Other(kind) => Some(format!("a {kind} filter")),
            };
            rival.into_iter().for_each(|rival| _ = rivals.entry(rival).or_default().insert(&device.name));
        }
    }
    if rivals.is_empty() {
        return Ok(Finding::ok("no other program or filter is on Tidegate's interfaces"));
    }
    let places = rivals.iter().map(|(rival, devices)| {
        let named: Vec<_> = devices.iter().copied().take(EXAMPLES).collect();
        format!("{rival} on {}{}", named.join(", "), if devices.len() > EXAMPLES { " and more" } else { "" })
    });
    Ok(Finding::new(
        Level::Warn,
        places.collect::<Vec<_>>().join("; "),
        "remove any that balances Services or enforces policy; those that only watch or shape traffic can stay",
    ))
}
