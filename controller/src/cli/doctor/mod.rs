//! `tidegate doctor`: whether this node can run Tidegate, and what to do if not. It changes nothing.

mod api_server;
mod interfaces;
mod netfilter;
mod sysctls;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::output::{Format, Output, Table, print, print_json};
use super::prepare_node;
use crate::agent::Options;
use tidegate_core::text::printable;
use tidegate_datapath::bpf::{self, Hooks};
use tidegate_datapath::host::Survey;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    output: Output,

    /// Pass what `tidegate prepare-node` is going to mend
    #[arg(long)]
    before_prepare_node: bool,

    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Some traffic may suffer, or the check could not be made.
    Warn,
    /// The agent will not start, or Services will not work.
    Fail,
}

#[derive(Debug, Serialize)]
struct Finding {
    result: Level,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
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
struct Check {
    check: String,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Default, Serialize)]
struct Report {
    checks: Vec<Check>,
}

impl Report {
    fn add(&mut self, check: impl Into<String>, finding: Finding) {
        self.checks.push(Check { check: check.into(), finding });
    }
}

pub fn run(Args { output, before_prepare_node, options }: &Args) -> Result<ExitCode> {
    let report = examine(options, *before_prepare_node)?;
    if output.format == Format::Json {
        print_json(&report)?;
    } else {
        let (mut table, mut remedies) = (Table::new(["CHECK", "RESULT", "DETAIL"]), String::new());
        for Check { check, finding } in &report.checks {
            table.row([check, &format!("{:?}", finding.result).to_lowercase(), &finding.detail]);
            if let Some(remedy) = &finding.remedy {
                remedies += &format!("  {}\n", printable(&format!("{check}: {remedy}")));
            }
        }
        print(format_args!("{table}{}{remedies}", if remedies.is_empty() { "" } else { "\nRemedies:\n" }))?;
    }
    let has_failed = report.checks.iter().any(|check| check.finding.result == Level::Fail);
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn examine(options: &Options, will_be_prepared: bool) -> Result<Report> {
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
        Err(_) if will_be_prepared && prepare_node::can_mount(pin_dir) => {
            Finding::ok("prepare-node will mount one")
        }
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

    let survey = Survey::new()?;
    let topology = survey.topology(&options.uplinks)?;
    let hooks = Hooks::new(pin_dir);
    let is_hooked = hooks.list().is_ok_and(|hooks| !hooks.is_empty());
    sysctls::examine(&mut report, options, &topology, is_hooked, will_be_prepared);
    interfaces::examine(&mut report, options.xdp, &topology, &survey, &hooks);
    if let Some(problem) = topology.routing.problem() {
        report.add(
            "ipsec",
            Finding::new(Level::Warn, problem, "use tunnel mode, an xfrm interface or WireGuard"),
        );
    }
    netfilter::examine(&mut report, options.only);
    api_server::examine(&mut report, options)?;
    Ok(report)
}
