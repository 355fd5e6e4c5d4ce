//! On random clusters in real maps, dry runs of the loaded programs say what the reference evaluator says.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tidegate::bpf::{DryRun, KernelStore, VerdictEvent};
use tidegate_common::{DropReason, InterfaceIndex};
use tidegate_core::model::{Direction, PolicyKind, Protocol, Tier};
use tidegate_core::{Engine, Tables};
use tidegate_packets::{Family, Rig};
use tidegate_reference::random::generate::{Topic, config, empty_cluster};
use tidegate_reference::random::history::{Coverage, History, Property};
use tidegate_reference::random::probes::{self, DIRECTIONS};
use tidegate_reference::{Balancing, Cluster, Connection, End, Verdict};

/// No random pod is behind it.
const OTHER_VETH: InterfaceIndex = InterfaceIndex { id: 999 };
/// Enough to notice, nearly always, one backend too many.
const FEWEST_PICKS: usize = 12;
/// Enough that chance never hides a backend.
const MOST_PICKS: usize = 1000;

#[test]
fn verdicts_and_their_rules_agree_in_every_tier() {
    let property = Property { topic: Topic::Tiers, cases: 40, syncs: 6, mishaps: &[] };
    property.check(agrees_after_each_sync).require(&[
        "not isolated",
        "isolated",
        "allowed by a NetworkPolicy",
        "allowed by Admin",
        "denied by Admin",
        "allowed by Baseline",
        "denied by Baseline",
        "denied in IPv6",
        "denied on egress",
        "denied on ingress",
        "would be dropped",
    ]);
}

#[test]
fn backends_and_the_verdicts_on_them_agree() {
    let property = Property { topic: Topic::Both, cases: 40, syncs: 30, mishaps: &[] };
    property.check(agrees_after_each_sync).require(&[
        "balances",
        "refuses",
        "drops",
        "keeps a client out",
        "node port",
        "backend denied",
        "hairpin",
    ]);
}

fn agrees_after_each_sync(history: &History, coverage: &mut Coverage) -> Result<()> {
    Rig::with(|rig| {
        let (mut cluster, mut rng) = (empty_cluster(history.seed), Rng::with_seed(history.seed));
        rig.engine = Engine::new(config(&cluster), Tables::read(&KernelStore::open(&rig.pin_dir)?)?);
        for step in &history.steps {
            step.events.iter().for_each(|event| cluster.observe(event.clone()));
            rig.sync(step.events.clone())?;
            let mut comparison = Comparison { rig, cluster: &cluster, coverage };
            comparison.connections(&mut rng, 1200 / history.steps.len())?;
            comparison.frontends(&mut rng)?;
        }
        Ok(())
    })
}

/// The programs and the reference, after the same events.
struct Comparison<'a, 'b> {
    rig: &'a mut Rig<'b>,
    cluster: &'a Cluster,
    coverage: &'a mut Coverage,
}

impl Comparison<'_, '_> {
    /// Connections to no Service, at the veth of each end that has one.
    fn connections(&mut self, rng: &mut Rng, count: usize) -> Result<()> {
        for mut connection in probes::connections(self.cluster, self.rig.engine.tables(), rng, count) {
            // These pods have learnt nothing.
            connection.names = &[];
            // A dry run needs a protocol with ports.
            let Some(protocol) = Protocol::from_number(connection.protocol) else {
                continue;
            };
            let destination = SocketAddr::new(connection.to.address, connection.port);
            for direction in DIRECTIONS {
                let Some(veth) = connection.subject_and_peer(direction).0.veth else { continue };
                if direction == Direction::Egress {
                    // From any other address, the source check would come before policy.
                    let Some(own) = self.address_behind(veth, Family::of(destination.ip())) else { continue };
                    connection.from.address = own;
                }
                let source = connection.from.address;
                let question = DryRun { veth, direction, source, destination, protocol, from_node: false };
                let found = self.rig.programs.dry_run(&question)?;
                ensure!(found.connection.server == destination, "{question:?} is translated: {found:?}");
                self.verdict(&connection, direction, &found, false)
                    .with_context(|| format!("{question:?}"))?;
            }
        }
        Ok(())
    }

    /// Each frontend, from each local pod and from a veth that has none.
    fn frontends(&mut self, rng: &mut Rng) -> Result<()> {
        let veths = BTreeSet::from_iter(self.cluster.pod_addresses.values().copied());
        for (frontend, balancing) in self.cluster.frontends() {
            let (mut destination, protocol) = (frontend.address, frontend.protocol);
            let family = Family::of(destination.ip());
            if destination.ip().is_unspecified() {
                let own = self.cluster.node_addresses.iter().find(|it| Family::of(**it) == family);
                let Some(own) = own else { continue };
                destination.set_ip(*own);
                self.coverage.count("node port", true);
            }
            let pods = veths.iter().filter_map(|&veth| Some((veth, self.address_behind(veth, family)?)));
            let stranger = rng.choice(probes::addresses(family)).map(|address| (OTHER_VETH, address));
            for (veth, source) in Vec::from_iter(pods.chain(stranger)) {
                let direction = Direction::Egress;
                let question = DryRun { veth, direction, source, destination, protocol, from_node: false };
                self.frontend(&question, &balancing)
                    .with_context(|| format!("{question:?} should meet {balancing:?}"))?;
            }
        }
        Ok(())
    }

