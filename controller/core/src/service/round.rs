//! The state that is kept between the parts of a Service plan.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidegate_common::{FrontendKey, SetId};

use crate::Owner;
use crate::model::Name;
use crate::plan::Work;

/// A round ends when all dirty work has been tried once.
#[derive(Clone, Debug, Default)]
pub(super) struct Round {
    /// The work in the last plan, which may never be applied.
    pub planned: Batch,
    /// The work to retry in the next round.
    pub failed: Batch,
    /// Services whose Maglev tables are left for the next round. They are served meanwhile.
    pub unhashed: BTreeSet<Name>,
    /// Frontends to delete, after all the others are written.
    pub vacated: BTreeMap<FrontendKey, Owner>,
    /// Services with a set that loses its last backend, once frontends have moved away.
    pub emptied: BTreeSet<Name>,
}

/// Work that has been taken out of the dirty sets.
#[derive(Clone, Debug, Default)]
pub(super) struct Batch {
    pub services: BTreeSet<Name>,
    pub frontends: BTreeMap<FrontendKey, Owner>,
    pub retired: BTreeMap<SetId, Owner>,
    /// For each set, the frontends that leave it.
    pub departures: BTreeMap<SetId, Vec<FrontendKey>>,
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.services.is_empty() && self.frontends.is_empty() && self.retired.is_empty()
    }
}

impl Round {
    /// Keeps what the last plan left `unfinished`, and returns the Services that are done.
    pub(super) fn settle(&mut self, unfinished: &BTreeSet<Work>) -> BTreeSet<Name> {
        let Batch { mut services, frontends, retired, departures } = mem::take(&mut self.planned);
        let failed = &mut self.failed;
        if !unfinished.is_empty() {
            let is_stuck = |key: &FrontendKey| unfinished.contains(&Work::Frontend(*key));
            let is_unfinished = |name: &Name| unfinished.contains(&Work::SetsOf(name.clone()));
            let is_unhashed = |name: &&Name| unfinished.contains(&Work::MaglevOf((*name).clone()));
            self.unhashed.extend(services.iter().filter(is_unhashed).cloned());
            failed.services.extend(services.extract_if(.., is_unfinished));
            failed.frontends.extend(frontends.into_iter().filter(|(key, _)| is_stuck(key)));
            failed.departures.extend(departures.into_iter().filter(|(_, keys)| keys.iter().any(is_stuck)));
            let retired = retired.into_iter();
            failed.retired.extend(retired.filter(|(set, _)| unfinished.contains(&Work::RetiredSet(*set))));
        }
        services
    }
}
