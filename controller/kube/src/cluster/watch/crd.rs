//! A watch of a kind whose CRD can come, go and change its versions. Its objects count as deleted only when the
//! CRD is.

use super::Watch;
use super::looks::DISCOVERY_INTERVAL;
use crate::Key;
use crate::cluster::discovery::Definition;
use crate::cluster::failure::Failure;
use crate::in_force::{ByFile, Note};

impl Watch<'_> {
    pub(super) async fn recover_from_not_found(&mut self, failure: &Failure) {
        let outcome = match self.api.served_version().await {
            // Discovery lags, or the 404 is a proxy's.
            Ok(Some(version)) if version == self.api.version => return self.report_failure(failure).await,
            Ok(Some(version)) => return self.follow_version(version).await,
            Ok(None) => self.handle_unserved().await,
            Err(Failure::Status { code: 403, .. }) => self.handle_unserved().await.map(|_| false),
            Err(failure) => Err(failure),
        };
        match outcome {
            Ok(is_absent) => {
                self.is_absent = is_absent;
                self.shared.report(&self.connection_key(), None).await;
            }
            Err(failure) => self.report_failure(&failure).await,
        }
    }

    /// A server checks permissions first, so a 403 does not show whether the CRD is installed.
    pub(super) async fn recover_from_forbidden(&mut self) {
        if let Ok(None) = self.api.served_version().await {
            // The 403 is already reported, and is retried.
            let _ = self.handle_unserved().await;
        }
    }

    /// Returns whether the kind now counts as empty.
    async fn handle_unserved(&mut self) -> Result<bool, Failure> {
        self.version = None;
        self.backoff.shorten(DISCOVERY_INTERVAL);
        if self.is_awaited || !self.objects.known().is_empty() {
            let advice = match self.api.definition().await? {
                Definition::Present => Some("its CRD serves no version; serve one, or delete the CRD"),
                Definition::Unknown if self.had_objects() => Some(
                    "no version is served, and the agent may not see whether the CRD is deleted; \
                     grant list on customresourcedefinitions in the agent's ClusterRole",
                ),
                Definition::Unknown | Definition::Absent => None,
            };
            if let Some(advice) = advice {
                let resource = self.api.kind.resource();
                let message = format!("cannot watch {resource}: {advice}. {}", self.effect_while_unserved());
                self.api.servers.contact.set_stale(self.api.kind);
                self.shared.report(&self.version_key(), Some(message)).await;
                return Ok(false);
            }
            self.remove_all().await;
        }
        self.follow_version(self.api.kind.api_version().into()).await;
        self.confirm();
        Ok(true)
    }

    /// While the kind is absent, discovery is asked in place of a list: the CRD may come with any version.
    pub(super) async fn look_for_crd(&mut self) -> Result<(), Failure> {
        self.is_absent = false;
        let look = self.shared.looks.current(&mut self.api).await?;
        if let Some(version) = self.api.version_among(look.group).await? {
            self.follow_version(version).await;
        } else {
            self.is_absent = true;
            self.confirm();
            tokio::time::sleep_until(look.until).await;
        }
        Ok(())
    }

    /// Goes back to the version that this release knows, once that is served again.
    pub(super) async fn prefer_known_version(&mut self) {
        if !self.api.is_version_known()
            && let Ok(Some(version)) = self.api.served_version().await
            && version == self.api.kind.api_version()
        {
            self.follow_version(version).await;
        }
    }

    async fn follow_version(&mut self, version: String) {
        (self.api.version, self.version) = (version, None);
        self.report_version().await;
    }

    pub(super) async fn report_version(&mut self) {
        let (kind, version) = (self.api.kind, &self.api.version);
        let message = (!self.api.is_version_known()).then(|| {
            format!(
                "{} are not served as {}, so the agent follows {version}. A policy with a field that it does not \
                 know keeps its last version; upgrade Tidegate",
                kind.resource(),
                kind.api_version()
            )
        });
        self.shared.report(&self.version_key(), message).await;
    }

    fn effect_while_unserved(&self) -> &'static str {
        if self.is_awaited { "Until then the agent writes nothing" } else { "The last ones stay in force" }
    }

    fn version_key(&self) -> String {
        format!("version of {}", self.api.kind.resource())
    }

    fn note(&self) -> Option<Note> {
        self.api.kind.cluster_policy()?;
        Some(Note::of_kind(self.shared.state_dir?, self.api.kind))
    }

    fn had_objects(&self) -> bool {
        !self.objects.known().is_empty() || self.note().is_some_and(|note| note.may_exist())
    }

    /// Whether the maps may hold a version of this policy, which cannot be read. One that never was in force must
    /// not keep every new node from being programmed.
    pub(super) fn may_be_in_force(&self, key: &Key) -> bool {
        let is_noted =
            |note: Note| note.read().ok().is_none_or(|it| it.values().flatten().any(|it| it == key));
        key.kind.cluster_policy().is_some()
            && (!self.api.is_version_known() || self.note().is_none_or(is_noted))
    }

    /// Records the policies in force. The next agent may find the kind not served, or a policy unreadable.
    pub(super) async fn update_note(&mut self) {
        let Some(note) = self.note() else { return };
        let in_force =
            |key: &Key| !self.objects.unread().contains(key) || self.is_awaited && self.may_be_in_force(key);
        let mut keys = Vec::from_iter(self.objects.known().iter().filter(in_force));
        keys.sort_by(|one, other| one.name.cmp(&other.name));
        let wanted = (!self.objects.known().is_empty()).then(|| ByFile::from([(String::new(), keys)]));
        if note.read().ok().as_ref() != Some(wanted.as_ref().unwrap_or(&ByFile::new()))
            || note.may_exist() != wanted.is_some()
        {
            let failure = note.write(wanted.as_ref()).err();
            self.shared.report(&note.problem_key(), failure.map(|problem| problem.message)).await;
        }
    }
}
