//! `tidegate doctor`.

use std::process::ExitCode;

use anyhow::Result;
use tidegate_core::text::printable;

use super::output::{Format, Output, Table, print, print_json};
use crate::config::Options;
use crate::doctor::{Check, Level, examine};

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

pub fn run(Args { output, before_prepare_node, options }: &Args) -> Result<ExitCode> {
    let report = examine(options, *before_prepare_node)?;
    if output.format == Format::Json {
        print_json(&report)?;
    } else {
        let (mut table, mut remedies) = (Table::new(["CHECK", "RESULT", "DETAIL"]), String::new());
        for Check { check, finding } in &report.checks {
            table.row([check.as_str(), finding.result.name(), &finding.detail]);
            if let Some(remedy) = &finding.remedy {
                remedies += &format!("  {}\n", printable(&format!("{check}: {remedy}")));
            }
        }
        print(format_args!("{table}{}{remedies}", if remedies.is_empty() { "" } else { "\nRemedies:\n" }))?;
    }
    let has_failed = report.checks.iter().any(|check| check.finding.result == Level::Fail);
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
