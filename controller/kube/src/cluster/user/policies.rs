//! Reads policies, and has the API server say which pods they select.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{GetParams, ListParams};
use kube::core::Selector;
use serde::Deserialize;
use serde_json::Value;

use super::objects::text;
use super::{Pod, User, collection, has_code};
use crate::{Key, Kind};

impl User {
    pub async fn policy(&self, key: &Key) -> Result<Value> {
        let request = collection(key.kind, Some(&key.name.namespace));
        let policy = self.read(request.get(&key.name.name, &GetParams::default())?).await;
        policy.with_context(|| format!("cannot get {key}"))
    }

    /// The NetworkPolicies of these namespaces, or of all if there are none, and every cluster policy.
    pub async fn policies(&self, namespaces: &[String]) -> Result<Vec<(Key, Value)>> {
        let mut lists = Vec::from_iter(namespaces.iter().map(|it| (Kind::NetworkPolicy, Some(it.as_str()))));
        lists.extend(namespaces.is_empty().then_some((Kind::NetworkPolicy, None)));
        lists.extend(Kind::all().filter(|kind| kind.cluster_policy().is_some()).map(|kind| (kind, None)));
        let mut all = Vec::new();
        for (kind, namespace) in lists {
            let policies: Vec<Value> = match self.list(kind, namespace, ListParams::default()).await {
                // Its CRD is not installed.
                Err(error) if has_code(&error, 404) => continue,
                listed => listed?,
            };
            for policy in policies {
                let [namespace, name] = ["namespace", "name"].map(|field| text(&policy["metadata"][field]));
                all.push((Key::new(kind, &namespace, &name), policy));
            }
        }
        Ok(all)
    }

    /// Those that run, or whose init containers do, and have a network of their own. Policy applies to no other.
    pub async fn selected_pods(&self, key: &Key, policy: &Value) -> Result<Vec<Pod>> {
        let mut pods = if key.kind.is_namespaced() {
            self.pods(Some(&key.name.namespace), &selector(&policy["spec"]["podSelector"])?).await?
        } else {
            self.subjects(&policy["spec"]["subject"]).await?
        };
        pods.retain(|pod| {
            (pod.is_running() || pod.phase == "Pending" && pod.has_address) && !pod.host_network
        });
        Ok(pods)
    }

    async fn subjects(&self, subject: &Value) -> Result<Vec<Pod>> {
        let of_namespaces = subject.get("namespaces").unwrap_or(&subject["pods"]["namespaceSelector"]);
        let params = ListParams::default().labels(&selector(of_namespaces)?);
        let namespaces: Vec<Value> = self.list(Kind::Namespace, None, params).await?;
        let namespaces = BTreeSet::from_iter(namespaces.iter().map(|it| text(&it["metadata"]["name"])));
        let mut pods = self.pods(None, &selector(&subject["pods"]["podSelector"])?).await?;
        pods.retain(|pod| namespaces.contains(&pod.namespace));
        Ok(pods)
    }
}

/// In the syntax of a list's query. One that is left out selects all.
fn selector(value: &Value) -> Result<String> {
    let read = || {
        let selector = Option::<LabelSelector>::deserialize(value)?.unwrap_or_default();
        anyhow::Ok(Selector::try_from(selector)?.to_string())
    };
    read().context("cannot read the policy's selector")
}
