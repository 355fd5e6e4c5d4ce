//! Finds each node's agent, and asks many at once.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{Stream, StreamExt, stream};
use tidegate_kube::cluster::user::{Node, Pod, User, is_forbidden};

use super::agent::{Agent, CONTAINER};
use super::progress::Progress;
use super::report::Coverage;
use super::settings::Settings;

/// Stands for the nodes that could not be listed.
const ANY_NODE: &str = "*";

pub(super) struct Fleet {
    pub user: User,
    pub settings: Settings,
    /// Those of `--node`, or else every Linux node, whether it has an agent's pod or not.
    agents: BTreeMap<String, Agent>,
    /// `None` with `--node`, and if the user may not list them.
    nodes: Option<Vec<Node>>,
}

impl Fleet {
    pub(super) async fn find(settings: Settings) -> Result<Self> {
        let (kubeconfig, context) = (settings.kubeconfig.as_deref(), settings.context.as_deref());
        let user = User::new(kubeconfig, context, settings.request_timeout)?;
        let mut fleet = Self { user, settings, agents: BTreeMap::new(), nodes: None };
        fleet.refresh().await?;
        Ok(fleet)
    }

    pub(super) async fn refresh(&mut self) -> Result<()> {
        let (pods, nodes) = tokio::try_join!(self.list_pods(), self.list_nodes())?;
        let linux = nodes.iter().flatten().filter(|node| node.is_linux).map(|node| &node.name);
        let mut by_node =
            BTreeMap::from_iter(linux.chain(&self.settings.nodes).map(|name| (name.clone(), Vec::new())));
        for pod in pods.into_iter().filter(|pod| self.includes(&pod.node)) {
            by_node.entry(pod.node.clone()).or_default().push(pod);
        }
        let agent = |(node, pods)| (node, Agent::new(self.user.clone(), pods));
        (self.agents, self.nodes) = (by_node.into_iter().map(agent).collect(), nodes);
        Ok(())
    }

    async fn list_pods(&self) -> Result<Vec<Pod>> {
        let Settings { agent_namespace, agent_selector, .. } = &self.settings;
        let mut pods = match self.user.pods(agent_namespace.as_deref(), agent_selector).await {
            Err(error) if is_forbidden(&error) && agent_namespace.is_none() => {
                bail!("{error:#}; if you may list them in the agents' namespace, pass --agent-namespace")
            }
            listed => listed?,
        };
        // Any tenant can put the labels on a pod, but not the pod on the node's network.
        pods.retain(|pod| {
            pod.host_network && !pod.node.is_empty() && pod.containers.iter().any(|it| it == CONTAINER)
        });
        let namespaces = Vec::from_iter(BTreeSet::from_iter(pods.iter().map(|pod| pod.namespace.as_str())));
        ensure!(
            !namespaces.is_empty(),
            "found no agent's pod with the labels {agent_selector}: install the chart, or pass --agent-selector"
        );
        ensure!(
            namespaces.len() == 1,
            "there are agents' pods in {}: pass --agent-namespace",
            namespaces.join(" and ")
        );
        Ok(pods)
    }

    async fn list_nodes(&self) -> Result<Option<Vec<Node>>> {
        if !self.is_whole_cluster() {
            return Ok(None);
        }
        match self.user.nodes().await {
            Err(error) if is_forbidden(&error) => Ok(None),
            listed => listed.map(Some),
        }
    }

    pub(super) fn is_whole_cluster(&self) -> bool {
        self.settings.nodes.is_empty()
    }

    pub(super) fn includes(&self, node: &str) -> bool {
        self.is_whole_cluster() || self.settings.nodes.iter().any(|it| it == node)
    }

    pub(super) fn agents(&self) -> &BTreeMap<String, Agent> {
        &self.agents
    }

    pub(super) fn nodes(&self) -> &[Node] {
        self.nodes.as_deref().unwrap_or_default()
    }

    /// None means all.
    pub(super) fn namespaces(&self) -> Vec<String> {
        match &self.settings.namespace[..] {
            _ if self.settings.all_namespaces => Vec::new(),
            [] => vec![self.user.namespace().into()],
            given => given.into(),
        }
    }

    /// For the names that have none.
    pub(super) fn namespace(&self) -> Result<&str> {
        match &self.settings.namespace[..] {
            [] => Ok(self.user.namespace()),
            [only] => Ok(only),
            _ => bail!("this command takes one --namespace"),
        }
    }

    /// What is known to be missing before any node is asked.
    pub(super) fn coverage(&self) -> Coverage {
        let mut coverage = Coverage::default();
        if self.is_whole_cluster() && self.nodes.is_none() {
            let reason = "you may not list Nodes, so one without an agent's pod goes unnoticed; pass --node";
            coverage.miss(ANY_NODE, reason.into());
        }
        coverage
    }

    /// Gives each node's outcome as it comes.
    pub(super) fn ask<'a, T>(
        &'a self,
        nodes: Vec<&'a str>,
        work: &'a impl AsyncFn(&Agent) -> Result<T>,
    ) -> impl Stream<Item = (&'a str, Result<T>)> {
        let timeout = self.settings.request_timeout;
        let ask_one = async move |node: &str| {
            let agent = self.agents.get(node).context("no agent pod is on this node")?;
            let outcome = tokio::time::timeout(timeout, work(agent)).await;
            outcome.map_err(|_| anyhow!("no answer in {timeout:?}"))?
        };
        stream::iter(nodes)
            .map(move |node| async move { (node, ask_one(node).await) })
            .buffer_unordered(self.settings.concurrency.get())
    }

    /// Asks every node, and gives each answer to `take`, so that they need not all be kept. Fails if there is none.
    pub(super) async fn gather<'a, T>(
        &'a self,
        work: &'a impl AsyncFn(&Agent) -> Result<T>,
        mut take: impl FnMut(&'a str, T),
    ) -> Result<Coverage> {
        let (mut coverage, mut progress) = (self.coverage(), Progress::new(self.agents.len()));
        let mut outcomes = self.ask(self.agents.keys().map(String::as_str).collect(), work);
        while let Some((node, outcome)) = outcomes.next().await {
            progress.advance();
            if let Some(answer) = coverage.record(node, outcome) {
                take(node, answer);
            }
        }
        drop(progress);
        coverage.ensure_any_answer()
    }

    /// Every answer, by node.
    pub(super) async fn collect<T>(
        &self,
        work: impl AsyncFn(&Agent) -> Result<T>,
    ) -> Result<(BTreeMap<String, T>, Coverage)> {
        let mut answers = BTreeMap::new();
        let coverage = self.gather(&work, |node, answer| drop(answers.insert(node.into(), answer))).await?;
        Ok((answers, coverage))
    }
}

/// Whether `NAMESPACE/NAME` is in one of [`Fleet::namespaces`]. A name without a namespace is in all.
pub(super) fn is_in(namespaces: &[String], name: &str) -> bool {
    namespaces.is_empty() || name.split_once('/').is_none_or(|(own, _)| namespaces.iter().any(|it| it == own))
}
