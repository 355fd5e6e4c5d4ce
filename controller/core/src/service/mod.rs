//! Plans the Service maps, in three phases: fill sets, change frontends, empty and remove sets.

mod endpoints;
mod frontend;
mod ids;
mod index;
mod locality;
mod slots;
mod view;

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use tidegate_common::{Frontend, FrontendKey, Present, SetId, SourceRangeKey};

pub use frontend::{FrontendAddress, FrontendKind};
use ids::SetIds;
use index::Index;
use locality::Locality;
pub use locality::{HealthCheck, Traffic};
pub use view::{FrontendView, LostFrontend, ServiceView};

use crate::plan::{Step, StepId, Work};
use crate::trie::{all_source_ranges, within};
use crate::{Config, Op, Owner, Plan, Tables};

#[derive(Clone, Debug)]
pub struct Services {
    pub index: Index,
    pub locality: Locality,
    config: Config,
    ids: SetIds,
    has_adopted: bool,
}

/// For each set, the steps that take a frontend away from it.
type Departures = BTreeMap<SetId, Vec<StepId>>;

impl Services {
    pub fn new(config: Config) -> Self {
        let (index, locality, ids) = Default::default();
        Self { index, locality, config, ids, has_adopted: false }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// A frontend masquerades outsiders only if its family has a pod range.
    pub fn set_pod_ranges(&mut self, ranges: Vec<IpNet>) {
        self.config.cluster_cidrs = ranges;
        self.index.mark_all_frontends();
    }

    pub fn plan(&mut self, tables: &Tables, plan: &mut Plan) {
        if !self.has_adopted {
            self.adopt(tables);
        }

        let mut fills = BTreeMap::new();
        let mut teardowns = Vec::new();
        for name in &self.index.marked_services {
            self.ids.assign(name, self.index.needed_sets(name), tables);
            for &(ref key, set) in self.ids.of(name) {
                let wanted = self.index.select(name, key, &self.config.node_name);
                let ops = slots::update(tables, set, &wanted);
                let step = Step::new(Owner::Service(name.clone()), Work::SetsOf(name.clone()), ops);
                if wanted.set.count == 0 && tables.backend_sets.get(&set).is_some_and(|old| old.count > 0) {
                    teardowns.push((set, step));
                } else if let Some(fill) = plan.push(step) {
                    fills.insert(set, fill);
                }
            }
        }

        let mut departures = self.plan_frontends(tables, &fills, plan);

        for (&set, owner) in &self.ids.retired {
            teardowns
                .push((set, Step::new(owner.clone(), Work::RetiredSet(set), slots::remove(tables, set))));
        }
        for (set, step) in teardowns {
            plan.push(step.after(departures.remove(&set).unwrap_or_default()));
        }
    }

    pub fn settle(&mut self, unfinished: &BTreeSet<Work>) {
        for name in std::mem::take(&mut self.index.marked_services) {
            if unfinished.contains(&Work::SetsOf(name.clone())) {
                self.index.marked_services.insert(name);
            } else {
                self.locality.update(&name, &self.index, &self.config.node_name);
            }
        }
        self.index.marked_frontends.retain(|&key, _| unfinished.contains(&Work::Frontend(key)));
        self.ids.retired.retain(|&set, _| unfinished.contains(&Work::RetiredSet(set)));
    }

    /// Waits for the first plan, because only then is it known whose the installed frontends are.
    fn adopt(&mut self, tables: &Tables) {
        self.has_adopted = true;
        self.ids = SetIds::recover(&self.index, tables);
        for &key in
            tables.frontends.keys().chain(tables.source_ranges.keys().map(|range| &range.data.frontend))
        {
            self.index.marked_frontends.entry(key).or_insert(Owner::FormerService);
        }
    }

    fn plan_frontends(
        &self,
        tables: &Tables,
        fills: &BTreeMap<SetId, StepId>,
        plan: &mut Plan,
    ) -> Departures {
        let mut departures = Departures::new();
        // A Service that moves has its new frontend before it loses the old one.
        let (held, vacated): (Vec<_>, Vec<_>) =
            self.index.marked_frontends.iter().partition(|(key, _)| self.index.winner(key).is_some());
        for (&key, last_owner) in held.into_iter().chain(vacated) {
            let (owner, wanted, ranges) = match self.wanted_frontend(&key) {
                Some((owner, frontend, ranges)) => (owner, Some(frontend), ranges),
                None => (last_owner.clone(), None, BTreeSet::new()),
            };
            let installed = tables.frontends.get(&key).copied();

            let new_ranges = ranges.iter().filter(|range| !tables.source_ranges.contains_key(range));
            let ops = (new_ranges.map(|&range| Op::SourceRange(range, Some(Present::default()))))
                .chain((installed != wanted).then_some(Op::Frontend(key, wanted)));
            let its_fills = sets_of(wanted).filter_map(|set| fills.get(&set).copied());
            let write = plan.push(Step::new(owner.clone(), Work::Frontend(key), ops).after(its_fills));

            let old_ranges =
                within(&tables.source_ranges, all_source_ranges(key)).filter(|old| !ranges.contains(old));
            let ops = old_ranges.map(|range| Op::SourceRange(range, None));
            plan.push(Step::new(owner, Work::Frontend(key), ops).after(write));

            let mut new_sets = sets_of(wanted);
            for old_set in sets_of(installed).filter(|&old_set| new_sets.next() != Some(old_set)) {
                departures.entry(old_set).or_default().extend(write);
            }
        }
        departures
    }

    fn wanted_frontend(&self, key: &FrontendKey) -> Option<(Owner, Frontend, BTreeSet<SourceRangeKey>)> {
        let (claim, service) = self.index.holder(key)?;
        let sets = (claim.sets(service)).map(|set| {
            self.ids.get(&claim.service, &set).expect("a Service is marked when it wins a frontend")
        });
        let entry = claim.entry(service, &self.config, sets);
        Some((Owner::Service(claim.service.clone()), entry, claim.source_ranges(service)))
    }
}

fn sets_of(frontend: Option<Frontend>) -> impl Iterator<Item = SetId> {
    frontend.into_iter().flat_map(|frontend| [frontend.internal_set, frontend.external_set])
}
