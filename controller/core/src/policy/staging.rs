//! Changes a policy table so that every lookup switches at the commit, and at no other write.

use std::collections::BTreeMap;
use std::iter;

use bytemuck::Zeroable;
use tidegate_common::{ClassId, Epoch, InterfaceIndex, LocalPod, NetworkKey, RuleKey, Staged, Verdict};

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

#[derive(Default)]
pub(super) struct Changes {
    pub pods: Vec<Change<InterfaceIndex, LocalPod>>,
    pub peers: Vec<Change<NetworkKey, ClassId>>,
    pub rules: Vec<Change<RuleKey, Verdict>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Sweep,
    Put,
    RetiringPut,
    Commit,
    Delete,
}

/// The operations on all the policy tables. An operation is several times as large as its change, so they are made
/// step by step.
#[derive(Default)]
pub(crate) struct Schedule {
    pub(super) epoch: Epoch,
    /// Whether values take effect without a commit, as they are written.
    pub(super) is_direct: bool,
    pub(super) changes: Changes,
}

impl Schedule {
    /// Each may run only if all before it have finished.
    pub(crate) fn steps(&self) -> impl Iterator<Item = Step> {
        const LONGEST_STEP: usize = 1024;
        [Phase::Sweep, Phase::Put, Phase::RetiringPut, Phase::Commit, Phase::Delete].into_iter().flat_map(
            |phase| {
                let mut ops = self.ops(phase);
                iter::from_fn(move || {
                    let step = Step::new(Owner::Policy, Work::Policy, ops.by_ref().take(LONGEST_STEP));
                    (step.len() > 0)
                        .then(|| if phase == Phase::RetiringPut { step.before_deletion() } else { step })
                })
            },
        )
    }

    pub(crate) fn append_to(self, plan: &mut Plan) {
        self.steps().fold(None, |previous, step| plan.push(step.after(previous)));
    }

    /// The order matters to direct writes: a class has its rules before it has members, and an `except` is there
    /// before the block around it.
    fn ops(&self, phase: Phase) -> impl Iterator<Item = Op> {
        let Changes { pods, peers, rules } = &self.changes;
        let commits =
            phase == Phase::Commit && !self.is_direct && (alters(pods) || alters(peers) || alters(rules));
        (rules.iter().filter_map(move |change| self.op(phase, Op::PolicyRule, change)))
            .chain(peers.iter().rev().filter_map(move |change| self.op(phase, Op::PolicyPeer, change)))
            .chain(pods.iter().filter_map(move |change| self.op(phase, Op::PolicyPod, change)))
            .chain(commits.then(|| Op::Commit(self.epoch + 1)))
    }

    fn op<K: Copy, S: Staged>(
        &self,
        phase: Phase,
        op: fn(K, Option<S>) -> Op,
        &Change { key, action, before, after, is_staged }: &Change<K, S::Value>,
    ) -> Option<Op> {
        match (phase, action) {
            (Phase::Put, Action::Add | Action::Update) | (Phase::RetiringPut, Action::Retire)
                if !is_staged =>
            {
                Some(op(key, Some(S::new(self.epoch, if self.is_direct { after } else { before }, after))))
            }
            (Phase::Sweep, Action::Sweep) | (Phase::Delete, Action::Retire | Action::Discard) => {
                Some(op(key, None))
            }
            _ => None,
        }
    }
}

fn alters<K, V: PartialEq>(changes: &[Change<K, V>]) -> bool {
    changes.iter().any(|change| change.before != change.after)
}
