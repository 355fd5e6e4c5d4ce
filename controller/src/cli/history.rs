//! What the commands that read the history share.

use std::time::Duration;

use anyhow::Result;
use tidegate_api::history::{Gap, History};
use tidegate_api::{Client, command};
use tidegate_core::text::printable;

use crate::config::parse_duration;

/// Gaps past this many are only counted.
const SHOWN_GAPS: usize = 5;

/// The `--since` flag, for `#[command(flatten)]`.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Period {
    /// Take the paths that were used in this period, up to now
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    pub since: Duration,
}

impl Period {
    pub fn request(self) -> command::History {
        command::History { seconds: self.since.as_secs() }
    }

    /// From this node's agent.
    pub fn read(self, client: &Client) -> Result<History> {
        client.ask_in_turn(&self.request())
    }
}

/// Says on standard error where the history is incomplete.
pub fn warn_of_gaps(gaps: &[Gap]) {
    for gap in gaps.iter().take(SHOWN_GAPS) {
        eprintln!("tidegate: {}", printable(&gap.to_string()));
    }
    if gaps.len() > SHOWN_GAPS {
        eprintln!(
            "tidegate: the history has {} more gaps; `flows --since 24h -o json` lists them",
            gaps.len() - SHOWN_GAPS
        );
    }
}