    fn frontend(&mut self, question: &DryRun, balancing: &Balancing) -> Result<()> {
        let pool = &balancing.internal;
        let refusal = match (pool.backends.is_empty(), pool.drops, balancing.admits(question.source)) {
            (true, false, _) => Some(("refuses", DropReason::NoBackend)),
            (_, _, false) => Some(("keeps a client out", DropReason::SourceRange)),
            (true, true, true) => Some(("drops", DropReason::NoLocalBackend)),
            (false, _, true) => None,
        };
        if let Some((situation, reason)) = refusal {
            let dropped = self.rig.programs.dry_run(question)?.dropped;
            ensure!(dropped == Some(reason), "its drop reason is {dropped:?}, not {reason:?}");
            self.coverage.count(situation, true);
            return Ok(());
        }

        let mut picked = BTreeSet::new();
        for pick in 1..=MOST_PICKS {
            let found = self.rig.programs.dry_run(question)?;
            let backend = found.connection.server;
            if picked.insert(backend) {
                let connection = Connection {
                    from: End { address: question.source, veth: Some(question.veth) },
                    to: End { address: backend.ip(), veth: None },
                    protocol: question.protocol as u8,
                    port: backend.port(),
                    names: &[],
                };
                let is_hairpin = backend.ip() == question.source;
                self.verdict(&connection, Direction::Egress, &found, is_hairpin)
                    .with_context(|| format!("at the backend {backend}"))?;
                self.coverage.count("backend denied", found.dropped.is_some());
                self.coverage.count("hairpin", is_hairpin && question.veth != OTHER_VETH);
            }
            if pick >= FEWEST_PICKS && picked.len() >= pool.backends.len() {
                break;
            }
        }
        ensure!(picked == pool.backends, "its backends are {picked:?}");
        self.coverage.count("balances", picked.len() > 1);
        Ok(())
    }

    fn verdict(
        &mut self,
        connection: &Connection,
        direction: Direction,
        found: &VerdictEvent,
        is_hairpin: bool,
    ) -> Result<()> {
        let [enforced, audited] = [Cluster::verdict, Cluster::audited_verdict].map(|of| {
            match of(self.cluster, connection, direction) {
                // Only a cluster policy's `Deny` applies to a pod that reaches itself through a Service.
                Verdict::Allowed(_) | Verdict::Isolated if is_hairpin => Verdict::NotIsolated,
                verdict => verdict,
            }
        });
        let (engine, decision) = (&self.rig.engine, found.connection.decision);
        probes::agrees(engine, direction, decision, &enforced)?;
        probes::agrees(engine, direction, found.connection.audited.unwrap_or(decision), &audited)
            .context("with the audited policies")?;
        let (reason, denied_here) = match direction {
            Direction::Egress => (DropReason::PolicyEgress, "denied on egress"),
            Direction::Ingress => (DropReason::PolicyIngress, "denied on ingress"),
        };
        let dropped = found.dropped;
        ensure!(
            dropped == enforced.denies().then_some(reason),
            "{enforced:?} has the drop reason {dropped:?}"
        );

        self.coverage.count(self.situation(&enforced), true);
        self.coverage.count(denied_here, enforced.denies());
        self.coverage.count("denied in IPv6", enforced.denies() && connection.to.address.is_ipv6());
        self.coverage.count("would be dropped", audited.denies() && !enforced.denies());
        Ok(())
    }

    fn situation(&self, verdict: &Verdict) -> &'static str {
        let (kind, policy, _) = match verdict {
            Verdict::NotIsolated => return "not isolated",
            Verdict::Isolated => return "isolated",
            Verdict::Allowed(rules) => &rules[0],
            Verdict::Denied(rule) => rule,
        };
        if *kind == PolicyKind::NetworkPolicy {
            return "allowed by a NetworkPolicy";
        }
        match (self.cluster.cluster_policies[&(*kind, policy.name.clone())].tier, verdict.denies()) {
            (Tier::Admin, false) => "allowed by Admin",
            (Tier::Admin, true) => "denied by Admin",
            (_, false) => "allowed by Baseline",
            (_, true) => "denied by Baseline",
        }
    }

    /// The address that the pod behind a veth holds in a family.
    fn address_behind(&self, veth: InterfaceIndex, family: Family) -> Option<IpAddr> {
        let pod = self.cluster.pod_behind(veth)?;
        let is_held = |it: &IpAddr| Family::of(*it) == family && self.cluster.pod_at(*it) == Some(pod);
        pod.1.addresses.iter().copied().find(is_held)
    }
}
