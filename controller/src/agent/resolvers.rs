//! Tells the programs whose DNS answers to trust.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tidegate_common::maps;
use tidegate_core::Engine;
use tidegate_core::model::Name;
use tidegate_datapath::bpf::Dns;

use super::shared::Shared;
use crate::config::Options;

const NONE: &str = "`domainNames` rules allow nothing: there is no Service kube-system/kube-dns, so name the pods' \
                    resolver with --dns-server";

pub struct Resolvers {
    pub dns: Arc<Dns>,
    /// `None` until a write has succeeded.
    written: Option<BTreeSet<IpAddr>>,
    problem: Option<String>,
}

impl Resolvers {
    pub fn open(options: &Options) -> Result<Self> {
        let (given, most) = (options.policy.dns_servers.len(), maps::DNS_SERVERS.capacity);
        ensure!(given <= most, "--dns-server names {given} resolvers, and at most {most} can be trusted");
        Ok(Self { dns: Dns::open(&options.folders.pin_dir)?.into(), written: None, problem: None })
    }

    pub fn follow(&mut self, options: &Options, engine: &Engine, shared: &Shared) {
        let mut servers = BTreeSet::from_iter(options.policy.dns_servers.iter().copied());
        if servers.is_empty() {
            servers.extend(
                engine.service(&Name::new("kube-system", "kube-dns")).iter().flat_map(|it| &it.cluster_ips),
            );
        }
        let mut problem = (servers.is_empty() && engine.has_domain_names()).then(|| NONE.into());
        if self.written.as_ref() != Some(&servers) {
            let outcome = self.dns.set_servers(&servers, options.policy.dns_grace);
            self.written = outcome.is_ok().then_some(servers);
            problem = problem.or(outcome.err().map(|error| format!("{error:#}; retrying")));
        }
        if self.problem != problem {
            shared.problems.set("DNS", problem.clone());
            self.problem = problem;
        }
    }

    /// Has the map compared again, since something else may have changed it.
    pub fn doubt(&mut self) {
        self.written = None;
    }
}
