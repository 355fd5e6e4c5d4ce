//! Services and their slices, who holds each frontend, and what has changed.

mod excerpt;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use bytemuck::Zeroable;
use tidegate_common::{Address, FrontendKey};

use super::demand::Demand;
use super::endpoints::{Location, Selection, select};
use super::frontend::{Claim, SetKey, claims};
use super::ledger::{Account, Ledger};
use crate::groups::Groups;
use crate::model::{EndpointSlice, Name, Service, Text};
use crate::{Config, Forwarding, Owner, Quotas};

#[derive(Clone, Debug, Default)]
pub(crate) struct Index {
    // Boxed, because a B-tree keeps about as many empty places as full ones.
    services: BTreeMap<Name, Box<Service>>,
    slices: BTreeMap<Name, Box<EndpointSlice>>,
    /// The names of each Service's slices, whether or not the Service exists.
    slices_of: Groups<Name, Text>,
    claims: Groups<FrontendKey, Claim>,
    /// The ClusterIPs of refused Services, which no other may take as an external address.
    reserved: Groups<Address, Name>,
    zone: Option<Text>,
    pub ledger: Ledger,
    /// The Services that ask for direct server return, and have an endpoint on no node, which nothing would unwrap for.
    pub(super) lacking_nodes: BTreeSet<Name>,
    /// The Services whose demand the ledger must compute again.
    dirty_demands: BTreeSet<Name>,
    /// The Services that a plan has refused or admitted again, until the engine's caller takes them.
    pub turned: BTreeSet<Name>,
    /// The Services whose sets may differ from the tables.
    pub(super) dirty_services: BTreeSet<Name>,
    /// The frontends that may differ from the tables, each with the owner to report if its deletion fails.
    pub(super) dirty_frontends: BTreeMap<FrontendKey, Owner>,
}

impl Index {
    pub(super) fn set_service(&mut self, name: Name, service: Option<Service>, config: &Config) {
        if self.service(&name) == service.as_ref() {
            return;
        }
        self.set_holdings(&name, self.ledger.serves(&name), false);
        match service {
            Some(service) => self.services.insert(name.clone(), Box::new(service)),
            None => self.services.remove(&name),
        };
        self.update_demand(&name, config);
        self.turned.remove(&name);
        self.set_holdings(&name, self.ledger.serves(&name), true);
        self.dirty_services.insert(name);
    }

    /// Adds or removes what a Service holds: its claims if it is served, and otherwise its reserved ClusterIPs.
    fn set_holdings(&mut self, name: &Name, is_served: bool, are_held: bool) {
        if is_served { self.set_claims(name, are_held) } else { self.set_reserved(name, are_held) }
    }

    fn set_reserved(&mut self, name: &Name, are_reserved: bool) {
        for address in self.service(name).map(|service| service.cluster_ips.clone()).unwrap_or_default() {
            let address = Address::from(address);
            match are_reserved {
                true => self.reserved.insert(address, name.clone()),
                false => self.reserved.remove(&address, name),
            }
            let first = FrontendKey { address, ..FrontendKey::zeroed() };
            for (&key, claims) in
                self.claims.as_map().range(first..).take_while(|(key, _)| key.address == address)
            {
                self.dirty_frontends.insert(key, Owner::Service(claims[0].service.clone()));
                self.dirty_services.insert(claims[0].service.clone());
            }
        }
    }

    fn set_claims(&mut self, name: &Name, are_made: bool) {
        for claim in Vec::from_iter(self.service(name).into_iter().flat_map(|it| claims(name, it))) {
            let key = claim.frontend.key();
            if !are_made {
                self.claims.remove(&key, &claim);
            }
            self.invalidate_frontend(key, name);
            if are_made {
                self.claims.insert(key, claim);
            }
        }
    }

    fn update_demand(&mut self, name: &Name, config: &Config) {
        let account = self.service(name).map(|service| {
            let (demand, steps) = Demand::of(service, self.slices_of(name), config);
            (Account { created: service.created, demand }, steps)
        });
        self.ledger.set(name, account);
        let lacks_nodes =
            self.service(name).is_some_and(|it| it.balancing().forwarding == Some(Forwarding::Dsr))
                && self.slices_of(name).flat_map(|slice| &slice.endpoints).any(|it| it.node.is_empty());
        let has_changed = if lacks_nodes {
            self.lacking_nodes.insert(name.clone())
        } else {
            self.lacking_nodes.remove(name)
        };
        if has_changed {
            let keys = Vec::from_iter(self.held(name).map(|(claim, _)| claim.frontend.key()));
            self.dirty_frontends.extend(keys.into_iter().map(|key| (key, Owner::Service(name.clone()))));
        }
    }

    pub(crate) fn set_quotas(&mut self, quotas: Quotas) {
        self.ledger.set_quotas(quotas);
        self.dirty_demands.extend(self.services.keys().cloned());
    }

