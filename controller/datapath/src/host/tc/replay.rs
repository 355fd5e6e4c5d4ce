//! Turns the kernel's account of other programs' filters into requests that make them again.
//!
//! An action is named by its index, so the copy shares it with the original, counters and all.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, ensure};
use aya::programs::{ProgramFd, loaded_programs};
use tidegate_common::InterfaceIndex;

use super::filter::{Filter, Side, TCA_BPF_FD, TCA_BPF_ID};
use crate::host::call::{Request, attribute, attributes, find_u32};

// From linux/pkt_cls.h.
const TCA_U32_HASH: u16 = 2;
const TC_U32_ROOT: u32 = 0xfff0_0000;
const U32_TABLE: u32 = 0xfff0_0000;
const U32_NODE: u32 = 0xfff;
/// `TCA_CLS_FLAGS_SKIP_HW` and `SKIP_SW`. The other flags are reports.
const SETTABLE_FLAGS: u32 = 3;

/// Each kind, the option with its flags, and the options that are reports.
const KINDS: [(&str, Option<u16>, &[u16]); 6] = [
    ("u32", Some(11), &[9, 12]),
    ("matchall", Some(3), &[4, 5]),
    ("flower", Some(22), &[86]),
    ("bpf", Some(9), &[10, TCA_BPF_ID]),
    ("basic", None, &[5, 6]),
    ("fw", None, &[]),
];

pub(super) struct Replay {
    pub filters: Vec<Filter>,
    /// The filters name these by their descriptors.
    _programs: Vec<ProgramFd>,
}

impl Replay {
    /// Leaves out our own.
    pub(super) fn of(listed: &[Filter]) -> Result<Self> {
        let (mut filters, mut programs) = (Vec::new(), Vec::new());
        for filter in listed.iter().filter(|filter| filter.is_foreign()) {
            // An action that jumps there would go on pointing into the old qdisc.
            ensure!(filter.chain == 0, "it has filters in chain {}", filter.chain);
            let mut copy = without_reports(filter)?;
            if let Some(id) = filter.program_id() {
                let program =
                    loaded_programs().flatten().find(|it| it.id() == id).and_then(|it| it.fd().ok());
                let program = program.context("only CAP_SYS_ADMIN may move another owner's BPF program")?;
                copy.options.extend(attribute(TCA_BPF_FD, program.as_fd().as_raw_fd().to_ne_bytes()));
                programs.push(program);
            }
            filters.extend(if filter.kind == "u32" { in_new_root(copy, listed) } else { Some(copy) });
        }
        // A bpf filter goes in ahead of those of its priority, and a u32 table before the nodes that link to it.
        let (mut reversed, mut filters): (Vec<_>, Vec<_>) =
            filters.into_iter().partition(|it| it.kind == "bpf");
        filters.sort_by_key(|filter| filter.kind == "u32" && filter.handle & U32_NODE != 0);
        reversed.reverse();
        Ok(Self { filters: [filters, reversed].concat(), _programs: programs })
    }

    pub(super) fn requests(&self, index: InterfaceIndex, side: Side) -> impl Iterator<Item = Request> {
        self.filters.iter().map(move |filter| filter.add(index, side))
    }

    /// Adds `by` to every priority, unless one would leave the range.
    pub(super) fn shift(&mut self, by: i16) -> bool {
        let shifted =
            |filter: &Filter| filter.priority.checked_add_signed(by).filter(|&priority| priority > 0);
        let Some(priorities) = self.filters.iter().map(shifted).collect::<Option<Vec<_>>>() else {
            return false;
        };
        self.filters.iter_mut().zip(priorities).for_each(|(filter, priority)| filter.priority = priority);
        true
    }
}

fn without_reports(filter: &Filter) -> Result<Filter> {
    let known = KINDS.iter().find(|(kind, ..)| *kind == filter.kind);
    let &(_, flags, reports) = known.with_context(|| format!("a {} filter cannot be copied", filter.kind))?;
    let settable = flags.and_then(|flags| Some((flags, find_u32(&filter.options, flags)? & SETTABLE_FLAGS)));
    let kept = attributes(&filter.options).filter(|(kind, _)| !reports.contains(kind));
    let options = kept.flat_map(|(kind, value)| match settable {
        Some((flags, bits)) if flags == kind => attribute(kind, bits.to_ne_bytes()),
        _ => attribute(kind, value),
    });
    Ok(Filter { options: options.collect(), ..filter.clone() })
}

/// The kernel makes and numbers the root table of each priority itself. It lists that one last.
fn in_new_root(mut filter: Filter, listed: &[Filter]) -> Option<Filter> {
    let root = listed.iter().rfind(|other| other.priority == filter.priority)?.handle & U32_TABLE;
    if filter.handle & U32_TABLE != root {
        return Some(filter);
    }
    filter.handle &= U32_NODE;
    // Of two options of one kind, the later counts.
    filter.options.extend(attribute(TCA_U32_HASH, TC_U32_ROOT.to_ne_bytes()));
    (filter.handle != 0).then_some(filter)
}
