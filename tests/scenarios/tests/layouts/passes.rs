//! The passes over one layout: kube-proxy alone, Tidegate alone, a policy, both in place, and host routing.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, Bpffs, KubeProxy, Source, output_of, tidegate_binary};
use tidegate_scenarios::{manifest, on_small_node};

use crate::case::Case;
use crate::judge::Judge;
use crate::lab::Lab;
use crate::layout::Layout;
use crate::objects::Objects;
use crate::policy;
use crate::report::ensure_none;
use crate::rule::{self, Required};

const MOST_PORT_CLASHES: usize = 3;

pub fn run(layout: &Layout, judge: &Judge) -> Result<()> {
    let cases = Case::all(layout);
    let expected: Vec<_> = cases.iter().filter_map(|case| rule::required(layout, case)).collect();
    let is_judged = env::var("TIDEGATE_JUDGE").map_or(!layout.guest, |value| value != "0");
    let required = if is_judged {
        judge.answers(layout, &cases, &expected).map_err(|error| error.context("kube-proxy alone"))?
    } else {
        expected.clone()
    };
    let by_judge = if is_judged {
        format!("kube-proxy answers {}", required.len())
    } else {
        "kube-proxy is not run".into()
    };
    eprintln!("{}: {} cases, the rule requires {}, {by_judge}", layout.name, cases.len(), expected.len());

    let lab = Lab::build(layout)?;
    lab.wait_for_links(&expected)?;
    let mut subject = Subject::start(&lab)?;
    let (answered, outcome) = subject.try_all(&required);
    subject.note("Tidegate alone", outcome);
    subject.note("under a policy", subject.try_policy(&answered));
    subject.note("status", subject.agents.iter().try_for_each(has_no_problems));
    if is_judged {
        subject.proxies = judge.start_proxies(&lab)?;
        subject.note("beside kube-proxy", subject.try_beside_kube_proxy(&required));
        subject.note("status beside kube-proxy", subject.agents.iter().try_for_each(has_no_problems));
    }
    subject.turn_on_host_routing()?;
    let outcome =
        if is_judged { subject.try_beside_kube_proxy(&required) } else { subject.try_all(&required).1 };
    subject.note("host routing", outcome);
    subject.note("host routing under a policy", subject.try_policy(&answered));
    subject.note("status with host routing", subject.agents.iter().try_for_each(has_no_problems));
    subject
        .note("host routing's count", subject.agents.iter().try_for_each(|it| routes_as_stated(layout, it)));
    if layout.encrypted {
        subject.note("the wire", carried_nothing_in_clear(&lab));
    }
    ensure!(subject.failures.is_empty(), "{}", subject.failures);
    Ok(())
}

/// A layout with an agent on each node.
struct Subject<'a> {
    lab: &'a Lab<'a>,
    agents: Vec<Agent>,
    proxies: Vec<KubeProxy>,
    failures: String,
    bpffs: Bpffs,
}

impl<'a> Subject<'a> {
    fn start(lab: &'a Lab) -> Result<Self> {
        let mut subject = Self {
            lab,
            agents: Vec::new(),
            proxies: Vec::new(),
            failures: String::new(),
            bpffs: Bpffs::new()?,
        };
        let (binary, manifests) = (tidegate_binary()?, subject.publish(false)?);
        for node in Node::ALL {
            let (netns, source) = (lab.netns(node.name())?.clone(), Source::Manifests(manifests.clone()));
            let mut agent = on_small_node(Agent::in_namespace(
                netns,
                node,
                &subject.bpffs,
                lab.folder(),
                &binary,
                source,
            ));
            agent.cluster_cidr = lab.layout.cluster_cidr();
            agent.start()?;
            subject.agents.push(agent);
        }
        for agent in &mut subject.agents {
            agent.wait_ready()?;
        }
        Ok(subject)
    }

    fn turn_on_host_routing(&mut self) -> Result<()> {
        // They would take the agents' ports meanwhile. Their rules stay.
        self.proxies.clear();
        self.agents.iter_mut().for_each(|agent| agent.flags.push("--host-routing".into()));
        self.agents.iter_mut().try_for_each(Agent::start)?;
        self.agents.iter_mut().try_for_each(Agent::wait_ready)
    }

