//! Chooses the labels by which policies name each workload.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use tidegate_api::history::Workload;

/// Keys that by convention say what a pod is.
const IDENTITY: [&str; 7] = [
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/component",
    "app",
    "k8s-app",
    "name",
    "component",
];
/// A key with one of these words changes with a release, or from pod to pod.
const UNSTABLE_WORDS: [&str; 18] = [
    "build",
    "chart",
    "checksum",
    "commit",
    "date",
    "digest",
    "generation",
    "hash",
    "index",
    "ordinal",
    "rev",
    "revision",
    "sha",
    "tag",
    "timestamp",
    "uid",
    "uuid",
    "ver",
];

/// The next run of a Job may have another name, so these select only a pod that has no other label.
const OF_A_RUN: [&str; 2] = ["job-name", "batch.kubernetes.io/job-name"];

type Labels<'a> = BTreeMap<&'a str, &'a str>;

/// A workload, whatever its pods' labels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Controller<'a> {
    pub(super) namespace: &'a str,
    pub(super) name: &'a str,
    pub(super) kind: &'a str,
}

/// `labels` is never empty.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Selector<'a> {
    pub(super) labels: Labels<'a>,
    /// Keys that a pod must not have.
    pub(super) absent: BTreeSet<&'a str>,
}

/// The pods of one policy.
pub(super) struct Subject<'a> {
    /// The first of the controllers with this selector.
    pub(super) owner: Controller<'a>,
    pub(super) selector: &'a Selector<'a>,
    /// All that the selector matches.
    pub(super) members: Vec<&'a Workload>,
}

pub(super) struct Selectors<'a> {
    namespaces: BTreeMap<&'a str, Namespace<'a>>,
    chosen: BTreeMap<Controller<'a>, Selector<'a>>,
}

/// The distinct sets of stable labels in a namespace.
struct Namespace<'a> {
    sets: Vec<(Labels<'a>, Vec<&'a Workload>)>,
    by_label: BTreeMap<(&'a str, &'a str), Vec<usize>>,
}

impl<'a> Selectors<'a> {
    pub(super) fn choose(workloads: &BTreeSet<&'a Workload>) -> Self {
        let mut sets = BTreeMap::<&str, BTreeMap<Labels, Vec<&Workload>>>::new();
        let mut controllers = BTreeMap::<Controller, BTreeSet<Labels>>::new();
        for workload in workloads {
            let all = workload.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
            let mut labels: Labels = all.filter(|(key, _)| is_stable(key)).collect();
            if !labels.keys().all(|key| OF_A_RUN.contains(key)) {
                labels.retain(|key, _| !OF_A_RUN.contains(key));
            }
            sets.entry(&workload.namespace).or_default().entry(labels.clone()).or_default().push(workload);
            controllers.entry(Controller::of(workload)).or_default().insert(labels);
        }
        let namespaces: BTreeMap<_, _> =
            sets.into_iter().map(|(name, sets)| (name, Namespace::new(sets))).collect();
        // Thousands of pods without a controller may have the same labels.
        let mut known = BTreeMap::new();
        let choose = |(controller, own): (Controller<'a>, BTreeSet<Labels<'a>>)| {
            let entry = known.entry((controller.namespace, own));
            Some((
                controller,
                entry.or_insert_with_key(|(name, own)| namespaces[name].selector(own)).clone()?,
            ))
        };
        let chosen = controllers.into_iter().filter_map(choose).collect();
        Self { namespaces, chosen }
    }

    /// `None` if its pods have no stable label in common.
    pub(super) fn of(&self, controller: Controller<'a>) -> Option<&Selector<'a>> {
        self.chosen.get(&controller)
    }

    /// Controllers with the same selector are one subject: a policy for one alone would cut the others off.
    pub(super) fn subjects(&self) -> Vec<Subject<'_>> {
        let mut seen = BTreeSet::new();
        let distinct =
            self.chosen.iter().filter(|(owner, selector)| seen.insert((owner.namespace, *selector)));
        distinct
            .map(|(&owner, selector)| {
                let sets = self.namespaces[owner.namespace].with_labels(&selector.labels);
                let selected = sets.filter(|(set, _)| !selector.forbids_a_key_of(set));
                Subject { owner, selector, members: selected.flat_map(|(_, all)| all).copied().collect() }
            })
            .collect()
    }
}

impl<'a> Namespace<'a> {
    fn new(sets: BTreeMap<Labels<'a>, Vec<&'a Workload>>) -> Self {
        let mut by_label = BTreeMap::<_, Vec<_>>::new();
        for (index, labels) in sets.keys().enumerate() {
            labels.iter().for_each(|(key, value)| by_label.entry((*key, *value)).or_default().push(index));
        }
        Self { sets: sets.into_iter().collect(), by_label }
    }

    /// Looks only at the sets with the rarest of the labels.
    fn with_labels(&self, labels: &Labels<'a>) -> impl Iterator<Item = &(Labels<'a>, Vec<&'a Workload>)> {
        let rarest =
            labels.iter().map(|(key, value)| &self.by_label[&(*key, *value)]).min_by_key(|it| it.len());
        let candidates = rarest.into_iter().flatten().map(|index| &self.sets[*index]);
        candidates.filter(|(set, _)| labels.iter().all(|(key, value)| set.get(key) == Some(value)))
    }

    /// `own` are the label sets of one controller.
    fn selector(&self, own: &BTreeSet<Labels<'a>>) -> Option<Selector<'a>> {
        let mut common = own.first()?.clone();
        common.retain(|key, value| own.iter().all(|set| set.get(key) == Some(value)));
        let mut labels = common.clone();
        if common.keys().any(|key| IDENTITY.contains(key)) {
            labels.retain(|key, _| IDENTITY.contains(key));
        }
        let next_difference = |labels: &Labels<'a>| {
            let differs = |set: &Labels| common.iter().find(|(key, value)| set.get(*key) != Some(*value));
            self.with_labels(labels).find_map(|(set, _)| differs(set))
        };
        while let Some((key, value)) = next_difference(&labels) {
            labels.insert(key, value);
        }

        // What still matches has all of the common labels, as a canary does, so only a further key sets it apart.
        let own_keys: BTreeSet<_> = own.iter().flat_map(Labels::keys).collect();
        let mut selector = Selector { labels: labels.clone(), absent: BTreeSet::new() };
        for (set, _) in self.with_labels(&labels) {
            if !selector.forbids_a_key_of(set) {
                selector.absent.extend(set.keys().find(|key| !own_keys.contains(key)));
            }
        }
        (!labels.is_empty()).then_some(selector)
    }
}

fn is_stable(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key).to_lowercase();
    !(key.starts_with("topology.kubernetes.io/")
        || name.contains("version")
        || name.ends_with("pod-name")
        || name.split(['-', '_', '.']).any(|word| UNSTABLE_WORDS.contains(&word)))
}

impl Selector<'_> {
    fn forbids_a_key_of(&self, set: &Labels) -> bool {
        set.keys().any(|key| self.absent.contains(key))
    }
}

impl<'a> Subject<'a> {
    /// The controllers besides the owner whose pods are selected.
    pub(super) fn others(&self) -> BTreeSet<Controller<'a>> {
        self.members.iter().map(|member| Controller::of(member)).filter(|it| *it != self.owner).collect()
    }
}

impl<'a> Controller<'a> {
    pub(super) fn of(workload: &'a Workload) -> Self {
        Self { namespace: &workload.namespace, name: &workload.name, kind: &workload.kind }
    }
}

impl fmt::Display for Controller<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.namespace, self.kind.to_lowercase(), self.name)
    }
}
