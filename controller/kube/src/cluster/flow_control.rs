//! Where API Priority and Fairness puts the agent's requests. The server says it in UIDs; their names take a
//! right that the agent may lack.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hyper::HeaderMap;
use kube::api::ListParams;
use kube::core::{ObjectList, PartialObjectMeta, Request};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Servers;
use crate::{Kind, printable};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(3600);

/// Each is a name, or a UID if the name is not known.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Class {
    pub flow_schema: String,
    pub priority_level: String,
}

type NamesByUid = BTreeMap<String, String>;

#[derive(Default)]
pub struct Classes {
    /// From the last answer for each kind.
    uids: watch::Sender<BTreeMap<Kind, Class>>,
    names: watch::Sender<NamesByUid>,
}

impl Classes {
    pub fn note(&self, kind: Kind, headers: &HeaderMap) {
        let uid = |header| Some(headers.get(header)?.to_str().ok()?.to_owned());
        let uids = uid("x-kubernetes-pf-flowschema-uid").zip(uid("x-kubernetes-pf-prioritylevel-uid"));
        let Some((flow_schema, priority_level)) = uids else { return };
        let class = Class { flow_schema, priority_level };
        self.uids.send_if_modified(|uids| uids.insert(kind, class.clone()) != Some(class));
    }

    pub fn forget(&self, kind: Kind) {
        self.uids.send_if_modified(|uids| uids.remove(&kind).is_some());
    }

    pub fn named(&self) -> BTreeSet<Class> {
        let names = self.names.borrow();
        let name = |uid: &String| printable(names.get(uid).unwrap_or(uid));
        let named = |class: &Class| Class {
            flow_schema: name(&class.flow_schema),
            priority_level: name(&class.priority_level),
        };
        self.uids.borrow().values().map(named).collect()
    }

    fn unnamed(&self) -> BTreeSet<String> {
        let (names, classes) = (self.names.borrow(), self.uids.borrow());
        let uids = classes.values().flat_map(|class| [&class.flow_schema, &class.priority_level]);
        uids.filter(|uid| !names.contains_key(*uid)).cloned().collect()
    }
}

/// Asks for names when a new UID shows, and ever more rarely while one has none.
pub async fn keep_named(servers: &Servers) {
    let classes = &servers.contact.classes;
    let (mut news, mut asked_for, mut pause) = (classes.uids.subscribe(), BTreeSet::new(), FIRST_RETRY);
    loop {
        let retry = tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0));
        let new_uid =
            async { while classes.unnamed().is_subset(&asked_for) && news.changed().await.is_ok() {} };
        tokio::select! {
            () = new_uid => pause = FIRST_RETRY,
            () = retry, if !classes.unnamed().is_empty() => pause = LAST_RETRY.min(pause * 4),
        }
        // A new flow schema shows on every node at about the same time.
        tokio::time::sleep(FIRST_RETRY.mul_f64(fastrand::f64())).await;
        asked_for = classes.unnamed();
        match names(servers).await {
            Ok(names) => drop(classes.names.send_replace(names)),
            Err(error) => tracing::debug!("cannot name the flow schema: {}", printable(&error.to_string())),
        }
    }
}

async fn names(servers: &Servers) -> anyhow::Result<NamesByUid> {
    let (client, mut names) = (servers.client(), NamesByUid::new());
    for resource in ["flowschemas", "prioritylevelconfigurations"] {
        let request = Request::new(format!("/apis/flowcontrol.apiserver.k8s.io/v1/{resource}"));
        let answer = client.request(request.list_metadata(&ListParams::default().match_any())?);
        let list: ObjectList<PartialObjectMeta> =
            tokio::time::timeout(servers.longest_silence, answer).await??;
        names.extend(list.items.into_iter().filter_map(|item| item.metadata.uid.zip(item.metadata.name)));
    }
    Ok(names)
}
