//! The checks of `tidegate doctor`: whether this node can run Tidegate, and what to do if not. They change nothing.

mod api_server;
mod host_routing;
mod interfaces;
mod netfilter;
mod sysctls;

use anyhow::Result;
use serde::Serialize;
use tidegate_datapath::bpf::{self, Hooks};
use tidegate_datapath::bpffs;
use tidegate_datapath::host::survey;

use crate::config::Options;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Some traffic may suffer, or the check could not be made.
    Warn,
    /// The agent will not start, or Services will not work.
    Fail,
}

impl Level {
    pub fn name(self) -> &'static str {
        ["ok", "warn", "fail"][self as usize]
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub result: Level,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Finding {
    fn ok(detail: impl Into<String>) -> Self {
        Self { result: Level::Ok, detail: detail.into(), remedy: None }
    }

    fn new(result: Level, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { result, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    fn unknown(cause: impl std::fmt::Display) -> Self {
        Self::new(
            Level::Warn,
            format!("cannot tell: {cause:#}"),
            "run this as root, in the node's own namespaces",
        )
    }

    fn of_preflight(outcome: Result<(), bpf::Lack>, detail: String) -> Self {
        outcome.map_or_else(|lack| Self::new(Level::Fail, lack.what, lack.remedy), |()| Self::ok(detail))
    }
}

#[derive(Serialize)]
pub struct Check {
    pub check: String,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub checks: Vec<Check>,
}

impl Report {
    fn add(&mut self, check: impl Into<String>, finding: Finding) {
        self.checks.push(Check { check: check.into(), finding });
    }
}

pub fn examine(options: &Options, will_be_prepared: bool) -> Result<Report> {
    let (mut report, pin_dir) = (Report::default(), &options.folders.pin_dir);
    let privileges = bpf::check_privileges();
    let release =
        format!("Linux {}", tidegate_datapath::host::read_sysctl("kernel.osrelease").unwrap_or_default());
    let kernel = match privileges {
        Ok(()) => Finding::of_preflight(bpf::check_kernel(), release),
        Err(_) => Finding::unknown(format!("{release} shows its features only to root")),
    };
    report.add("kernel", kernel);
    report.add("privileges", Finding::of_preflight(privileges, "it may load and attach programs".into()));
    let bpffs = match bpf::check_pin_dir(pin_dir) {
        Err(_) if will_be_prepared && bpffs::can_mount(pin_dir) => Finding::ok("prepare-node will mount one"),
        outcome => Finding::of_preflight(outcome, format!("{} is on a writable bpffs", pin_dir.display())),
    };
    report.add("bpffs", bpffs);
    let layout = match bpf::check_layout(pin_dir) {
        Ok(()) => Finding::ok("no maps of an unknown layout are pinned"),
        Err(error) if error.is::<std::io::Error>() => Finding::unknown(error),
        Err(error) => {
            Finding::new(Level::Fail, error.to_string(), "upgrade Tidegate, or run `tidegate cleanup`")
        }
    };
    report.add("layout", layout);

    let topology = survey::topology(&options.uplinks)?;
    let hooks = Hooks::new(pin_dir);
    let is_hooked = hooks.list().is_ok_and(|hooks| !hooks.is_empty());
    sysctls::examine(&mut report, options, &topology, is_hooked, will_be_prepared);
    interfaces::examine(&mut report, options.xdp, &topology, &hooks);
    if let Some(problem) = topology.routing.problem() {
        report.add(
            "ipsec",
            Finding::new(Level::Warn, problem, "use tunnel mode, an xfrm interface or WireGuard"),
        );
    }
    netfilter::examine(&mut report, options.only);
    if options.wants_host_routing() {
        report
            .add("host-routing", host_routing::examine(options, &topology).unwrap_or_else(Finding::unknown));
    }
    api_server::examine(&mut report, options)?;
    Ok(report)
}
