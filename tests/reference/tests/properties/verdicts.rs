//! Verdicts, the rules that they name and their explanations agree with the reference.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use tidegate_core::Question;
use tidegate_core::model::{Action, Direction, Peer, PolicyKind, Rule, RulePort, Tier};
use tidegate_reference::random::history::Coverage;
use tidegate_reference::random::probes::{self, DIRECTIONS};
use tidegate_reference::{Cluster, Connection, Verdict};

use crate::node::Node;

pub fn check(node: &mut Node, coverage: &mut Coverage) -> Result<()> {
    let variants = variants(&node.cluster);
    for connection in probes::connections(&node.cluster, node.engine.tables(), &mut node.rng, 300) {
        for direction in DIRECTIONS.into_iter().filter(|it| connection.subject_and_peer(*it).0.veth.is_some())
        {
            let [verdict, audited] = agree(node, &connection, direction)?;
            explanation_agrees(node, &connection, direction, &verdict).with_context(|| {
                format!("explaining {direction:?} of {connection:?}, which is {verdict:?}")
            })?;

            let allowed = matches!(verdict, Verdict::Allowed(_));
            coverage.count("allowed", allowed);
            coverage.count("allowed without ports", allowed && connection.port == 0);
            coverage.count("isolated", verdict == Verdict::Isolated);
            coverage.count("not isolated", verdict == Verdict::NotIsolated);
            coverage.count("denied in IPv6", verdict.denies() && connection.to.address.is_ipv6());
            coverage.count("would be dropped", audited.denies() && !verdict.denies());
            coverage.count("would be allowed, and is not", verdict.denies() && !audited.denies());
            let nameless = node.cluster.verdict(&Connection { names: &[], ..connection }, direction);
            coverage.count("hangs on a domain name", nameless.denies() != verdict.denies());
            for (situation, other) in &variants {
                coverage.count(situation, other.verdict(&connection, direction).denies() != verdict.denies());
            }
        }
    }
    Ok(())
}

/// Returns the enforced verdict and the audited one.
pub fn agree(node: &Node, connection: &Connection, direction: Direction) -> Result<[Verdict; 2]> {
    let expected =
        [Cluster::verdict, Cluster::audited_verdict].map(|it| it(&node.cluster, connection, direction));
    for (audited, expected) in [false, true].into_iter().zip(&expected) {
        let found = probes::decision(node.tables(), connection, direction, audited);
        probes::agrees(&node.engine, direction, found, expected)
            .with_context(|| format!("{direction:?} of {connection:?}; audited: {audited}"))?;
    }
    Ok(expected)
}

fn explanation_agrees(
    node: &Node,
    connection: &Connection,
    direction: Direction,
    verdict: &Verdict,
) -> Result<()> {
    let (subject, peer) = connection.subject_and_peer(direction);
    let Connection { protocol, port, .. } = *connection;
    let interface = subject.veth.context("the pod is not local")?;
    let question = Question { interface, direction, peer: peer.address, protocol, port };

    let first = node.cluster.first_match(&Connection { names: &[], ..*connection }, direction, Tier::Admin);
    let passing = first.filter(|(action, _)| *action == Action::Pass).map(|(_, rule)| rule);
    ensure!(
        node.engine.passing_rule(&question, Tier::Admin).map(probes::place) == passing,
        "{passing:?} passes it"
    );

    let mut isolating = node.engine.isolation(&question);
    isolating.retain(|policy| !policy.audited);
    let allowing: BTreeSet<_> =
        isolating.iter().filter(|it| it.miss.is_none()).map(|it| &it.policy).collect();
    let holds = match verdict {
        Verdict::NotIsolated => isolating.is_empty(),
        Verdict::Isolated => !isolating.is_empty() && allowing.is_empty(),
        Verdict::Allowed(rules) if rules[0].0 == PolicyKind::NetworkPolicy => {
            allowing == rules.iter().map(|(_, policy, _)| policy).collect()
        }
        Verdict::Allowed(_) | Verdict::Denied(_) => return Ok(()),
    };
    ensure!(holds, "the isolating policies are {isolating:?}");
    Ok(())
}

/// The cluster with one feature taken out, to count the verdicts that hang on it.
fn variants(cluster: &Cluster) -> Vec<(&'static str, Cluster)> {
    type Edit = fn(&mut Cluster);
    let edits: [(_, Edit); 7] = [
        ("hangs on a named port", |it| {
            let lists = rules(it).flat_map(|rule| &mut rule.ports);
            lists.for_each(|ports| ports.retain(|port| !matches!(port, RulePort::Named(..))));
        }),
        ("hangs on an except", |it| {
            for peer in rules(it).flat_map(|rule| &mut rule.peers).flatten() {
                if let Peer::Block { except, .. } = peer {
                    except.clear();
                }
            }
        }),
        ("hangs on a node", |it| it.peer_nodes.clear()),
        ("hangs on Admin", |it| it.cluster_policies.retain(|_, policy| policy.tier != Tier::Admin)),
        ("hangs on Baseline", |it| it.cluster_policies.retain(|_, policy| policy.tier != Tier::Baseline)),
        ("hangs on a priority", |it| {
            it.cluster_policies.values_mut().for_each(|policy| policy.priority *= -1)
        }),
        ("hangs on a Pass", |it| {
            let lists = it.cluster_policies.values_mut().flat_map(|it| [&mut it.ingress, &mut it.egress]);
            lists.for_each(|rules| rules.retain(|rule| rule.action != Action::Pass));
        }),
    ];
    let edited = |(situation, edit): (_, Edit)| {
        let mut other = cluster.clone();
        edit(&mut other);
        (other != *cluster).then_some((situation, other))
    };
    edits.into_iter().filter_map(edited).collect()
}

fn rules(cluster: &mut Cluster) -> impl Iterator<Item = &mut Rule> {
    let ordered =
        cluster.cluster_policies.values_mut().flat_map(|it| it.ingress.iter_mut().chain(&mut it.egress));
    let plain = cluster.policies.values_mut().flat_map(|it| it.ingress.iter_mut().chain(&mut it.egress));
    plain.flatten().chain(ordered.map(|listed| &mut listed.rule))
}
