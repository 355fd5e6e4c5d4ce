//! The real kube-proxy, and the API server that all layouts share.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use tidegate_lab::address::Node;
use tidegate_lab::{ApiServer, Cluster, Family, KubeProxy, Xdp};

use crate::case::Case;
use crate::lab::Lab;
use crate::layout::Layout;
use crate::objects::Objects;
use crate::plan::{BALANCER_RANGES, Host};
use crate::report::ensure_none;
use crate::rule::{self, Required};

/// It starts the server when the first layout needs it.
#[derive(Default)]
pub struct Judge(OnceLock<Result<(ApiServer, Cluster)>>);

impl Judge {
    /// What kube-proxy alone answers, on a copy of the layout. That must include all that the rule `expected`.
    pub fn answers(&self, layout: &Layout, cases: &[Case], expected: &[Required]) -> Result<Vec<Required>> {
        let lab = Lab::build(layout)?;
        lab.wait_for_links(expected).inspect_err(|error| lab.hold(&format!("{error:#}"), ""))?;
        let _proxies = self.start_proxies(&lab)?;

        let (mut answered, mut failures) = (Vec::new(), Vec::new());
        for (required, result) in expected.iter().zip(lab.require(expected)) {
            match result {
                Ok(source) => answered.push(Required { case: required.case, source: Some(source) }),
                Err(failure) => failures.push(failure),
            }
        }
        ensure_none(failures, expected.len()).inspect_err(|error| lab.hold(&error.to_string(), ""))?;

        let others: Vec<_> =
            cases.iter().filter(|case| rule::required(layout, case).is_none()).copied().collect();
        let sampled = others.iter().zip(lab.sample(&others)).filter(|(_, source)| source.is_some());
        answered.extend(sampled.map(|(&case, source)| Required { case, source }));
        for Required { case, source } in &mut answered {
            source.take_if(|_| layout.other_source.iter().any(|pattern| case.matches(pattern)));
        }
        Ok(answered)
    }

    pub fn start_proxies(&self, lab: &Lab) -> Result<Vec<KubeProxy>> {
        let started = self.0.get_or_init(start_api_server);
        let (api, _) = started.as_ref().map_err(|error| anyhow!("there is no API server: {error:#}"))?;
        let start = |node: Node| {
            let mut proxy =
                KubeProxy::in_namespace(lab.netns(node.name())?.clone(), node, lab.folder(), api)?;
            proxy.cluster_cidr = lab.layout.cluster_cidr();
            proxy.start().context("kube-proxy did not start")?;
            Ok(proxy)
        };
        Node::ALL.into_iter().map(start).collect()
    }
}

fn start_api_server() -> Result<(ApiServer, Cluster)> {
    let home = Cluster::new(Xdp::Off)?;
    let mut api = ApiServer::new(&home)?;
    api.start_bare()?;
    let hosts: Vec<_> = Host::all().collect();
    let objects = Objects { hosts: &hosts, families: &Family::ALL, balancers: &BALANCER_RANGES };
    api.create(&objects.nodes())?;
    api.apply(&objects.services())?;
    Ok((api, home))
}
