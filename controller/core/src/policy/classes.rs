//! Groups members that match the same rules under one id. Used for both subjects and peers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::rule::RuleRef;
use crate::groups::Groups;
use crate::model::Protocol;

/// A rule that applies to a member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Match {
    pub rule: RuleRef,
    /// The numbers of the rule's port names, if the member is the destination.
    pub named_ports: Box<[(Protocol, u16)]>,
}

impl Match {
    pub(super) fn plain(rule: RuleRef) -> Self {
        Self { rule, named_ports: Box::default() }
    }
}

/// What the members of a class have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Signature {
    /// Sorted by rule.
    pub matches: Arc<[Match]>,
    /// Whether this is a subject that no NetworkPolicy isolates, so that traffic passes unless a rule denies it.
    pub is_open: bool,
    /// Whether this is a class of domain names, and not of addresses.
    pub is_for_names: bool,
}

impl Signature {
    pub(super) fn find(&self, rule: RuleRef) -> Option<&Match> {
        let position = self.matches.binary_search_by_key(&rule, |found| found.rule).ok()?;
        Some(&self.matches[position])
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = RuleRef> {
        self.matches.iter().map(|found| found.rule)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Class {
    pub signature: Signature,
    pub size: usize,
}

/// Ids are never 0.
#[derive(Clone, Debug)]
pub(super) struct Classes<M> {
    members: BTreeMap<M, u32>,
    classes: BTreeMap<u32, Class>,
    ids: BTreeMap<Signature, u32>,
    holders: Groups<RuleRef, u32>,
    last_id: u32,
}

impl<M: Copy + Ord> Classes<M> {
    /// Fresh ids start above `last_id`.
    pub(super) fn new(last_id: u32) -> Self {
        Self {
            members: BTreeMap::new(),
            classes: BTreeMap::new(),
            ids: BTreeMap::new(),
            holders: Groups::default(),
            last_id,
        }
    }

    pub(super) fn members(&self) -> &BTreeMap<M, u32> {
        &self.members
    }

    pub(super) fn get(&self, id: u32) -> Option<&Class> {
        self.classes.get(&id)
    }

    pub(super) fn signatures(&self) -> impl Iterator<Item = &Signature> {
        self.ids.keys()
    }

    /// The classes that match a rule.
    pub(super) fn holders(&self, rule: RuleRef) -> &[u32] {
        self.holders.get(&rule)
    }

    /// Moves each member to the class with its signature, or with `None` to no class. `installed` gives a member's id
    /// in the maps, or 0. Newly allocated ids are added to `fresh`. Returns the classes that were removed or created.
    pub(super) fn reassign(
        &mut self,
        signatures: impl Iterator<Item = (M, Option<Signature>)>,
        installed: impl Fn(&M) -> u32,
        fresh: &mut BTreeSet<u32>,
    ) -> Vec<(u32, Signature)> {
        let mut left = Vec::new();
        let mut newcomers: BTreeMap<Signature, Vec<M>> = BTreeMap::new();
        for (member, signature) in signatures {
            if let Some(old) = self.members.remove(&member) {
                self.class_mut(old).size -= 1;
                left.push(old);
            }
            let Some(signature) = signature else { continue };
            match self.ids.get(&signature) {
                Some(&id) => self.join(member, id),
                None => newcomers.entry(signature).or_default().push(member),
            }
        }
        let mut touched: Vec<_> = left.into_iter().filter_map(|id| self.end_if_empty(id)).collect();

        let newcomers: Vec<_> = newcomers.into_iter().collect();
        let elected = self.elect(&newcomers, installed);
        // Elected ids are taken first, so that no fresh one can be among them.
        let mut founders: Vec<_> = elected.into_iter().zip(newcomers).collect();
        founders.sort_by_key(|(id, _)| id.is_none());
        for (id, (signature, members)) in founders {
            let id = id.unwrap_or_else(|| {
                let id = self.fresh_id();
                fresh.insert(id);
                id
            });
            signature.rules().for_each(|rule| self.holders.insert(rule, id));
            self.ids.insert(signature.clone(), id);
            self.classes.insert(id, Class { signature: signature.clone(), size: 0 });
            members.into_iter().for_each(|member| self.join(member, id));
            touched.push((id, signature));
        }
        touched
    }

    /// Gives each free id to the new class with the most members that already have it.
    fn elect(&self, newcomers: &[(Signature, Vec<M>)], installed: impl Fn(&M) -> u32) -> Vec<Option<u32>> {
        let mut votes: BTreeMap<(usize, u32), usize> = BTreeMap::new();
        for (class, (_, members)) in newcomers.iter().enumerate() {
            for id in members.iter().map(&installed).filter(|&id| self.is_free(id)) {
                *votes.entry((class, id)).or_default() += 1;
            }
        }
        let mut ranking: Vec<_> = votes.into_iter().collect();
        ranking.sort_by_key(|&(_, count)| Reverse(count));

        let mut elected = vec![None; newcomers.len()];
        let mut taken = BTreeSet::new();
        for ((class, id), _) in ranking {
            if elected[class].is_none() && taken.insert(id) {
                elected[class] = Some(id);
            }
        }
        elected
    }

    fn is_free(&self, id: u32) -> bool {
        id != 0 && !self.classes.contains_key(&id)
    }

    fn fresh_id(&mut self) -> u32 {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if self.is_free(self.last_id) {
                return self.last_id;
            }
        }
    }

    fn join(&mut self, member: M, id: u32) {
        self.members.insert(member, id);
        self.class_mut(id).size += 1;
    }

    fn end_if_empty(&mut self, id: u32) -> Option<(u32, Signature)> {
        self.classes.get(&id).filter(|class| class.size == 0)?;
        let Class { signature, .. } = self.classes.remove(&id)?;
        self.ids.remove(&signature);
        signature.rules().for_each(|rule| self.holders.remove(&rule, &id));
        Some((id, signature))
    }

    fn class_mut(&mut self, id: u32) -> &mut Class {
        self.classes.get_mut(&id).expect("a class lasts as long as it has members")
    }
}
