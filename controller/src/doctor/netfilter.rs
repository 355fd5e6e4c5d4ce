//! Rules that get in the way: a firewall that does not forward, and kube-proxy's.

use std::collections::BTreeSet;

use tidegate_datapath::host::firewall::{self, Table};

use super::{Finding, Level, Report};
use crate::config::Duty;

pub fn examine(report: &mut Report, only: Option<Duty>) {
    let tables = [firewall::of_nftables(), firewall::of_legacy_iptables()];
    let finding = |is_in_the_way: fn(&Table) -> bool, [good, bad, remedy]: [&str; 3]| {
        let found = tables.iter().flatten().flatten().filter(|table| is_in_the_way(table));
        let places = Vec::from_iter(BTreeSet::from_iter(found.map(|table| table.place.as_str())));
        match tables.iter().find_map(|tables| tables.as_ref().err()) {
            _ if !places.is_empty() => {
                Finding::new(Level::Warn, format!("{bad}: {}", places.join(", ")), remedy)
            }
            Some(error) => Finding::unknown(error),
            None => Finding::ok(good),
        }
    };
    let forward = [
        "no forward chain drops by default",
        "forwarded packets are dropped unless a rule accepts them",
        "kube-proxy accepted its own traffic there, and Tidegate adds no rule. Unless the CNI has such rules, run \
         `iptables -A FORWARD -s POD_RANGE -j ACCEPT` and the same with -d, or their like in that table",
    ];
    let kube_proxy = [
        "it has no rules here",
        "its rules are installed, and still serve whatever Tidegate does not",
        "once Tidegate is ready, stop kube-proxy and run `kube-proxy --cleanup`",
    ];
    let is_kube_proxys = |it: &Table| it.name == "kube-proxy" || it.chains.contains_key("KUBE-SERVICES");
    report.add("forward-policy", finding(|table| table.drops_forwarded, forward));
    report.add(
        "kube-proxy",
        match only {
            Some(Duty::Policy) => Finding::ok("it stays, since the agent only enforces policy"),
            _ => finding(is_kube_proxys, kube_proxy),
        },
    );
}
