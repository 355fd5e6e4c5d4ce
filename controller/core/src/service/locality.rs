//! What load balancers and dashboards are told about Services with a `Local` traffic policy.

use std::collections::{BTreeMap, BTreeSet};

use super::frontend::SetKey;
use super::index::Index;
use crate::model::{Family, Name, Service, Text, TrafficPolicy};

/// What a Service's `healthCheckNodePort` reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub port: u16,
    /// The distinct addresses of ready endpoints on this node, for each family of the Service.
    local_endpoints: Vec<(Family, usize)>,
}

impl HealthCheck {
    /// A probe over a family that the Service lacks gets the count of its other family.
    pub fn local_endpoints(&self, probe: Family) -> usize {
        let own = self.local_endpoints.iter().find(|(family, _)| *family == probe);
        own.or(self.local_endpoints.first()).map_or(0, |(_, count)| *count)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Internal,
    External,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Locality {
    /// An entry for each Service port that drops traffic because all its endpoints are on other nodes.
    starved: BTreeMap<Name, Vec<(Traffic, Family)>>,
    starved_totals: [usize; 4],
    checks: BTreeMap<Name, HealthCheck>,
    changed_checks: BTreeSet<Name>,
}

impl Locality {
    pub(super) fn update(&mut self, name: &Name, index: &Index, node: &Text) {
        let service = index.served(name);

        for kind in self.starved.remove(name).unwrap_or_default() {
            self.starved_totals[position(kind)] -= 1;
        }
        for kind in service.map(|service| starved_ports(name, service, index, node)).unwrap_or_default() {
            self.starved_totals[position(kind)] += 1;
            self.starved.entry(name.clone()).or_default().push(kind);
        }

        let check = service.and_then(|service| health_check(name, service, index, node));
        if self.checks.get(name) != check.as_ref() {
            self.changed_checks.insert(name.clone());
            match check {
                Some(check) => self.checks.insert(name.clone(), check),
                None => self.checks.remove(name),
            };
        }
    }

    pub(crate) fn starved_ports(&self, traffic: Traffic, family: Family) -> usize {
        self.starved_totals[position((traffic, family))]
    }

    pub(crate) fn take_changed_checks(&mut self) -> Vec<(Name, Option<HealthCheck>)> {
        let with_check = |name: Name| {
            let check = self.checks.get(&name).cloned();
            (name, check)
        };
        std::mem::take(&mut self.changed_checks).into_iter().map(with_check).collect()
    }
}

fn position((traffic, family): (Traffic, Family)) -> usize {
    2 * traffic as usize + usize::from(family == Family::V6)
}

fn starved_ports(name: &Name, service: &Service, index: &Index, node: &Text) -> Vec<(Traffic, Family)> {
    let scope = TrafficPolicy::Local;
    let policies =
        [(Traffic::Internal, service.internal_policy), (Traffic::External, service.external_policy)];
    let mut starved = Vec::new();
    for (traffic, _) in policies.into_iter().filter(|(_, policy)| *policy == scope) {
        for port in &service.ports {
            for &family in &service.families {
                let key = SetKey { port_name: port.name.clone(), protocol: port.protocol, family, scope };
                if index.select(name, &key, node).set.drop_when_empty != 0 {
                    starved.push((traffic, family));
                }
            }
        }
    }
    starved
}

/// A terminating endpoint may still get traffic, but does not count: the load balancer should move away.
fn health_check(name: &Name, service: &Service, index: &Index, node: &Text) -> Option<HealthCheck> {
    let port = service.health_check_node_port?;
    let addresses: BTreeSet<_> = (index.slices_of(name).filter(|slice| !slice.ports.is_empty()))
        .flat_map(|slice| &slice.endpoints)
        .filter(|endpoint| endpoint.ready && endpoint.node == *node)
        .map(|endpoint| endpoint.address)
        .collect();
    let count = |family| addresses.iter().filter(|&&address| Family::of(address) == family).count();
    let local_endpoints = service.families.iter().map(|&family| (family, count(family))).collect();
    Some(HealthCheck { port, local_endpoints })
}
