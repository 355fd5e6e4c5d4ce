//! A layout, built in network namespaces, with a server on each backend.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use tidegate_lab::address::{Node, in_family};
use tidegate_lab::{Netns, Server, TunPair, quiet_namespace};

use crate::layout::{Layout, Step};
use crate::plan::{BACKEND_PORT, Host, SECOND_PODS, Service};
use crate::script::Shell;

pub struct Lab<'a> {
    pub layout: &'a Layout,
    servers: Vec<Server>,
    tuns: Vec<TunPair>,
    namespaces: BTreeMap<String, Arc<Netns>>,
    folder: TempDir,
}

/// The values for one run of a step. `node` and `pod` are the names of their namespaces.
type Variables = Vec<(&'static str, String)>;

impl<'a> Lab<'a> {
    pub fn build(layout: &'a Layout) -> Result<Self> {
        let folder = TempDir::with_prefix("tidegate-")?;
        let mut lab =
            Self { layout, servers: Vec::new(), tuns: Vec::new(), namespaces: BTreeMap::new(), folder };
        for (device, [near, far]) in &layout.tuns {
            let ends = [lab.ensure_netns(near)?, lab.ensure_netns(far)?];
            lab.tuns.push(TunPair::new(device, ends)?);
        }
        for step in layout.steps()? {
            lab.run_step(&step).with_context(|| format!("cannot build it, at `{}`", step.place))?;
        }
        for service in Service::of(&layout.hosts()).filter(|service| !service.is_local) {
            lab.serve(service.backend).with_context(|| format!("{} cannot listen", service.backend.name))?;
        }
        Ok(lab)
    }

    pub fn netns(&self, name: &str) -> Result<&Arc<Netns>> {
        self.namespaces.get(name).with_context(|| format!("no step sets up {name}"))
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// With `TIDEGATE_HOLD=SECONDS`, shows a failure and the ways into the lab, and waits.
    pub fn hold(&self, failure: &str, hints: &str) {
        let Some(seconds) = env::var("TIDEGATE_HOLD").ok().and_then(|text| text.parse().ok()) else { return };
        let way_in = |(name, netns): (&String, &Arc<Netns>)| {
            format!("{name:>10}: nsenter --net={}\n", netns.path().display())
        };
        let ways_in: String = self.namespaces.iter().map(way_in).collect();
        let (name, folder) = (&self.layout.name, self.folder().display());
        eprintln!("{failure}\nHolding {name} for {seconds} s. Its logs are in {folder}\n{ways_in}{hints}");
        thread::sleep(Duration::from_secs(seconds));
    }

    fn serve(&mut self, host: Host) -> Result<()> {
        for &family in self.layout.families() {
            let address = (in_family(family, host.address), BACKEND_PORT).into();
            self.servers.push(self.netns(host.name)?.run(|| Server::start(host.name, address))?);
        }
        Ok(())
    }

    fn run_step(&mut self, step: &Step) -> Result<()> {
        let (place, group) = step.place.split_once(" per ").unwrap_or((&step.place, &step.place));
        // Runs in the same namespace go together, to share their processes.
        let mut scripts = BTreeMap::<String, String>::new();
        for variables in self.members(group, place != group)? {
            let name = |word: &str| {
                let alias = variables.iter().find(|(name, _)| *name == word);
                alias.map_or_else(|| fill_in(word, &variables), |(_, name)| name.clone())
            };
            let mut lines = step.lines.clone();
            for word in step.lines.split_whitespace().filter(|word| word.starts_with('@')) {
                let path = self.ensure_netns(&name(&word[1..]))?.path();
                lines = lines.replacen(word, &path.display().to_string(), 1);
            }
            *scripts.entry(name(place)).or_default() += &(fill_in(&lines, &variables) + "\n");
        }
        for (name, script) in scripts {
            let netns = self.ensure_netns(&name)?;
            Shell { netns: &netns, families: self.layout.families(), folder: self.folder() }.run(&script)?;
        }
        Ok(())
    }

    fn members(&self, group: &str, is_named: bool) -> Result<Vec<Variables>> {
        let (hosts, range) = (self.layout.hosts(), self.layout.balancers());
        let of_node = |node: Node| {
            let number = 1 + node as u8;
            vec![("node", node.name().into()), ("N", number.to_string()), ("PEER", (3 - number).to_string())]
        };
        let of_pod = |pod: &Host| {
            let own = [
                ("pod", pod.name.into()),
                ("POD", pod.address.to_string()),
                ("ID", pod.address.octets()[3].to_string()),
            ];
            Some([of_node(pod.node().filter(|_| pod.is_pod())?), own.into()].concat())
        };
        Ok(match group {
            "node" => Node::ALL.map(of_node).into(),
            "pod" => hosts.iter().filter_map(of_pod).collect(),
            "first pod" => hosts.iter().filter(|pod| !SECOND_PODS.contains(pod)).filter_map(of_pod).collect(),
            "second pod" => SECOND_PODS.iter().filter_map(of_pod).collect(),
            "balancer" => Service::of(&hosts)
                .flat_map(|service| [service.balancer_ip(range), service.external_ip(range)])
                .map(|address| vec![("VIP", address.to_string())])
                .collect(),
            _ if is_named => bail!("there is no group called {group}"),
            _ => vec![Vec::new()],
        })
    }

    fn ensure_netns(&mut self, name: &str) -> Result<Arc<Netns>> {
        if !self.namespaces.contains_key(name) {
            let forwards = name == "router" || Node::ALL.iter().any(|node| node.name() == name);
            self.namespaces.insert(name.into(), quiet_namespace(forwards)?);
        }
        self.netns(name).cloned()
    }
}

fn fill_in(text: &str, variables: &Variables) -> String {
    variables.iter().fold(text.into(), |text, (name, value)| text.replace(&format!("${name}"), value))
}
