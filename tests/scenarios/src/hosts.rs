//! The hosts of a story, on one cluster.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tidegate_lab::address::Node;
use tidegate_lab::{Cluster, Host, Pod};

use crate::world::World;

/// The hosts that a story adds to a cluster.
#[derive(Default)]
pub struct Guests {
    pods: BTreeMap<String, Pod>,
    outside: BTreeMap<String, Host>,
}

impl Guests {
    /// Adds and removes hosts to match. The barrier's go last.
    pub fn follow(&mut self, cluster: &Cluster, world: &World, barrier: &World) -> Result<()> {
        let pods: Vec<_> = world.veth_pods().chain(barrier.veth_pods()).collect();
        self.pods.retain(|name, pod| pods.iter().any(|wanted| (wanted.0, wanted.2) == (name, pod.address)));
        for (name, node, address) in pods {
            if !self.pods.contains_key(name) {
                self.pods.insert(name.clone(), cluster.add_pod(name, node, address)?);
            }
        }
        self.outside.retain(|name, _| world.outside.contains_key(name));
        for (name, &address) in &world.outside {
            if !self.outside.contains_key(name) {
                self.outside.insert(name.clone(), cluster.add_outside_host(name, address)?);
            }
        }
        Ok(())
    }

    pub fn on<'a>(&'a self, cluster: &'a Cluster) -> Hosts<'a> {
        Hosts { cluster, guests: self }
    }
}

/// A cluster's own hosts, and its guests.
#[derive(Clone, Copy)]
pub struct Hosts<'a> {
    cluster: &'a Cluster,
    guests: &'a Guests,
}

impl<'a> Hosts<'a> {
    pub fn pod(self, name: &str) -> Result<&'a Pod> {
        self.guests.pods.get(name).with_context(|| format!("there is no pod called {name}"))
    }

    pub fn get(self, name: &str) -> Result<&'a Host> {
        let Self { cluster, guests } = self;
        let fixed = Node::ALL.map(|node| cluster.node(node)).into_iter().chain([&cluster.outside]);
        let mut hosts = fixed.chain(guests.outside.values()).chain(guests.pods.values().map(|pod| &**pod));
        hosts.find(|host| host.name == name).with_context(|| format!("there is no host called {name}"))
    }
}