    /// Returns the folder of the manifests.
    fn publish(&self, with_policy: bool) -> Result<PathBuf> {
        let layout = self.lab.layout;
        let objects =
            Objects { hosts: &layout.hosts(), families: layout.families(), balancers: &[layout.balancers()] };
        let policy = Vec::from_iter(with_policy.then(|| objects.policy(&policy::allowed())));
        let (draft, folder) = (self.lab.folder().join("draft"), self.lab.folder().join("manifests"));
        fs::create_dir_all(&folder)?;
        fs::write(&draft, manifest(&[objects.nodes(), objects.pods(), objects.services(), policy].concat()))?;
        fs::rename(draft, folder.join("lab.yaml"))?;
        Ok(folder)
    }

    /// Also returns the cases that passed.
    fn try_all(&self, required: &[Required]) -> (Vec<Required>, Result<()>) {
        let results = self.lab.require(required);
        let passed =
            required.iter().zip(&results).filter(|(_, result)| result.is_ok()).map(|(it, _)| *it).collect();
        (passed, ensure_none(results.into_iter().filter_map(Result::err), required.len()))
    }

    /// kube-proxy masquerades to any port at random, so now and then to one that the agent has in use.
    /// A few failing cases therefore get a second connection.
    fn try_beside_kube_proxy(&self, required: &[Required]) -> Result<()> {
        let mut results = self.lab.require(required);
        let failed = required.iter().zip(&results).filter(|(_, result)| result.is_err());
        let failed: Vec<_> = failed.map(|(it, _)| *it).collect();
        if (1..=MOST_PORT_CLASHES).contains(&failed.len()) {
            for Required { case, .. } in &failed {
                eprintln!(
                    "{}: trying again beside kube-proxy: {}",
                    self.lab.layout.name,
                    case.words().join(" ")
                );
            }
            results = self.lab.require(&failed);
        }
        ensure_none(results.into_iter().filter_map(Result::err), required.len())
    }

    fn try_policy(&self, answered: &[Required]) -> Result<()> {
        self.publish(true)?;
        let outcome = policy::check(self.lab, &self.agents, answered);
        if let Err(error) = &outcome {
            self.hold(&format!("under a policy: {error:#}"));
        }
        self.publish(false)?;
        outcome.and(policy::wait_until_lifted(self.lab, answered))
    }

    /// Later passes still run, so that one run shows all that is wrong.
    fn note(&mut self, pass: &str, outcome: Result<()>) {
        if let Err(error) = outcome {
            let failure = format!("\n  {pass}: {error:#}");
            self.hold(&failure);
            self.failures += &failure;
        }
    }

    fn hold(&self, failure: &str) {
        let flags = |agent: &Agent| {
            let (pins, state) = (agent.pin_dir.display(), agent.state_dir.display());
            format!("{:>10}: --pin-dir {pins} --state-dir {state}\n", agent.node.name())
        };
        self.lab.hold(failure, &self.agents.iter().map(flags).collect::<String>());
    }
}

fn has_no_problems(agent: &Agent) -> Result<()> {
    let status: Value = serde_json::from_str(&output_of(agent.command("status").args(["-o", "json"]))?)?;
    match status["problems"].as_array() {
        Some(problems) if problems.is_empty() => Ok(()),
        _ => bail!("{} has problems: {}", agent.node.name(), status["problems"]),
    }
}

fn routes_as_stated(layout: &Layout, agent: &Agent) -> Result<()> {
    let packets = agent.metrics()?.by("path", "tidegate_packets_total")?["host_routing"];
    // Node b's pods have only the other node to talk to.
    let is_right = if layout.no_host_routing { packets == 0 } else { packets > 0 || agent.node == Node::B };
    ensure!(is_right, "{} has host-routed {packets} packets", agent.node.name());
    Ok(())
}

/// Reads the counters of `parts/eavesdropper.yaml`.
fn carried_nothing_in_clear(lab: &Lab) -> Result<()> {
    let count = |name: &str| -> Result<u64> {
        let mut command = lab.netns("wire")?.command("nft");
        let listing = output_of(command.args(["--json", "list", "counter", "bridge", "eavesdropper", name]))?;
        let listing: Value = serde_json::from_str(&listing)?;
        Ok(serde_json::from_value(listing["nftables"][1]["counter"]["packets"].clone())?)
    };
    let (clear, encrypted) = (count("clear")?, count("encrypted")?);
    ensure!(encrypted > 0, "no encrypted packet was seen");
    ensure!(clear == 0, "{clear} packets of the pod range crossed it in clear");
    Ok(())
}
