//! Plays stories on the two-node cluster, with real agents.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::address::{Node, in_family};
use tidegate_lab::{
    Agent, ApiServer, Cluster, Family, Host, KubeProxy, Options, PORTS, Source, tidegate_binary,
};

use crate::check::{Check, Probe};
use crate::hosts::{Guests, Hosts};
use crate::lease::Lease;
use crate::objects::{manifest, nodes};
use crate::probe::{Held, ensure_counted};
use crate::small_node::on_small_node;
use crate::story::{Step, Story, from_yaml};
use crate::world::World;

const MANIFESTS: &str = "manifests";

pub struct Lab {
    pub agents: [Agent; 2],
    /// Without one, the agents follow a folder of manifests.
    pub(crate) api: Option<Lease>,
    pub(crate) world: World,
    pub(crate) barrier: World,
    turns: usize,
    /// A barrier was not reached, so the next one would prove nothing.
    stuck: bool,
    published: Vec<Value>,
    held: Held,
    guests: Guests,
    pub cluster: Cluster,
}

impl Lab {
    /// With a new one, for a test that disturbs it or reads its counters.
    pub fn with_api_server(options: impl Into<Options>) -> Result<Self> {
        Self::with_lease(options.into(), false)
    }

    /// With one that another lab has finished with, if there is any.
    pub fn with_shared_api_server(options: impl Into<Options>) -> Result<Self> {
        Self::with_lease(options.into(), true)
    }

    fn with_lease(options: Options, is_shared: bool) -> Result<Self> {
        let (binary, cluster) = (tidegate_binary()?, Cluster::new(options)?);
        let api = Lease::new(&cluster, is_shared)?;
        let agents = Node::ALL.map(|node| Agent::new(&cluster, node, &binary, api.server().source()));
        Self::start(cluster, agents, Some(api))
    }

    pub fn with_manifests(options: impl Into<Options>) -> Result<Self> {
        Self::on(Cluster::new(options)?)
    }

    /// With manifests, on a cluster that the caller has prepared.
    pub fn on(cluster: Cluster) -> Result<Self> {
        let (binary, folder) = (tidegate_binary()?, cluster.folder().join(MANIFESTS));
        fs::create_dir(&folder)?;
        let agents =
            Node::ALL.map(|node| Agent::new(&cluster, node, &binary, Source::Manifests(folder.clone())));
        Self::start(cluster, agents, None)
    }

    fn start(cluster: Cluster, agents: [Agent; 2], api: Option<Lease>) -> Result<Self> {
        let mut lab = Self {
            agents: agents.map(on_small_node),
            api,
            world: World::new(&Family::ALL),
            barrier: World::numbered_from(200, &[Family::V4]),
            turns: 0,
            stuck: false,
            published: nodes().into(),
            held: Held::new(),
            guests: Guests::default(),
            cluster,
        };
        // The first barrier needs an earlier one to differ from.
        lab.turn_barrier()?;
        lab.publish()?;
        lab.agents.iter_mut().try_for_each(Agent::start)?;
        lab.agents.iter_mut().try_for_each(Agent::wait_ready)?;
        Ok(lab)
    }

    /// Clears away the story before, and plays this one.
    pub fn tell(&mut self, story: &Story) -> Result<()> {
        for families in story.stacks() {
            self.start_over(families)?;
            for (number, step) in (1..).zip(&story.steps) {
                self.play_step(step).with_context(|| format!("step {number}"))?;
            }
        }
        Ok(())
    }

    /// Removes all that steps have made. From here on, pods and Services have these families.
    pub fn start_over(&mut self, families: &'static [Family]) -> Result<()> {
        self.world = World::new(families);
        self.held.clear();
        self.publish()
    }

    /// Makes one step's change, waits until both agents have it in force, and checks what it expects.
    pub fn play(&mut self, step: &str) -> Result<()> {
        self.play_step(&from_yaml(step)?)
    }

    /// Makes one step's change and nothing else: no barrier's objects change, and it does not wait.
    pub fn change(&mut self, step: &str) -> Result<()> {
        self.world.change(&from_yaml(step)?);
        self.publish()
    }

    /// Tries lines such as those under `expect`, now. It needs no running agent.
    pub fn expect(&mut self, lines: &[&str]) -> Result<()> {
        let checks =
            lines.iter().map(|line| Check::try_from(line.to_string())).collect::<Result<Vec<_>>>()?;
        self.try_probes(&Probe::all(&checks, &self.world)?)
    }

    pub fn agent(&self, node: Node) -> &Agent {
        &self.agents[node as usize]
    }

    pub fn host(&self, name: &str) -> Result<&Host> {
        self.hosts().get(name)
    }

