//! Keeps the counts of `least-connection` true, and looks for connections that direct server return cannot carry.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use tidegate_core::Problems;
use tidegate_datapath::bpf::{Dsr, Loads};

use crate::agent::direct_return::symptoms;

const LONGEST_PERIOD: Duration = Duration::from_secs(10);

pub async fn keep_checking(pin_dir: PathBuf, period: Duration, problems: Problems) -> Result<()> {
    loop {
        let (pin_dir, problems) = (pin_dir.clone(), problems.clone());
        if let Err(error) = tokio::task::spawn_blocking(move || check(&pin_dir, &problems)).await? {
            tracing::warn!("cannot count the backends' connections: {error:#}");
        }
        tokio::time::sleep(period.min(LONGEST_PERIOD)).await;
    }
}

fn check(pin_dir: &Path, problems: &Problems) -> Result<()> {
    Loads::of(pin_dir).settle()?;
    problems.set("stalled connections", symptoms(Dsr::open(pin_dir)?.stalled()?));
    Ok(())
}
