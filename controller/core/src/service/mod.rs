//! Plans the Service maps, in three phases: fill sets, change frontends, empty and remove sets.
//!
//! A plan can be made in parts. The parts keep that order, so every prefix is as safe as in a whole plan.

mod demand;
mod endpoints;
mod frontend;
mod ids;
mod index;
mod ledger;
mod locality;
mod maglev;
mod round;
mod slots;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use endpoints::Selection;
pub use frontend::{FrontendAddress, FrontendKind};
use ids::SetIds;
use index::Index;
use ipnet::IpNet;
use locality::Locality;
pub use locality::{HealthCheck, Traffic};
use round::Round;
use tidegate_common::{Frontend, FrontendKey, Present, SetId, SourceRangeKey};
pub use view::{FrontendView, LostFrontend, ServiceView};

use crate::model::{Name, Service};
use crate::plan::{Step, StepId, Work};
use crate::trie::{all_source_ranges, within};
use crate::{Config, Op, Owner, Plan, Tables};

#[derive(Clone, Debug)]
pub(crate) struct Services {
    pub index: Index,
    pub locality: Locality,
    config: Config,
    ids: SetIds,
    round: Round,
    has_adopted: bool,
    /// Whether failed work is retried only after [`Self::start_over`], rather than in the next round.
    pub holds_failures: bool,
}

/// The part of a plan that is being made.
struct Part<'a> {
    tables: &'a Tables,
    plan: &'a mut Plan,
    /// How many more entries this part may look at.
    room: usize,
    fills: BTreeMap<SetId, StepId>,
    /// For each set, the steps that take a frontend away from it.
    departures: BTreeMap<SetId, Vec<StepId>>,
}

impl Part<'_> {
    fn take<T>(&mut self, pop: impl FnOnce() -> Option<T>) -> Option<T> {
        let item = (self.room > 0).then(pop)??;
        self.room -= 1;
        Some(item)
    }

    fn spend(&mut self, entries: usize) {
        self.room = self.room.saturating_sub(entries);
    }

    /// Nothing waits for the Maglev table: where a row is missing, the programs pick at random.
    fn fill(&mut self, name: &Name, set: SetId, update: slots::Update) {
        self.spend(update.len());
        let step =
            |work: fn(Name) -> Work, ops| Step::new(Owner::Service(name.clone()), work(name.clone()), ops);
        let added = self.plan.push(step(Work::SetsOf, update.additions));
        self.plan.push(step(Work::MaglevOf, update.table).after(added));
        let removed = self.plan.push(step(Work::SetsOf, update.removals).after(added));
        self.fills.extend(removed.or(added).map(|last| (set, last)));
    }

    fn would_empty(&self, set: SetId, desired: &Selection) -> bool {
        desired.set.count == 0 && self.tables.backend_sets.get(&set).is_some_and(|old| old.count > 0)
    }
}

