//! Changes a policy table so that every lookup switches at the commit, and at no other write.

use std::collections::BTreeMap;

use bytemuck::Zeroable;
use tidegate_common::{Epoch, Staged};

use crate::plan::{Step, Work};
use crate::{Op, Owner, Plan};

pub(super) enum Desired<V> {
    Entry(V),
    /// No entry. Lookups get this value from the desired prefix around the key, or zero if there is none.
    Covered(V),
    /// No entry, at a key that no lookup reaches after the commit.
    Unreachable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Add,
    Update,
    /// Stage, and delete after the commit.
    Retire,
    /// Only delete after the commit.
    Discard,
    /// Delete first: an interrupted plan left the entry, it alters no lookup, and its room may be needed.
    Sweep,
}

pub(super) struct Change<K, V> {
    pub key: K,
    pub action: Action,
    pub before: V,
    pub after: V,
    /// The entry already reads as `before` now and as `after` past a commit.
    is_staged: bool,
}

/// Leaves out the keys that have the desired value both now and after a commit. `around` finds the installed entry that
/// a lookup would reach if the key had none of its own.
pub(super) fn changes<'a, K: Copy + Ord, S: Staged>(
    installed: &'a BTreeMap<K, S>,
    epoch: Epoch,
    around: impl Fn(K) -> Option<&'a S>,
    entries: impl Iterator<Item = (K, Desired<S::Value>)>,
) -> Vec<Change<K, S::Value>> {
    let change = |(key, desired)| {
        let inherited = || around(key).map_or_else(Zeroable::zeroed, |entry| *entry.at(epoch));
        let Some(entry) = installed.get(&key) else {
            let Desired::Entry(after) = desired else { return None };
            return Some(Change { key, action: Action::Add, before: inherited(), after, is_staged: false });
        };
        let (before, next) = (*entry.at(epoch), *entry.at(epoch + 1));
        let (action, after) = match desired {
            Desired::Entry(after) if before == after && next == after => return None,
            Desired::Entry(after) => (Action::Update, after),
            _ if before == inherited() => (Action::Sweep, before),
            Desired::Covered(after) => (Action::Retire, after),
            Desired::Unreachable => (Action::Discard, before),
        };
        Some(Change { key, action, before, after, is_staged: next == after })
    };
    entries.filter_map(change).collect()
}

/// The operations on all the policy tables, by when they must run.
#[derive(Default)]
pub(super) struct Schedule {
    epoch: Epoch,
    /// Whether values take effect without a commit, as they are written and in the order in which they were added.
    is_direct: bool,
    sweeps: Vec<Op>,
    puts: Vec<Op>,
    retiring_puts: Vec<Op>,
    needs_commit: bool,
    deletes: Vec<Op>,
}

impl Schedule {
    pub(super) fn new(epoch: Epoch, is_direct: bool) -> Self {
        Self { epoch, is_direct, ..Self::default() }
    }

    pub(super) fn add<'a, K: Copy + 'a, S: Staged>(
        &mut self,
        op: fn(K, Option<S>) -> Op,
        changes: impl IntoIterator<Item = &'a Change<K, S::Value>>,
    ) {
        for &Change { key, action, before, after, is_staged } in changes {
            let before = if self.is_direct { after } else { before };
            self.needs_commit |= before != after;
            let put = (!is_staged).then(|| op(key, Some(S::new(self.epoch, before, after))));
            match action {
                Action::Add | Action::Update => self.puts.extend(put),
                Action::Retire => {
                    self.retiring_puts.extend(put);
                    self.deletes.push(op(key, None));
                }
                Action::Discard => self.deletes.push(op(key, None)),
                Action::Sweep => self.sweeps.push(op(key, None)),
            }
        }
    }

    /// Nothing runs after a failure.
    pub(super) fn append_to(self, plan: &mut Plan) {
        let step = |ops| Step::new(Owner::Policy, Work::Policy, ops);
        let commit = Vec::from_iter(self.needs_commit.then_some(Op::Commit(self.epoch + 1)));
        let retiring_puts = step(self.retiring_puts).before_deletion();
        let mut previous = None;
        for step in [step(self.sweeps), step(self.puts), retiring_puts, step(commit), step(self.deletes)] {
            previous = plan.push(step.after(previous)).or(previous);
        }
    }
}