    pub fn hosts(&self) -> Hosts<'_> {
        self.guests.on(&self.cluster)
    }

    /// No later lab gets the server after this.
    pub fn api(&mut self) -> Result<&mut ApiServer> {
        let lease = self.api.as_mut().context("this lab follows manifests")?;
        lease.is_reusable = false;
        Ok(lease.server_mut())
    }

    /// One that is not running yet, beside the agent on that node.
    pub fn kube_proxy(&self, node: Node) -> Result<KubeProxy> {
        KubeProxy::new(&self.cluster, node, self.api.as_ref().context("this lab follows manifests")?.server())
    }

    /// The address of a target, named as under `expect`.
    pub fn target(&self, name: &str, port: u16, family: Family) -> Result<SocketAddr> {
        let target = self.world.target(name, port)?;
        Ok((in_family(family, *target.ip()), target.port()).into())
    }

    /// The client's name and the target's address, of `CLIENT -> TARGET:PORT`.
    pub fn path<'a>(&self, line: &'a str, family: Family) -> Result<(&'a str, SocketAddr)> {
        let (client, target) = line.split_once(" -> ").with_context(|| format!("`{line}` has no arrow"))?;
        let (target, port) = target.split_once(':').with_context(|| format!("`{line}` has no port"))?;
        Ok((client, self.target(target, port.parse()?, family)?))
    }

    /// Writes a file among the manifests in one move, so that no agent reads half of it.
    pub fn save(&self, name: &str, text: &str) -> Result<PathBuf> {
        let (draft, file) =
            (self.cluster.folder().join(name), self.cluster.folder().join(MANIFESTS).join(name));
        fs::write(&draft, text)?;
        fs::rename(draft, &file)?;
        Ok(file)
    }

    /// Sends the agents an event that changes nothing which they use.
    pub fn touch(&mut self) -> Result<()> {
        let mut objects = self.published.clone();
        let service = objects.iter_mut().find(|object| object["kind"] == "Service").context("no Service")?;
        let annotation = &mut service["metadata"]["annotations"]["touched"];
        *annotation = format!("{}x", annotation.as_str().unwrap_or_default()).into();
        self.publish_objects(objects)
    }

    fn play_step(&mut self, step: &Step) -> Result<()> {
        self.world.change(step);
        self.settle()?;
        self.check(&step.expect)
    }

    /// Publishes the world and waits until both agents have it in force. Returns the barrier's checks.
    pub(crate) fn settle(&mut self) -> Result<Vec<Check>> {
        ensure!(!self.stuck, "the agents stopped following changes in an earlier test");
        let witnesses = self.turn_barrier()?;
        self.stuck = true;
        self.publish()?;
        let reached = self.hosts().wait_for(&witnesses, &self.barrier);
        self.with_logs(reached.context("the agents did not catch up"))?;
        self.stuck = false;
        Ok(witnesses)
    }

    pub(crate) fn check(&mut self, checks: &[Check]) -> Result<()> {
        let probes = Probe::all(checks, &self.world)?;
        let before = self.drops()?;
        self.try_probes(&probes)?;
        let after = self.drops()?;
        ensure_counted(&probes, |reason| after[reason] - before[reason])
    }

    fn turn_barrier(&mut self) -> Result<Vec<Check>> {
        self.turns += 1;
        let turn = self.turns % PORTS.len();
        let text = include_str!("barrier.yaml").replace("$TURN", &turn.to_string());
        let step = from_yaml(&text.replace("$PORT", &PORTS[turn].to_string()))?;
        self.barrier.change(&step);
        Ok(step.expect)
    }

    fn try_probes(&mut self, probes: &[Probe]) -> Result<()> {
        let mut held = std::mem::take(&mut self.held);
        let result = self.hosts().try_all(probes, &self.world, &mut held);
        self.held = held;
        self.with_logs(result)
    }

    /// Of both nodes, by reason.
    fn drops(&self) -> Result<BTreeMap<String, u64>> {
        let mut sums = BTreeMap::new();
        for agent in &self.agents {
            for (reason, count) in agent.metrics()?.by("reason", "tidegate_drops_total")? {
                *sums.entry(reason).or_default() += count;
            }
        }
        Ok(sums)
    }

    fn with_logs(&self, result: Result<()>) -> Result<()> {
        let logs = || self.agents.each_ref().map(Agent::recent_log).join("\n");
        result.map_err(|error| anyhow::anyhow!("{error:#}\n{}", logs()))
    }

    /// Brings the veths and then the objects up to date. The barrier's go last.
    fn publish(&mut self) -> Result<()> {
        self.guests.follow(&self.cluster, &self.world, &self.barrier)?;
        self.publish_objects([nodes().into(), self.world.objects()?, self.barrier.objects()?].concat())
    }

    fn publish_objects(&mut self, objects: Vec<Value>) -> Result<()> {
        if let Some(api) = &mut self.api {
            api.publish(&objects)?;
        } else {
            self.save("lab.yaml", &manifest(&objects))?;
        }
        self.published = objects;
        Ok(())
    }
}