impl Services {
    pub(crate) fn new(config: Config) -> Self {
        let (index, locality, ids, round) = Default::default();
        Self { index, locality, config, ids, round, has_adopted: false, holds_failures: false }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn set_service(&mut self, name: Name, service: Option<Service>) {
        self.index.set_service(name, service, &self.config);
    }

    /// A frontend masquerades outsiders only if its family has a pod range.
    pub(crate) fn set_pod_ranges(&mut self, ranges: Vec<IpNet>) {
        self.config.cluster_cidrs = ranges;
        self.index.invalidate_all_frontends();
    }

    /// Continues the round, until the plan has looked at `room` entries or more.
    pub(crate) fn plan(&mut self, tables: &Tables, plan: &mut Plan, room: usize) {
        self.index.admit(&self.config);
        if !self.has_adopted {
            self.adopt(tables);
        }
        if !self.round.planned.is_empty() {
            self.start_over();
        }
        let part = &mut Part { tables, plan, room, fills: BTreeMap::new(), departures: BTreeMap::new() };
        while let Some(name) = part.take(|| self.index.dirty_services.pop_first()) {
            self.fill_sets(name, part);
        }
        // A Service that moves has its new frontend before it loses the old one.
        while let Some((key, last_owner)) = part.take(|| self.index.dirty_frontends.pop_first()) {
            if self.index.winner(&key).is_some() {
                self.round.vacated.remove(&key);
                self.change_frontend(key, last_owner, part);
            } else {
                self.round.vacated.insert(key, last_owner);
            }
        }
        while let Some((key, last_owner)) = part.take(|| self.round.vacated.pop_first()) {
            self.change_frontend(key, last_owner, part);
        }
        while let Some(name) = part.take(|| self.round.emptied.pop_first()) {
            self.empty_sets(name, part);
        }
        while let Some((set, owner)) = part.take(|| self.ids.retired.pop_first()) {
            let step = Step::new(owner.clone(), Work::RetiredSet(set), slots::remove(tables, set));
            self.tear_down(set, step, part);
            self.round.planned.retired.insert(set, owner);
        }
    }

    /// Returns whether the round has ended.
    pub(crate) fn settle(&mut self, unfinished: &BTreeSet<Work>) -> bool {
        for name in self.round.settle(unfinished) {
            self.locality.update(&name, &self.index, &self.config.node_name);
        }
        let has_ended = self.index.dirty_services.is_empty()
            && self.index.dirty_frontends.is_empty()
            && self.round.vacated.is_empty()
            && self.round.emptied.is_empty()
            && self.ids.retired.is_empty();
        if has_ended && !self.holds_failures {
            self.start_over();
        }
        has_ended
    }

    /// Makes all work dirty again that is not known to be done.
    pub(crate) fn start_over(&mut self) {
        let Round { planned, failed, unhashed, vacated, emptied } = mem::take(&mut self.round);
        self.index.dirty_services.extend(emptied.into_iter().chain(unhashed));
        self.index.dirty_frontends.extend(vacated);
        for batch in [failed, planned] {
            self.index.dirty_services.extend(batch.services);
            self.index.dirty_frontends.extend(batch.frontends);
            self.ids.retired.extend(batch.retired);
        }
    }

    /// Runs at the first plan, because only then is it known which Services own the installed frontends.
    fn adopt(&mut self, tables: &Tables) {
        self.has_adopted = true;
        self.ids = SetIds::recover(&self.index, tables);
        for &key in
            tables.frontends.keys().chain(tables.source_ranges.keys().map(|range| &range.data.frontend))
        {
            self.index.dirty_frontends.entry(key).or_insert(Owner::FormerService);
        }
    }

    fn fill_sets(&mut self, name: Name, part: &mut Part) {
        self.ids.assign(&name, self.index.needed_sets(&name), part.tables);
        let hashed = self.index.hashed_sets(&name, &self.config);
        for &(ref key, set) in self.ids.of(&name) {
            let desired = self.index.select(&name, key, &self.config.node_name);
            part.spend(desired.members.len());
            if part.would_empty(set, &desired) {
                self.round.emptied.insert(name.clone());
                continue;
            }
            part.fill(&name, set, slots::update(part.tables, set, &desired, hashed.contains(key)));
        }
        self.round.failed.services.remove(&name);
        self.round.planned.services.insert(name);
    }

    fn empty_sets(&mut self, name: Name, part: &mut Part) {
        for &(ref key, set) in self.ids.of(&name) {
            let desired = self.index.select(&name, key, &self.config.node_name);
            if part.would_empty(set, &desired) {
                let ops = slots::update(part.tables, set, &desired, false).into_ops();
                let step = Step::new(Owner::Service(name.clone()), Work::SetsOf(name.clone()), ops);
                self.tear_down(set, step, part);
            }
        }
        self.round.planned.services.insert(name);
    }

    fn tear_down(&self, set: SetId, step: Step, part: &mut Part) {
        part.spend(step.len());
        let step = step.after(part.departures.remove(&set).unwrap_or_default());
        part.plan.push(step.held_back(self.round.failed.departures.contains_key(&set)));
    }

    fn change_frontend(&mut self, key: FrontendKey, last_owner: Owner, part: &mut Part) {
        let tables = part.tables;
        let (owner, desired, ranges) = match self.desired_frontend(&key) {
            Some((owner, frontend, ranges)) => (owner, Some(frontend), ranges),
            None => (last_owner.clone(), None, BTreeSet::new()),
        };
        let installed = tables.frontends.get(&key).copied();
        part.spend(ranges.len());

        let new_ranges = ranges.iter().filter(|range| !tables.source_ranges.contains_key(range));
        let ops = (new_ranges.map(|&range| Op::SourceRange(range, Some(Present::default()))))
            .chain((installed != desired).then_some(Op::Frontend(key, desired)));
        let its_fills = sets_of(desired).filter_map(|set| part.fills.get(&set).copied());
        let is_unfilled = desired.is_some()
            && matches!(&owner, Owner::Service(name) if self.round.failed.services.contains(name));
        let step = Step::new(owner.clone(), Work::Frontend(key), ops).after(its_fills);
        let write = part.plan.push(step.held_back(is_unfilled));

        let old_ranges =
            within(&tables.source_ranges, all_source_ranges(key)).filter(|old| !ranges.contains(old));
        let ops = old_ranges.map(|range| Op::SourceRange(range, None));
        part.plan.push(Step::new(owner, Work::Frontend(key), ops).after(write));

        let mut new_sets = sets_of(desired);
        for old_set in sets_of(installed).filter(|&old_set| new_sets.next() != Some(old_set)) {
            part.departures.entry(old_set).or_default().extend(write);
            self.round.planned.departures.entry(old_set).or_default().push(key);
        }
        self.round.planned.frontends.insert(key, last_owner);
    }

    fn desired_frontend(&self, key: &FrontendKey) -> Option<(Owner, Frontend, BTreeSet<SourceRangeKey>)> {
        let (claim, service) = self.index.holder(key)?;
        let sets = (claim.sets(service)).map(|set| {
            self.ids.get(&claim.service, &set).expect("a Service is marked when it wins a frontend")
        });
        let mut entry = claim.entry(service, &self.config, sets);
        if !self.index.ledger.hashes(&claim.service) {
            entry.flags &= !Frontend::MAGLEV;
        }
        if self.index.lacking_nodes.contains(&claim.service) {
            entry.flags &= !Frontend::DSR;
        }
        Some((Owner::Service(claim.service.clone()), entry, claim.source_ranges(service)))
    }
}

fn sets_of(frontend: Option<Frontend>) -> impl Iterator<Item = SetId> {
    frontend.into_iter().flat_map(|frontend| [frontend.internal_set, frontend.external_set])
}
