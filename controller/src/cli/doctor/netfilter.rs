//! Rules that get in the way: a firewall that does not forward, and kube-proxy's.

use std::collections::BTreeSet;
use std::process::Command;

use super::{Finding, Level, Report};

/// Each with the file in which the kernel lists its tables.
const LEGACY: [(&str, &str); 2] = [
    ("iptables-legacy-save", "/proc/net/ip_tables_names"),
    ("ip6tables-legacy-save", "/proc/net/ip6_tables_names"),
];

/// The tables in which each was found.
#[derive(Default)]
struct Found {
    drop_policies: BTreeSet<String>,
    kube_proxy: BTreeSet<String>,
}

pub fn examine(report: &mut Report) {
    let mut found = Found::default();
    let mut unread = Vec::new();
    // nft shows the chains of iptables' nf_tables back end too.
    match output_of("nft", &["list", "chains"]) {
        Some(chains) => found.read_nft(&chains),
        None => unread.push("nft"),
    }
    for (program, tables) in LEGACY {
        if std::fs::read(tables).is_ok_and(|names| !names.is_empty()) {
            match output_of(program, &[]) {
                Some(rules) => found.read_iptables(program.trim_end_matches("-save"), &rules),
                None => unread.push(program),
            }
        }
    }

    let finding = |tables: BTreeSet<String>, [good, bad, remedy]: [&str; 3]| {
        if !tables.is_empty() {
            Finding::new(Level::Warn, format!("{bad}: {}", Vec::from_iter(tables).join(", ")), remedy)
        } else if !unread.is_empty() {
            let programs = unread.join(" and ");
            let remedy = "install nftables and iptables, and run this as root";
            Finding::new(Level::Warn, format!("cannot tell: {programs} cannot be run"), remedy)
        } else {
            Finding::ok(good)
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
    report.add("forward-policy", finding(found.drop_policies, forward));
    report.add("kube-proxy", finding(found.kube_proxy, kube_proxy));
}

fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
}

impl Found {
    fn read_nft(&mut self, chains: &str) {
        let mut table = "";
        for line in chains.lines().map(|line| line.trim().trim_end_matches(" {")) {
            if line.starts_with("table ") {
                table = line;
            }
            if line.contains(" hook forward ") && line.contains("policy drop") {
                self.drop_policies.insert(format!("nftables {table}"));
            }
            if line == "chain KUBE-SERVICES" || table.ends_with(" kube-proxy") {
                self.kube_proxy.insert(format!("nftables {table}"));
            }
        }
    }

    fn read_iptables(&mut self, program: &str, rules: &str) {
        for line in rules.lines() {
            if line.starts_with(":FORWARD DROP ") {
                self.drop_policies.insert(program.into());
            } else if line.starts_with(":KUBE-SERVICES ") {
                self.kube_proxy.insert(program.into());
            }
        }
    }
}
