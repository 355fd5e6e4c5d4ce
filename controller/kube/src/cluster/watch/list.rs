//! Lists a kind, page by page.

use std::mem;
use std::time::{Duration, Instant};

use tidegate_core::model::Event;

use super::keys::Keys;
use super::{Watch, nameless, yield_to_other_watches};
use crate::Kind;
use crate::cluster::api::Part;
use crate::cluster::failure::Failure;
use crate::cluster::history::LastChange;
use crate::cluster::item::Item;
use crate::cluster::jitter::JitteredBackoff;
use crate::cluster::page::ListMetadata;

/// How often a page is requested before the list starts over.
const PAGE_ATTEMPTS: usize = 8;
const PART_OBJECTS: usize = 128;
/// How long a list is read before the other watches get a turn.
const LONGEST_TURN: Duration = Duration::from_micros(250);

/// The pages that have been read.
#[derive(Default)]
struct Listing {
    events: Vec<Event>,
    /// The known objects that it has not had so far.
    missing: Keys,
    last_change: Option<LastChange>,
    /// Some item did not say which object it is.
    has_nameless: bool,
}

impl Watch<'_> {
    /// For a command, which cannot retry for ever: it tries each address, and one of them twice.
    pub(crate) async fn list_or_give_up(&mut self) -> anyhow::Result<()> {
        let mut retries = self.api.servers.count();
        while let Err(failure) = self.list().await {
            anyhow::ensure!(retries > 0, self.api.advice(&failure));
            retries -= 1;
            self.api.failed(&failure);
            self.back_off(failure.retry_after()).await;
        }
        Ok(())
    }

    /// Starting a long list over would add to the load of a server that is throttling, and might never end.
    async fn later_page(&mut self, token: String, listing: &mut Listing) -> Result<ListMetadata, Failure> {
        let mut backoff = JitteredBackoff::default();
        for _ in 1..PAGE_ATTEMPTS {
            match self.page(Part::Next(token.clone()), listing).await {
                Err(failure) if failure.allows_resuming() => {
                    self.report_failure(&failure).await;
                    tokio::time::sleep(backoff.next(failure.retry_after(), 0)).await;
                }
                outcome => return outcome,
            }
        }
        self.page(Part::Next(token), listing).await
    }

    async fn page(&mut self, part: Part, listing: &mut Listing) -> Result<ListMetadata, Failure> {
        let (mut page, mut turn) = (self.api.page(part).await?, Instant::now());
        while let Some(object) = page.next().await? {
            let found = Item::new(&object, self.api.kind).filter(|item| !item.metadata.name.is_empty());
            listing.has_nameless |= found.is_none();
            if let Some(item) = found
                && let Some(key) = self.key(&item.metadata)
            {
                LastChange::update(&mut listing.last_change, &key, &item.metadata.resource_version, false);
                listing.events.extend(self.read(&key, &item).await);
                listing.missing.remove(&key);
            }
            if listing.events.len() >= PART_OBJECTS && self.may_send_parts() {
                self.shared.publish(self.api.kind, mem::take(&mut listing.events)).await;
            }
            if turn.elapsed() >= LONGEST_TURN {
                yield_to_other_watches().await;
                turn = Instant::now();
            }
        }
        page.finish()
    }

    fn new_listing(&self) -> Listing {
        Listing { missing: self.objects.known().clone(), ..Listing::default() }
    }

    /// Nothing is written before `Listed`, so a first list need not pile up. A cluster policy may have to wait for the Nodes.
    fn may_send_parts(&self) -> bool {
        self.is_awaited && self.api.kind.cluster_policy().is_none()
    }

    /// A later list is one change, however many pages it has: half of one may be a state that never existed.
    pub(super) async fn list(&mut self) -> Result<(), Failure> {
        let mut listing = self.new_listing();
        let may_lag = self.is_awaited && self.api.servers.first_lists_may_lag;
        let mut last =
            self.page(if may_lag { Part::WholeFromCache } else { Part::First }, &mut listing).await?;
        while !last.r#continue.is_empty() {
            last = match self.later_page(last.r#continue, &mut listing).await {
                // Paging outlasted etcd's history, and would do so again.
                Err(expired @ Failure::Status { code: 410, .. }) => {
                    self.api.failed(&expired);
                    listing = self.new_listing();
                    self.page(Part::Whole, &mut listing).await?
                }
                outcome => outcome?,
            };
        }
        if listing.has_nameless {
            // The nameless item may be a known object, which would count as deleted, or one that policy needs.
            let bears_on_policy = !matches!(self.api.kind, Kind::Service | Kind::EndpointSlice | Kind::Node);
            if bears_on_policy || !listing.missing.is_empty() {
                return Err(nameless());
            }
            tracing::warn!("skipped one of the {} whose name cannot be read", self.api.kind.resource());
        }
        self.report_version().await;
        self.end_list(listing.events, listing.missing).await;
        (self.version, self.last_change) = (Some(last.resource_version), listing.last_change);
        (self.may_have_missed_restore, self.expected_deletion) = (false, None);
        self.confirm();
        if self.api.kind == Kind::PeerNode {
            self.shared.peer_nodes.set_listed();
        }
        Ok(())
    }
}
