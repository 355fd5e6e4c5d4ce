//! The node's netfilter chains, read from the kernel: the image has no `nft` or `iptables`.

mod legacy;
mod nftables;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

pub use legacy::of_legacy_iptables;
pub use nftables::of_nftables;

/// Other enforcers of network policy, and a chain or table that each has.
const POLICY_AGENTS: [(&str, &[&str]); 5] = [
    ("Calico", &["cali-FORWARD", "calico"]),
    ("kube-router", &["KUBE-ROUTER-FORWARD"]),
    ("kube-network-policies", &["kube-network-policies", "kindnet-network-policies"]),
    ("Weave Net", &["WEAVE-NPC"]),
    ("Azure NPM", &["AZURE-NPM"]),
];

/// The targets of iptables that keep a packet from going on, beside `DROP`.
const STOPPING_TARGETS: [&str; 2] = ["REJECT", "NFQUEUE"];

#[derive(Default)]
#[non_exhaustive]
pub struct Table {
    /// Such as `nftables table ip nat`, or `iptables-legacy`.
    pub place: String,
    pub name: String,
    pub chains: BTreeMap<String, Chain>,
    /// A chain on the forward hook drops what no rule accepts.
    pub drops_forwarded: bool,
}

#[derive(Default)]
pub struct Chain {
    is_on_forward_hook: bool,
    /// A rule drops, rejects or queues.
    stops: bool,
    jumps: BTreeSet<String>,
}

impl Table {
    /// The chains that forwarded packets can reach, and in which a rule may stop them.
    pub fn filters_of_forwarded(&self) -> BTreeSet<&str> {
        let mut due =
            Vec::from_iter(self.chains.iter().filter(|(_, it)| it.is_on_forward_hook).map(|(name, _)| name));
        let mut reached = BTreeMap::new();
        while let Some(name) = due.pop() {
            if let Some(chain) =
                self.chains.get(name).filter(|it| reached.insert(name.as_str(), it.stops).is_none())
            {
                due.extend(&chain.jumps);
            }
        }
        reached.into_iter().filter_map(|(name, stops)| stops.then_some(name)).collect()
    }
}

pub fn all_tables() -> io::Result<Vec<Table>> {
    Ok(of_nftables()?.into_iter().chain(of_legacy_iptables()?).collect())
}

/// The name of another program that enforces network policy in these tables.
pub fn policy_agent(tables: &[Table]) -> Option<&'static str> {
    let is_there = |name: &&str| tables.iter().any(|it| it.name == *name || it.chains.contains_key(*name));
    POLICY_AGENTS.into_iter().find(|(_, names)| names.iter().any(is_there)).map(|(agent, _)| agent)
}
