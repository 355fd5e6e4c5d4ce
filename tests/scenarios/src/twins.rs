//! Two clusters with the same addresses on one API server: Tidegate serves one, and kube-proxy the other.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use tidegate_lab::address::{Node, SERVICES, in_family};
use tidegate_lab::{Cluster, Family, KubeProxy, Transport, Xdp};

use crate::check::Probe;
use crate::hosts::Guests;
use crate::probe::Held;
use crate::story::{Step, from_yaml};
use crate::{Hosts, Lab, Story};

pub struct Twins {
    proxies: Vec<KubeProxy>,
    held: Held,
    guests: Guests,
    reference: Cluster,
    pub lab: Lab,
}

/// A kind of new connection.
#[derive(Clone, Debug)]
pub struct Request {
    pub client: String,
    pub transport: Transport,
    pub target: SocketAddr,
}

impl Twins {
    pub fn new(xdp: Xdp) -> Result<Self> {
        let (mut lab, reference) = (Lab::with_shared_api_server(xdp)?, Cluster::new(Xdp::Off)?);
        // kube-proxy syncs each family by itself.
        lab.barrier.families = &Family::ALL;
        let api = lab.api.as_mut().context("the lab has no API server")?.server_mut();
        api.extend_to(&reference)?;
        let mut proxies = Vec::new();
        for node in Node::ALL {
            // netfilter refuses by ICMP, which the kernel would ration.
            for (key, nothing) in [("net.ipv4.icmp_ratemask", "0"), ("net.ipv6.icmp.ratemask", "\n")] {
                reference.node(node).netns.sysctl(key, nothing)?;
                lab.cluster.node(node).netns.sysctl(key, nothing)?;
            }
            proxies.push(KubeProxy::new(&reference, node, api)?);
        }
        let routes = Family::ALL.map(|family| {
            format!("route replace {} via {}", SERVICES.cidr(family), in_family(family, Node::A.address()))
        });
        [&reference, &lab.cluster].iter().try_for_each(|cluster| cluster.outside.netns.ip_batch(&routes))?;
        proxies.iter_mut().try_for_each(KubeProxy::start)?;
        Ok(Self { proxies, held: Held::new(), guests: Guests::default(), reference, lab })
    }

    /// Those that kube-proxy serves, then Tidegate's.
    pub fn sides(&self) -> [Hosts<'_>; 2] {
        [self.guests.on(&self.reference), self.lab.hosts()]
    }

    /// Both sides must meet each expectation. After each step, `compare` gets its repeatable requests.
    pub fn tell(&mut self, story: &Story, compare: impl Fn(&Self, &[Request]) -> Result<()>) -> Result<()> {
        for families in story.stacks() {
            self.lab.start_over(families)?;
            self.guests.follow(&self.reference, &self.lab.world, &self.lab.barrier)?;
            self.held.clear();
            for (number, step) in (1..).zip(&story.steps) {
                let played = self.play_step(step).and_then(|requests| compare(self, &requests));
                played.with_context(|| format!("step {number}"))?;
            }
        }
        Ok(())
    }

    /// Makes one step's change, waits until all four nodes have it in force, and checks what it expects.
    pub fn play(&mut self, step: &str) -> Result<()> {
        self.play_step(&from_yaml(step)?).map(drop)
    }

    /// Waits until all four nodes have in force whatever the API server holds.
    pub fn settle(&mut self) -> Result<()> {
        let witnesses = self.lab.settle()?;
        self.guests.follow(&self.reference, &self.lab.world, &self.lab.barrier)?;
        self.sides()[0].wait_for(&witnesses, &self.lab.barrier).with_context(|| {
            let logs: Vec<_> = self.proxies.iter().map(KubeProxy::recent_log).collect();
            format!("kube-proxy did not catch up\n{}", logs.join("\n"))
        })
    }

    pub fn health_port(&self, service: &str) -> u16 {
        self.lab.world.health_port(service)
    }

    fn play_step(&mut self, step: &Step) -> Result<Vec<Request>> {
        self.lab.world.change(step);
        self.settle()?;
        if !self.held.is_empty() {
            // kube-proxy moves UDP flows after its rules are in force, but before its next sync.
            self.settle()?;
        }
        let probes = Probe::all(&step.expect, &self.lab.world)?;
        let reference = self.guests.on(&self.reference);
        reference.try_all(&probes, &self.lab.world, &mut self.held).context("with kube-proxy")?;
        self.lab.check(&step.expect).context("with Tidegate")?;

        let request = |probe: &Probe| Request {
            client: probe.check.client.clone(),
            transport: probe.transport,
            target: probe.target,
        };
        Ok(probes.iter().filter(|probe| probe.check.is_repeatable()).map(request).collect())
    }
}
