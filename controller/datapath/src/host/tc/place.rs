//! Puts our filter ahead of the others, as a tcx link is: one that accepts or redirects a packet hides it from the rest.

use std::io;
use std::os::fd::BorrowedFd;

use tidegate_common::InterfaceIndex;

use super::filter::{self, Filter, OUR_HANDLES, Side};
use crate::host::call;

/// Ahead of filters with automatic priorities, and clear of 1, which others claim for filters of their kind.
pub(super) const USUAL_PRIORITY: u16 = 2;

/// Returns whether a filter of ours was in its place already.
pub(crate) fn attach(index: InterfaceIndex, side: Side, name: &str, program: BorrowedFd) -> io::Result<bool> {
    let filters = filter::list(index, side)?;
    let new = choose(&filters).running(name, program);
    call::route(&new.add(index, side))?;
    let ours = filters.iter().filter(|filter| filter.is_ours());
    let (same, others): (Vec<_>, Vec<_>) =
        ours.partition(|it| (it.priority, it.handle) == (new.priority, new.handle));
    others.iter().try_for_each(|old| call::route(&old.delete(index, side)).map(drop))?;
    Ok(!same.is_empty())
}

pub(crate) fn detach(index: InterfaceIndex, side: Side) -> io::Result<()> {
    let filters = filter::list(index, side)?;
    filters.iter().filter(|it| it.is_ours()).try_for_each(|it| call::route(&it.delete(index, side)).map(drop))
}

/// How many filters run before ours, if that is there.
pub(crate) fn position(index: InterfaceIndex, side: Side) -> io::Result<Option<usize>> {
    let filters = filter::list(index, side)?;
    Ok(filters.iter().filter(|it| it.chain == 0 && it.handle != 0).position(Filter::is_ours))
}

/// Names the filter that ours cannot get ahead of.
pub fn rival(filters: &[Filter]) -> Option<String> {
    let first = filters.iter().find(|filter| filter.chain == 0 && filter.is_foreign())?;
    (first.priority == 1 && !first.can_share_priority())
        .then(|| format!("a {} filter with priority 1", first.kind))
}

fn choose(filters: &[Filter]) -> Filter {
    let filters = Vec::from_iter(filters.iter().filter(|filter| filter.chain == 0));
    let is_open =
        |&priority: &u16| filters.iter().all(|it| it.priority != priority || it.can_share_priority());
    let first_foreign = filters.iter().position(|filter| filter.is_foreign());
    // Within a priority, the newest runs first.
    let latest = first_foreign.map_or(USUAL_PRIORITY, |at| filters[at].priority.min(USUAL_PRIORITY));
    let ahead = (1..=latest).rev().find(is_open);
    match filters.iter().position(|filter| filter.is_ours()) {
        Some(at) if ahead.is_none() || first_foreign.is_none_or(|foreign| at < foreign) => {
            filters[at].clone()
        }
        ours => {
            let priority =
                ahead.or_else(|| (USUAL_PRIORITY..=u16::MAX).find(is_open)).unwrap_or(USUAL_PRIORITY);
            let is_taken = ours
                .is_some_and(|at| (filters[at].priority, filters[at].handle) == (priority, OUR_HANDLES[0]));
            Filter::ours(priority, OUR_HANDLES[usize::from(is_taken)])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ours_goes_first_where_the_kernel_allows() {
        let [usual, spare] = OUR_HANDLES;
        let other = |kind: &str, priority| Filter { kind: kind.into(), ..Filter::ours(priority, 1) };
        let ours = |priority| Filter::ours(priority, usual);
        for (filters, place, is_behind) in [
            (vec![], (2, usual), false),
            (vec![other("u32", 49152)], (2, usual), false),
            (vec![other("u32", 2)], (1, usual), false),
            (vec![other("bpf", 1)], (1, usual), false),
            (vec![ours(1), other("u32", 9)], (1, usual), false),
            (vec![other("bpf", 1), ours(2)], (1, usual), false),
            (vec![other("bpf", 2), ours(2)], (2, spare), false),
            (vec![other("u32", 1), other("flower", 2)], (3, usual), true),
            (vec![other("u32", 1), other("bpf", 2), ours(2)], (2, usual), true),
        ] {
            let chosen = choose(&filters);
            assert_eq!(
                ((chosen.priority, chosen.handle), rival(&filters).is_some()),
                (place, is_behind),
                "{filters:?}"
            );
        }
    }
}