    /// Decides which Services are served. Only those claim frontends, and so have sets.
    pub(super) fn admit(&mut self, config: &Config) {
        let standing = |ledger: &Ledger, name: &Name| (ledger.serves(name), ledger.hashes(name));
        let mut before = BTreeMap::new();
        for name in mem::take(&mut self.dirty_demands) {
            let old = standing(&self.ledger, &name);
            self.update_demand(&name, config);
            if standing(&self.ledger, &name) != old {
                before.insert(name, old);
            }
        }
        for (name, old) in self.ledger.rebalance() {
            before.entry(name).or_insert(old);
        }
        for (name, old @ (was_served, _)) in before {
            let new @ (is_served, _) = standing(&self.ledger, &name);
            if new != old && (was_served || is_served) {
                self.set_holdings(&name, was_served, false);
                self.set_holdings(&name, is_served, true);
                if was_served != is_served && !self.turned.remove(&name) {
                    self.turned.insert(name.clone());
                }
                self.dirty_services.insert(name);
            }
        }
    }

    /// Also makes the best rival Service dirty: it may gain or lose the frontend, and with it the need for a set.
    fn invalidate_frontend(&mut self, key: FrontendKey, claimant: &Name) {
        self.dirty_frontends.insert(key, Owner::Service(claimant.clone()));
        if let Some(rival) = self.claims.get(&key).iter().find(|claim| claim.service != *claimant) {
            self.dirty_services.insert(rival.service.clone());
        }
    }

    pub(crate) fn set_slice(&mut self, name: Name, slice: Option<EndpointSlice>) {
        if self.slice(&name) == slice.as_ref() {
            return;
        }
        let service_of =
            |slice: &EndpointSlice| Name { namespace: name.namespace.clone(), name: slice.service.clone() };
        if let Some(old) = self.slices.remove(&name) {
            self.slices_of.remove(&service_of(&old), &name.name);
            self.invalidate_endpoints(service_of(&old));
        }
        if let Some(slice) = slice {
            self.slices_of.insert(service_of(&slice), name.name.clone());
            self.invalidate_endpoints(service_of(&slice));
            self.slices.insert(name, Box::new(slice));
        }
    }

    fn invalidate_endpoints(&mut self, service: Name) {
        self.dirty_demands.insert(service.clone());
        self.dirty_services.insert(service);
    }

    pub(crate) fn set_zone(&mut self, zone: Option<Text>) {
        if self.zone != zone {
            self.zone = zone;
            self.dirty_services.extend(self.services.keys().cloned());
        }
    }

    pub(super) fn invalidate_all_frontends(&mut self) {
        for (&key, claims) in self.claims.as_map() {
            self.dirty_frontends.insert(key, Owner::Service(claims[0].service.clone()));
        }
    }

    pub(crate) fn service_count(&self) -> usize {
        self.services.len()
    }

    pub(crate) fn slice_count(&self) -> usize {
        self.slices.len()
    }

    pub(crate) fn winner(&self, key: &FrontendKey) -> Option<&Claim> {
        let is_free = |claim: &&Claim| !claim.is_external || self.reserved.get(&key.address).is_empty();
        self.claims.get(key).first().filter(is_free)
    }

    pub(super) fn holder(&self, key: &FrontendKey) -> Option<(&Claim, &Service)> {
        let claim = self.winner(key)?;
        Some((claim, self.service(&claim.service)?))
    }

    pub(super) fn services(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services.iter().map(|(name, service)| (name, service.as_ref()))
    }

    /// The sets behind the frontends that the Service holds. No other set could get its id back after a restart.
    pub(super) fn needed_sets(&self, name: &Name) -> BTreeSet<SetKey> {
        self.held(name).flat_map(|(claim, service)| claim.sets(service)).collect()
    }

    /// Those of [`Self::needed_sets`] that need a Maglev table.
    pub(super) fn hashed_sets(&self, name: &Name, config: &Config) -> BTreeSet<SetKey> {
        let has_room = self.ledger.hashes(name);
        let hashed =
            self.held(name).filter(|(claim, service)| has_room && claim.uses_maglev(service, config));
        hashed.map(|(claim, service)| claim.sets(service)).map(|[_, external]| external).collect()
    }

    fn held(&self, name: &Name) -> impl Iterator<Item = (Claim, &Service)> {
        let all = self.served(name).into_iter().flat_map(|it| claims(name, it).map(move |claim| (claim, it)));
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

    pub(crate) fn slice(&self, name: &Name) -> Option<&EndpointSlice> {
        self.slices.get(name).map(Box::as_ref)
    }

    /// `None` if the Service does not exist, or a quota refuses it.
    pub(crate) fn served(&self, name: &Name) -> Option<&Service> {
        self.service(name).filter(|_| self.ledger.serves(name))
    }

    pub(crate) fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name).map(Box::as_ref)
    }
}
