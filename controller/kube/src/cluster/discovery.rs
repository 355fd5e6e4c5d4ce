//! Finds out whether a kind's CRD is installed, and which versions it serves. A 404 alone does not show that.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::api::Api;
use super::failure::Failure;
use crate::Kind;

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Group {
    /// The preferred one comes first.
    versions: Vec<Version>,
}

#[derive(Clone, Deserialize)]
struct Version {
    version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
}

#[derive(Deserialize)]
struct Definitions {
    items: Option<Vec<IgnoredAny>>,
    #[serde(rename = "metadata")]
    _metadata: IgnoredAny,
}

/// Whether the CRD of a kind that is not served is still there, and its objects with it.
#[derive(PartialEq)]
pub(super) enum Definition {
    Present,
    Absent,
    /// The agent has no permission to list CRDs.
    Unknown,
}

impl Api {
    /// The `apiVersion` to follow, which is the one that this release knows if that is served.
    pub(super) async fn served_version(&mut self) -> Result<Option<String>, Failure> {
        let group = self.policy_group().await?;
        self.version_among(group).await
    }

    pub(super) async fn policy_group(&mut self) -> Result<Group, Failure> {
        self.discover(Kind::POLICY_GROUP).await
    }

    pub(super) async fn version_among(&mut self, group: Group) -> Result<Option<String>, Failure> {
        let qualified = |it: Version| format!("{}/{}", Kind::POLICY_GROUP, it.version);
        let mut versions = Vec::from_iter(group.versions.into_iter().map(qualified));
        versions.sort_by_key(|version| version != self.kind.api_version());
        for version in versions {
            let Resources { resources } = self.discover(&version).await?;
            if resources.iter().any(|resource| resource.name == self.kind.resource()) {
                return Ok(Some(version));
            }
        }
        Ok(None)
    }

    async fn discover<T: Default + serde::de::DeserializeOwned>(&mut self, name: &str) -> Result<T, Failure> {
        match self.get(&format!("/apis/{name}")).await {
            Err(Failure::Status { code: 404, .. }) => Ok(T::default()),
            answer => answer,
        }
    }

    /// It asks for a list of one, since an empty list proves more than a 404, which any proxy can send.
    pub(super) async fn definition(&mut self) -> Result<Definition, Failure> {
        let name = format!("{}.{}", self.kind.resource(), Kind::POLICY_GROUP);
        match self.get(&format!("{DEFINITIONS}?fieldSelector=metadata.name%3D{name}")).await {
            Ok(Definitions { items: Some(items), .. }) if !items.is_empty() => Ok(Definition::Present),
            Ok(_) => Ok(Definition::Absent),
            Err(Failure::Status { code: 403, .. }) => Ok(Definition::Unknown),
            Err(Failure::Status { code: 404, .. }) if self.is_reached().await => Ok(Definition::Unknown),
            Err(failure) => Err(failure),
        }
    }

    /// A proxy that has lost its route answers 404 to everything. An API server always has `/version`.
    async fn is_reached(&mut self) -> bool {
        let answer = self.get::<IgnoredAny>("/version").await;
        matches!(answer, Ok(_) | Err(Failure::Status { code: 401 | 403, .. }))
    }
}
