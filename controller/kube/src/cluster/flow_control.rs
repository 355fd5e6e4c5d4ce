//! Where API Priority and Fairness puts the agent's requests. Each answer gives that as UIDs.

use std::collections::{BTreeMap, BTreeSet};

use hyper::HeaderMap;
pub use tidegate_core::model::FlowControlClass as Class;
use tidegate_core::text::printable;
use tokio::sync::watch;

use crate::Kind;

pub(super) type NamesByUid = BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct Classes {
    /// From the last answer for each kind.
    uids: watch::Sender<BTreeMap<Kind, Class>>,
    names: watch::Sender<NamesByUid>,
}

impl Classes {
    pub(super) fn record(&self, kind: Kind, headers: &HeaderMap) {
        let uid = |header| Some(headers.get(header)?.to_str().ok()?.to_owned());
        let uids = uid("x-kubernetes-pf-flowschema-uid").zip(uid("x-kubernetes-pf-prioritylevel-uid"));
        let Some((flow_schema, priority_level)) = uids else { return };
        let class = Class { flow_schema, priority_level };
        self.uids.send_if_modified(|uids| uids.insert(kind, class.clone()) != Some(class));
    }

    pub(super) fn forget(&self, kind: Kind) {
        self.uids.send_if_modified(|uids| uids.remove(&kind).is_some());
    }

    pub(super) fn named(&self) -> BTreeSet<Class> {
        let names = self.names.borrow();
        let name = |uid: &String| printable(names.get(uid).unwrap_or(uid));
        let named = |class: &Class| Class {
            flow_schema: name(&class.flow_schema),
            priority_level: name(&class.priority_level),
        };
        self.uids.borrow().values().map(named).collect()
    }

    pub(super) fn set_names(&self, names: NamesByUid) {
        self.names.send_replace(names);
    }

    /// Waits for a UID that has no name and is not one of `known`.
    pub(super) async fn until_unnamed(&self, known: &BTreeSet<String>) {
        let mut changes = self.uids.subscribe();
        while self.unnamed().is_subset(known) && changes.changed().await.is_ok() {}
    }

    pub(super) fn unnamed(&self) -> BTreeSet<String> {
        let (names, classes) = (self.names.borrow(), self.uids.borrow());
        let uids = classes.values().flat_map(|class| [&class.flow_schema, &class.priority_level]);
        uids.filter(|uid| !names.contains_key(*uid)).cloned().collect()
    }
}
