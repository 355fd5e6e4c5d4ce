//! What is on the node's interfaces, ours or not, for commands that look once.

use anyhow::Result;
use nix::libc::ENODEV;
use tidegate_common::InterfaceIndex;

pub use super::card::xdp_programs;
use super::tc::filter::{self, Side};
use super::tc::qdisc::{self, Qdisc};
use super::{Topology, netlink};

/// A tc filter of a clsact or ingress qdisc.
pub enum Filter {
    /// With the program's id.
    Program(u32),
    /// With its kind.
    Other(String),
}

/// As an agent that has no Node object would see it.
pub fn topology(uplinks: &[String]) -> Result<Topology> {
    Ok(Topology::default().next(&netlink::look()?, uplinks, &[]))
}

/// The device's filters, of both directions.
pub fn filters(index: InterfaceIndex) -> Result<Vec<Filter>> {
    let both = [filter::list(index, Side::Ingress)?, filter::list(index, Side::Egress)?].concat();
    let describe = |it: filter::Filter| match it.program_id() {
        Some(id) => Some(Filter::Program(id)),
        // The filters of each priority come after a heading, which has no handle.
        None if it.kind == "bpf" && it.handle == 0 => None,
        None => Some(Filter::Other(it.kind)),
    };
    Ok(both.into_iter().filter_map(describe).collect())
}

/// Removes the qdisc unless it has a filter. Succeeds also if the qdisc or the interface is gone.
pub fn remove_empty_clsact(index: InterfaceIndex) -> Result<()> {
    match Qdisc::of(index) {
        Ok(Some(Qdisc::Clsact)) if filters(index)?.is_empty() => Ok(qdisc::delete(index)?),
        Err(error) if error.raw_os_error() != Some(ENODEV) => Err(error.into()),
        _ => Ok(()),
    }
}
