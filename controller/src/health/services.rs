//! The `healthCheckNodePort` servers, which tell a load balancer whether this node has endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tidegate_common::Family;
use tidegate_core::HealthCheck;
use tidegate_core::Problems;
use tidegate_core::model::Name;
use tokio::sync::watch;

use super::{Health, status};
use crate::http::{Server, Wildcard, json_response};

pub struct ServiceHealth {
    health: Arc<Health>,
    problems: Problems,
    addresses: BTreeSet<IpAddr>,
    services: BTreeMap<Name, Port>,
}

struct Port {
    check: watch::Sender<HealthCheck>,
    servers: BTreeMap<IpAddr, Server>,
}

impl ServiceHealth {
    pub fn new(health: Arc<Health>, problems: Problems) -> Self {
        Self { health, problems, addresses: BTreeSet::new(), services: BTreeMap::new() }
    }

    pub fn set_check(&mut self, name: Name, check: Option<HealthCheck>) {
        let old = self.services.remove(&name);
        let Some(check) = check else { return };
        let port = match old.filter(|old| old.check.borrow().port == check.port) {
            Some(port) => {
                port.check.send_replace(check);
                port
            }
            None => Port { check: watch::Sender::new(check), servers: BTreeMap::new() },
        };
        self.open(name, port);
    }

    pub fn set_addresses(&mut self, addresses: BTreeSet<IpAddr>) {
        if self.addresses != addresses {
            self.addresses = addresses;
            std::mem::take(&mut self.services).into_iter().for_each(|(name, port)| self.open(name, port));
        }
    }

    /// Gives `port` a server on each address, and keeps those that it has there.
    fn open(&mut self, name: Name, mut port: Port) {
        port.servers.retain(|address, _| self.addresses.contains(address));
        for &address in &self.addresses {
            port.servers.entry(address).or_insert_with(|| self.start(&name, address, port.check.subscribe()));
        }
        self.services.insert(name, port);
    }

    fn start(&self, name: &Name, address: IpAddr, check: watch::Receiver<HealthCheck>) -> Server {
        let (purpose, port) = (format!("the health check of Service {name}"), check.borrow().port);
        let (name, health) = (name.clone(), self.health.clone());
        let routes = Router::new().fallback(async move || {
            answer(&name, check.borrow().local_endpoints(Family::of(address)), health.is_alive())
        });
        Server::start(purpose, (address, port).into(), Wildcard::OwnFamily, routes, self.problems.clone())
    }
}

fn answer(service: &Name, endpoints: usize, is_alive: bool) -> Response {
    let (namespace, name) = (json!(service.namespace.as_str()), json!(service.name.as_str()));
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {endpoints},\n\t\"serviceProxyHealthy\": {is_alive}\n}}"
    );
    let weight = [("x-load-balancing-endpoint-weight", endpoints.to_string())];
    (status(endpoints > 0 && is_alive), weight, json_response(body)).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_agent_fails_the_check_whatever_its_endpoints() {
        let statuses = [(1, true), (0, true), (1, false)]
            .map(|(endpoints, is_alive)| answer(&Name::new("a", "b"), endpoints, is_alive).status().as_u16());
        assert_eq!(statuses, [200, 503, 503]);
    }
}
