//! Services and their slices, who holds each frontend, and what has changed.

mod excerpt;

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::FrontendKey;

use super::endpoints::{Location, Selection, select};
use super::frontend::{Claim, SetKey, claims};
use crate::groups::Groups;
use crate::model::{EndpointSlice, Name, Service, Text};
use crate::{Config, Owner};

#[derive(Clone, Debug, Default)]
pub struct Index {
    // Boxed, because a B-tree keeps about as many empty places as full ones.
    services: BTreeMap<Name, Box<Service>>,
    slices: BTreeMap<Name, Box<EndpointSlice>>,
    /// The names of each Service's slices, whether or not the Service exists.
    slices_of: Groups<Name, Text>,
    claims: Groups<FrontendKey, Claim>,
    zone: Option<Text>,
    /// The Services whose sets may differ from the tables.
    pub(super) marked_services: BTreeSet<Name>,
    /// The frontends that may differ, each with whom to name if its deletion fails.
    pub(super) marked_frontends: BTreeMap<FrontendKey, Owner>,
}

impl Index {
    pub fn set_service(&mut self, name: Name, service: Option<Service>) {
        if self.service(&name) == service.as_ref() {
            return;
        }
        if let Some(old) = self.services.remove(&name) {
            for claim in claims(&name, &old) {
                let key = claim.frontend.key();
                self.claims.remove(&key, &claim);
                self.mark_frontend(key, &name);
            }
        }
        if let Some(service) = service {
            for claim in claims(&name, &service) {
                let key = claim.frontend.key();
                self.mark_frontend(key, &name);
                self.claims.insert(key, claim);
            }
            self.services.insert(name.clone(), Box::new(service));
        }
        self.marked_services.insert(name);
    }

    /// Also marks the best rival, which may gain or lose the frontend and with it the need for a set.
    fn mark_frontend(&mut self, key: FrontendKey, claimant: &Name) {
        self.marked_frontends.insert(key, Owner::Service(claimant.clone()));
        if let Some(rival) = self.claims.get(&key).iter().find(|claim| claim.service != *claimant) {
            self.marked_services.insert(rival.service.clone());
        }
    }

    pub fn set_slice(&mut self, name: Name, slice: Option<EndpointSlice>) {
        if self.slice(&name) == slice.as_ref() {
            return;
        }
        let service_of =
            |slice: &EndpointSlice| Name { namespace: name.namespace.clone(), name: slice.service.clone() };
        if let Some(old) = self.slices.remove(&name) {
            self.slices_of.remove(&service_of(&old), &name.name);
            self.marked_services.insert(service_of(&old));
        }
        if let Some(slice) = slice {
            self.slices_of.insert(service_of(&slice), name.name.clone());
            self.marked_services.insert(service_of(&slice));
            self.slices.insert(name, Box::new(slice));
        }
    }

    pub fn set_zone(&mut self, zone: Option<Text>) {
        if self.zone != zone {
            self.zone = zone;
            self.marked_services.extend(self.services.keys().cloned());
        }
    }

    pub(super) fn mark_all_frontends(&mut self) {
        for (&key, claims) in self.claims.as_map() {
            self.marked_frontends.insert(key, Owner::Service(claims[0].service.clone()));
        }
    }

    pub fn service_count(&self) -> usize {
        self.services.len()
    }

    pub fn slice_count(&self) -> usize {
        self.slices.len()
    }

    pub fn winner(&self, key: &FrontendKey) -> Option<&Claim> {
        self.claims.get(key).first()
    }

    pub(super) fn holder(&self, key: &FrontendKey) -> Option<(&Claim, &Service)> {
        let claim = self.winner(key)?;
        Some((claim, self.service(&claim.service)?))
    }

    pub(super) fn services(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services.iter().map(|(name, service)| (name, service.as_ref()))
    }

    /// Only the sets behind frontends that the Service holds: no other could get its id back after a restart.
    pub(super) fn needed_sets(&self, name: &Name) -> BTreeSet<SetKey> {
        self.held(name).flat_map(|(claim, service)| claim.sets(service)).collect()
    }

    /// Those of [`Self::needed_sets`] that need a Maglev table.
    pub(super) fn hashed_sets(&self, name: &Name, config: &Config) -> BTreeSet<SetKey> {
        let hashed = self.held(name).filter(|(claim, service)| claim.uses_maglev(service, config));
        hashed.map(|(claim, service)| claim.sets(service)).map(|[_, external]| external).collect()
    }

    fn held(&self, name: &Name) -> impl Iterator<Item = (Claim, &Service)> {
        let all =
            self.service(name).into_iter().flat_map(|it| claims(name, it).map(move |claim| (claim, it)));
        all.filter(|(claim, _)| self.winner(&claim.frontend.key()) == Some(claim))
    }

    pub(super) fn select(&self, service: &Name, key: &SetKey, node: &Text) -> Selection {
        select(self.slices_of(service), key, Location { node, zone: self.zone.as_ref() })
    }

    pub(super) fn slices_of(&self, service: &Name) -> impl Iterator<Item = &EndpointSlice> {
        let slice =
            |name: &Text| &*self.slices[&Name { namespace: service.namespace.clone(), name: name.clone() }];
        self.slices_of.get(service).iter().map(slice)
    }

    pub fn slice(&self, name: &Name) -> Option<&EndpointSlice> {
        self.slices.get(name).map(Box::as_ref)
    }

    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name).map(Box::as_ref)
    }
}
