//! The node's netfilter chains, read from the kernel: the image has no `nft` or `iptables`.

mod legacy;
mod nftables;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

pub use legacy::of_legacy_iptables;
pub use nftables::of_nftables;
use nix::libc::{NF_INET_FORWARD, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING};

/// Other enforcers of network policy, and a chain or table that each has.
const POLICY_AGENTS: [(&str, &[&str]); 5] = [
    ("Calico", &["cali-FORWARD", "calico"]),
    ("kube-router", &["KUBE-ROUTER-FORWARD"]),
    ("kube-network-policies", &["kube-network-policies", "kindnet-network-policies"]),
    ("Weave Net", &["WEAVE-NPC"]),
    ("Azure NPM", &["AZURE-NPM"]),
];

const HOOKS_OF_FORWARDED: [i32; 3] = [NF_INET_PRE_ROUTING, NF_INET_FORWARD, NF_INET_POST_ROUTING];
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
    /// It is on a hook that forwarded packets pass.
    sees_forwarded: bool,
    /// A rule drops, rejects or queues, or a map of verdicts may. On a hook, so may the policy.
    stops: bool,
    jumps: BTreeSet<String>,
}

impl Table {
    /// The chains that forwarded packets can reach, and that may stop them.
    pub fn filters_of_forwarded(&self) -> BTreeSet<&str> {
        let mut due =
            Vec::from_iter(self.chains.iter().filter(|(_, it)| it.sees_forwarded).map(|(name, _)| name));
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

/// The name of another program that enforces network policy in netfilter.
pub fn policy_agent() -> io::Result<Option<&'static str>> {
    let tables = Vec::from_iter(nftables::without_rules()?.into_iter().chain(of_legacy_iptables()?));
    let is_there = |name: &&str| tables.iter().any(|it| it.name == *name || it.chains.contains_key(*name));
    Ok(POLICY_AGENTS.into_iter().find(|(_, names)| names.iter().any(is_there)).map(|(agent, _)| agent))
}
