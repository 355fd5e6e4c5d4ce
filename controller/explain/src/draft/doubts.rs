//! Rules that the history asks for, and that a person should look at.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use tidegate_api::history::{Entry, FIRST_EPHEMERAL_PORT, History, Party};

use super::needs::Needs;
use crate::traffic::{Link, Records};

/// More between two parties look like a scan.
const MOST_PORTS: usize = 64;

pub(super) fn doubts(links: &BTreeMap<Link, Records>, needs: &Needs, history: &History) -> Vec<String> {
    let (mut ports, mut unclear) = (BTreeMap::<_, usize>::new(), BTreeSet::new());
    for (link, records) in
        links.iter().filter(|(link, records)| needs.concerns(link) && needs.is_wanted(records))
    {
        *ports.entry((link.client, link.server)).or_default() += 1;
        // A connection that is older than the history counts 0.
        if records.passed() == Some(0) && link.port >= FIRST_EPHEMERAL_PORT {
            unclear.insert((link.client, link.server));
        }
    }
    let both_ways = unclear.iter().filter(|&&(one, other)| one < other && unclear.contains(&(other, one)));
    let both_ways = both_ways.map(|(one, other)| {
        format!(
            "a connection between {one} and {other} is older than the history, and either may be its server: \
             both get a rule, so remove the one for the client's port"
        )
    });
    let scans = ports.iter().filter(|(_, count)| **count > MOST_PORTS).map(|((client, server), count)| {
        format!(
            "{client} tried {count} ports of {server}, and each gets a rule: remove them if that was a scan"
        )
    });
    let pod_subnets = pod_subnets(history);
    let is_among_pods = |party: &&Party| matches!(party, Party::Block(it) if it.prefix_len() == it.max_prefix_len() && pod_subnets.contains(&subnet(it.addr())));
    let strangers = BTreeSet::from_iter(
        ports.keys().flat_map(|&(client, server)| [client, server]).filter(is_among_pods),
    );
    let strangers = strangers.into_iter().map(|address| {
        format!(
            "{address} is among the pods' addresses: unless it is a node's, its rule allows whichever pod gets it next"
        )
    });
    both_ways.chain(scans).chain(strangers).collect()
}

fn pod_subnets(history: &History) -> BTreeSet<IpNet> {
    let ends = history.paths.iter().flat_map(|Entry { path, usage }| {
        [(&path.client, usage.client_address), (&path.server, usage.server_address)]
    });
    ends.filter(|(party, _)| party.workload().is_some()).map(|(_, address)| subnet(address)).collect()
}

/// Of the size that a node usually gets.
fn subnet(address: IpAddr) -> IpNet {
    IpNet::new_assert(address, if address.is_ipv4() { 24 } else { 64 }).trunc()
}
