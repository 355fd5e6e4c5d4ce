//! Uplinks, XDP, and other programs on the hooks that Tidegate uses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs};
use tidegate_common::InterfaceIndex;
use tidegate_datapath::attach::sharing::Share;
use tidegate_datapath::attach::xdp::{Choice, Situation};
use tidegate_datapath::bpf::{Hooks, Program, XdpProgram};
use tidegate_datapath::host::tc::qdisc;
use tidegate_datapath::host::{Card, Filter, Redirects, Role, Topology, survey};

use super::{Finding, Level, Report};
use crate::config::XdpMode;
use crate::path;

/// How many interfaces to name for one program.
const EXAMPLES: usize = 3;

pub fn examine(report: &mut Report, mode: XdpMode, topology: &Topology, hooks: &Hooks) {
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
        let finding = xdp(mode, index, topology, hooks, &programs);
        report.add(format!("xdp:{}", device.name), finding.unwrap_or_else(Finding::unknown));
    }
    report.add("tc-programs", tc(topology, &programs).unwrap_or_else(Finding::unknown));
    if hooks.needs_qdisc() {
        report.add("qdiscs", qdiscs(topology).unwrap_or_else(Finding::unknown));
    }
}

/// By id. Without privileges there are none.
struct Names(BTreeMap<u32, String>);

impl Names {
    fn of_loaded_programs() -> Self {
        let entry = |info: ProgramInfo| (info.id(), String::from_utf8_lossy(info.name()).into());
        Self(loaded_programs().flatten().map(entry).collect())
    }

    /// Ours, among those with these ids.
    fn xdp(&self, ids: &[u32]) -> Option<XdpProgram> {
        ids.iter().find_map(|id| XdpProgram::named(self.0.get(id)?))
    }

    /// `None` if it is one of ours.
    fn rival(&self, id: u32) -> Option<String> {
        match self.0.get(&id).filter(|name| !name.is_empty()) {
            Some(name) if Program::ALL.iter().any(|ours| ours.name() == name) => None,
            Some(name) if XdpProgram::named(name).is_some() => None,
            Some(name) => Some(format!("the program {name}")),
            None => Some(format!("the program with id {id}")),
        }
    }
}

fn xdp(
    mode: XdpMode,
    index: InterfaceIndex,
    topology: &Topology,
    hooks: &Hooks,
    programs: &Names,
) -> Result<Finding> {
    let (level, fall_back) = match mode {
        XdpMode::Native => (Level::Fail, "use --xdp auto to fall back to tc"),
        _ => (Level::Warn, "leave it: Tidegate falls back to tc"),
    };
    let (device, cards) = (&topology.devices[&index], &Card::all_behind(index));
    let attached = survey::xdp_programs(index)?;
    // In the agent's container, which may not read programs' names, only the pin shows that it is ours.
    let is_pinned = programs.0.is_empty() && hooks.has_xdp(index);
    if let Some(rival) = attached.iter().find_map(|&id| programs.rival(id)).filter(|_| !is_pinned) {
        let remedy =
            format!("stop its owner and run `ip link set dev {} xdp off`, or {fall_back}", device.name);
        return Ok(Finding::new(level, format!("{rival} holds the hook, and sees packets first"), remedy));
    }
    let ours = programs.xdp(&attached);
    let node_has_pods = topology.devices.values().any(|device| device.role == Role::Pod);
    let situation = Situation {
        mode,
        device,
        cards,
        is_attached: is_pinned || ours.is_some(),
        is_first_look: true,
        node_has_pods,
    };
    let choice = situation.choose();
    let forwards = ours.map_or(is_pinned && !matches!(choice, Choice::Idle(_)), |it| it != XdpProgram::Idle);
    let is_idle =
        |nic| survey::xdp_programs(nic).is_ok_and(|ids| programs.xdp(&ids) == Some(XdpProgram::Idle));
    let has_xdp = |nic| if nic == index { forwards } else { hooks.has_xdp(nic) && !is_idle(nic) };
    let with_xdp = topology.devices.keys().filter(|&&nic| has_xdp(nic)).map(|&nic| (nic, Redirects::of(nic)));
    let remarks =
        path::remarks(&path::of(topology, index, has_xdp, &Redirects::targets(&with_xdp.collect())));
    let with_remarks =
        |text: &str| Vec::from_iter([text].into_iter().chain(remarks.iter().map(|it| &**it))).join("; ");
    match choice {
        Choice::Keep(reason) if forwards => {
            let remedy = "drain the node and restart the agent, or keep it with --xdp native";
            return Ok(Finding::new(Level::Warn, with_remarks(&reason), remedy));
        }
        _ if forwards => return Ok(Finding::ok(with_remarks("Tidegate runs on native XDP"))),
        _ if has_xdp(topology.nic_of(index)) => {
            return Ok(Finding::ok(with_remarks("Tidegate runs on its carrier's native XDP")));
        }
        Choice::Detach(reason) if situation.is_required() => {
            return Ok(Finding::new(level, reason, fall_back));
        }
        Choice::Detach(reason) | Choice::Idle(reason) => {
            return Ok(Finding::ok(with_remarks(&format!("tc is used: {reason}"))));
        }
        Choice::Forward | Choice::Keep(_) => {}
    }
    Ok(match cards.iter().map(|card| card.has_xdp).min().flatten() {
        Some(true) => Finding::ok(with_remarks("the driver has native XDP, and Tidegate is not on it yet")),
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

fn qdiscs(topology: &Topology) -> Result<Finding> {
    let (mut to_widen, mut obstacles, mut level) = (Vec::new(), Vec::new(), Level::Warn);
    for (&index, device) in &topology.devices {
        let mut is_widened = false;
        let share =
            Share::of_qdisc(index, device, || qdisc::check_widening(index).map(|()| is_widened = true))?;
        if is_widened {
            to_widen.push(device.name.as_str());
            continue;
        }
        if share.programs != Share::whole(device).programs {
            level = Level::Fail;
        }
        obstacles.extend(share.obstacles);
    }
    Ok(if !obstacles.is_empty() {
        let remedies = BTreeSet::from_iter(obstacles.iter().map(|it| it.remedy));
        let details = Vec::from_iter(obstacles.into_iter().map(|it| it.what));
        Finding::new(level, details.join("; "), Vec::from_iter(remedies).join("; "))
    } else if !to_widen.is_empty() {
        Finding::new(
            Level::Warn,
            format!("the ingress qdisc of {} must become clsact", to_widen.join(", ")),
            "the agent replaces it and keeps its filters; if one is running, `tidegate status` says why it could not",
        )
    } else {
        Finding::ok("no qdisc or filter is in Tidegate's way")
    })
}

fn tc(topology: &Topology, programs: &Names) -> Result<Finding> {
    let mut rivals: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
    for (&index, device) in &topology.devices {
        // An error means a kernel without tcx, or a lack of privileges, which has its own check.
        let links = [TcAttachType::Ingress, TcAttachType::Egress]
            .into_iter()
            .flat_map(|direction| SchedClassifier::query_tcx(&device.name, direction).unwrap_or_default().1);
        for filter in links.map(|info| Filter::Program(info.id())).chain(survey::filters(index)?) {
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
