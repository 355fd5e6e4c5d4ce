//! Finds a workload by the pods that it owns, where the workload's own object is not known.

use tidegate_core::Engine;
use tidegate_core::model::{Name, Pod};
use tidegate_kube::{Key, Kind};

/// The pod that stands for the workload. One on this node is preferred, since the kernel can be asked about it.
pub(crate) fn pod_of<'a>(engine: &'a Engine, workload: &Key) -> Option<&'a Name> {
    let pods = engine.pods_in(&workload.name.namespace).filter(|(_, pod)| belongs_to(pod, workload));
    let running = pods.filter_map(|(name, pod)| {
        let holder = engine.pod_at(*pod.addresses.first()?)?;
        (holder.namespace == workload.name.namespace && holder.name == *name).then_some((holder, pod))
    });
    running.min_by_key(|(_, pod)| (pod.terminating, pod.uid.is_none())).map(|(name, _)| name)
}

/// A pod names its topmost owner, so a Deployment's ReplicaSet and a CronJob's Job are known by labels.
fn belongs_to(pod: &Pod, Key { kind, name }: &Key) -> bool {
    let has_label = |key, value: &str| pod.labels.get(key).is_some_and(|found| found == value);
    match (pod.owner(), kind) {
        (Some(("Deployment", owner)), Kind::ReplicaSet) => (name.name.rsplit_once('-'))
            .is_some_and(|(base, hash)| base == owner && has_label("pod-template-hash", hash)),
        (Some(("CronJob", _)), Kind::Job) => has_label("job-name", &name.name),
        (owner, _) => owner == Some((kind.name(), &name.name)),
    }
}
