//! `tidegate apply`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::log;
use super::output::print;
use crate::agent::once::{self, Applied};
use crate::config::{Options, parse_duration};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// An older snapshot is set aside as stale
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    snapshot_max_age: Duration,

    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> Result<ExitCode> {
    log::start(&args.options)?.conclude(apply(args))
}

fn apply(Args { snapshot_max_age, options }: Args) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match runtime.block_on(once::run(options, snapshot_max_age))? {
        Applied::Nothing(reason) => print(format_args!("wrote 0 entries and deleted 0: {reason}\n")),
        Applied::Synced { report, bad_objects } => {
            let (written, deleted) = (report.written.total(), report.deleted.total());
            print(format_args!("wrote {written} entries and deleted {deleted}\n"))?;
            ensure!(
                bad_objects == 0,
                "the manifests have {bad_objects} problem(s), listed above; the rest is in force"
            );
            Ok(())
        }
    }
}
