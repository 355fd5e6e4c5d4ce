//! The sides, and the one API server that they all follow.

use anyhow::{Context, Result};
use tidegate_lab::{Cluster, Xdp};

use super::probes::{self, Role};
use super::{Dataplane, Samples, Side};
use crate::objects::Service;
use crate::process::Process;
use crate::server::Server;

pub struct Lab {
    /// In the order of [`Dataplane::ALL`]. Those of kube-proxy may be missing.
    pub sides: Vec<Side>,
    pub server: Server,
    /// Not counting the few with real pods.
    pub services: u32,
    /// Which pod the switching Service leads to.
    pub switched_to: Role,
    _home_of_the_server: Cluster,
}

impl Lab {
    pub fn new(kube_proxy: &[Dataplane]) -> Result<Self> {
        progress!("Starting etcd and kube-apiserver, and building a cluster for each side");
        let home = Cluster::new(Xdp::Off)?;
        let mut server = Server::start(&home)?;
        server.api.create(&probes::surroundings())?;
        server.api.apply(&probes::objects())?;
        let wanted = |side: &Dataplane| *side <= Dataplane::Tidegate || kube_proxy.contains(side);
        let sides = Dataplane::ALL.into_iter().filter(wanted).map(|side| Side::new(side, &mut server.api));
        let sides = sides.collect::<Result<_>>()?;
        Ok(Self { sides, server, services: 0, switched_to: Role::Near, _home_of_the_server: home })
    }

    /// Stops every dataplane first.
    pub fn grow_to(&mut self, services: u32) -> Result<()> {
        progress!("Filling the API server with {services} Services");
        self.sides.iter_mut().try_for_each(Side::stop)?;
        let new = || (self.services..services).map(Service);
        self.server.store_services(new().map(Service::object))?;
        self.server.store(new().map(|service| service.slice(service.pods())))?;
        self.services = services;
        self.server.api.process_ids().map(Process).try_for_each(Process::wait_until_quiet)
    }

    /// The places in [`Self::sides`] of those that have a dataplane. Another goes first in each round.
    pub fn turns(&self, round: usize) -> Vec<usize> {
        let mut turns = Vec::from_iter(1..self.sides.len());
        turns.rotate_left(round % (self.sides.len() - 1));
        turns
    }

    pub fn tidegate(&self) -> &Side {
        &self.sides[Dataplane::Tidegate as usize]
    }

    pub fn tidegate_mut(&mut self) -> &mut Side {
        &mut self.sides[Dataplane::Tidegate as usize]
    }

    /// Takes one sample from every side in each round. Another side goes first each time.
    pub fn interleave(&self, rounds: usize, mut sample: impl FnMut(&Side) -> Result<f64>) -> Result<Samples> {
        let mut samples = Samples::default();
        for round in 0..rounds {
            for side in self.sides.iter().cycle().skip(round).take(self.sides.len()) {
                samples.add(side.dataplane, sample(side).context(side.dataplane.name())?);
            }
        }
        Ok(samples)
    }
}
