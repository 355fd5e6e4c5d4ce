//! What the real agent does in the lab, beyond what a story can say.

mod commands;
mod datapath;
mod lifecycle;
mod metrics;

use anyhow::Result;
use tidegate_lab::Options;
use tidegate_scenarios::{Lab, WEB};

/// What holds while [`WEB`] is in force.
const WEB_WORKS: &[&str] = &[
    "client -> local:80 = near",
    "client -> remote:80 = far",
    "outside -> local@lb:80 = near",
    "outside -> remote@node-a:80 = far from node-a",
    "stranger -> local:80 = dropped",
    "stranger -> far:80 = dropped",
];

/// A lab on manifests, with [`WEB`] in force.
fn web_lab(options: impl Into<Options>) -> Result<Lab> {
    let mut lab = Lab::with_manifests(options)?;
    lab.play(WEB)?;
    Ok(lab)
}
