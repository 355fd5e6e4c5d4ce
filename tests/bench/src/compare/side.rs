//! One side of the comparison: two nodes with their pods, and the dataplane that serves them.

use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde::Serialize;
use socket2::SockRef;
use tidegate_lab::address::{Node, PODS};
use tidegate_lab::{
    Agent, ApiServer, Cluster, Daemon, Family, KubeProxy, Pod, Xdp, output_of, tidegate_binary,
};

use super::probes::{GREETING_PORT, Role, switch_address};
use crate::process::Process;

const LONGEST_WAIT: Duration = Duration::from_secs(900);
/// A loop of connections would meet the default limit.
const USUAL_FLAG: &str = "--pod-flow-rate=1000000";
/// On veth a handshake is over before `connect` returns, so this is only spent on a Service that has no rules yet.
const HANDSHAKE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Dataplane {
    /// Only routes and the CNI's masquerade. Its pods use each other's own addresses.
    #[value(skip)]
    None,
    #[value(skip)]
    Tidegate,
    Iptables,
    Nftables,
}

impl Dataplane {
    pub const ALL: [Self; 4] = [Self::None, Self::Tidegate, Self::Iptables, Self::Nftables];

    pub const fn name(self) -> &'static str {
        ["No dataplane", "Tidegate", "kube-proxy, iptables", "kube-proxy, nftables"][self as usize]
    }
}

/// kube-proxy's minimum sync period. Tidegate has none.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Default,
    Eager,
}

pub struct Side {
    pub dataplane: Dataplane,
    /// One for each node, on Tidegate's side.
    pub agents: Vec<Agent>,
    /// The largest of kube-proxy's child processes since it started.
    pub child_peak_mib: f64,
    proxies: Vec<KubeProxy>,
    running_proxy: Option<Daemon>,
    /// At most one node has a process at a time.
    running: Option<(Node, Process)>,
    /// In the order of [`Role::ALL`], each listening on [`GREETING_PORT`].
    pods: Vec<(Pod, TcpListener)>,
    pub cluster: Cluster,
}

impl Side {
    /// Every side reaches the server through a relay of the same kind.
    pub fn new(dataplane: Dataplane, api: &mut ApiServer) -> Result<Self> {
        let cluster = Cluster::new(Xdp::Auto)?;
        api.extend_to(&cluster)?;
        let pod = |role: Role| {
            let pod = cluster.add_pod(role.name(), role.node(), role.address())?;
            let listener = pod.netns.run(|| TcpListener::bind((role.address(), GREETING_PORT)))?;
            listener.set_nonblocking(true)?;
            Ok((pod, listener))
        };
        let pods = Role::ALL.into_iter().map(pod).collect::<Result<_>>()?;
        let (mut agents, mut proxies) = (Vec::new(), Vec::new());
        for node in Node::ALL {
            // Nearly every CNI has this rule, and with it netfilter tracks every connection.
            let masquerade =
                format!("-t nat -A POSTROUTING -s {0} ! -d {0} -j MASQUERADE", PODS.cidr(Family::V4));
            output_of(cluster.node(node).netns.command("iptables").args(masquerade.split(' ')))?;
            match dataplane {
                Dataplane::None => {}
                Dataplane::Tidegate => {
                    let mut agent = Agent::new(&cluster, node, &tidegate_binary()?, api.source());
                    agent.flags = vec![USUAL_FLAG.into()];
                    agents.push(agent);
                }
                Dataplane::Iptables | Dataplane::Nftables => {
                    proxies.push(KubeProxy::new(&cluster, node, api)?)
                }
            }
        }
        Ok(Self {
            dataplane,
            agents,
            child_peak_mib: 0.0,
            proxies,
            running_proxy: None,
            running: None,
            pods,
            cluster,
        })
    }

    pub fn pod(&self, role: Role) -> &Pod {
        &self.pods[role as usize].0
    }

    pub fn process(&self) -> Result<Process> {
        Ok(self.running.with_context(|| format!("{} is not running", self.dataplane.name()))?.1)
    }

    /// The one that runs now, on Tidegate's side.
    pub fn agent(&self) -> Option<&Agent> {
        self.agents.get(self.running?.0 as usize)
    }

    /// Starts on a node with no rules or maps. Returns the seconds until a pod there connects through a Service,
    /// and the agent says that it is ready. kube-proxy writes all its Services in one transaction.
    pub fn start(&mut self, node: Node, pace: Pace) -> Result<f64> {
        self.stop()?;
        self.child_peak_mib = 0.0;
        match self.agents.get(node as usize) {
            Some(agent) => output_of(&mut agent.command("cleanup")).map(drop)?,
            None => self.proxies[node as usize].clean_up()?,
        }
        let client = Role::client_on(node);
        ensure!(self.pod(client).netns.run(|| self.greet()).is_none(), "a Service works after the cleanup");

        let started = Instant::now();
        let process = if let Some(agent) = self.agents.get_mut(node as usize) {
            agent.start()?;
            agent.process_id()?
        } else {
            let mode = format!("--proxy-mode={:?}", self.dataplane).to_lowercase();
            // Despite its name it governs both modes.
            let eager = (pace == Pace::Eager).then_some("--iptables-min-sync-period=0");
            let flags = Vec::from_iter([mode.as_str()].into_iter().chain(eager));
            self.running_proxy.insert(self.proxies[node as usize].spawn(&flags)?).id()
        };
        self.running = Some((node, Process(process)));

        let is_ready = |side: &Self| {
            side.agent().is_none_or(|agent| agent.health("/readyz").is_ok_and(|status| status == 200))
                && side.pod(client).netns.run(|| side.greet()).is_some()
        };
        while !is_ready(self) {
            let outcome = self.note_children();
            ensure!(
                outcome.is_ok() && started.elapsed() < LONGEST_WAIT,
                "no Service works:\n{}",
                self.log(node)
            );
            thread::sleep((started.elapsed() / 200).max(Duration::from_millis(5)));
        }
        let seconds = started.elapsed().as_secs_f64();
        self.process()?.wait_until_quiet()?;
        Ok(seconds)
    }

    /// Its rules or maps stay.
    pub fn stop(&mut self) -> Result<()> {
        if let Some((node, process)) = self.running.take() {
            process.signal(Signal::SIGCONT)?;
            self.running_proxy.take().map(Daemon::stop).transpose()?;
            self.agents.get_mut(node as usize).map(Agent::stop).transpose()?;
        }
        Ok(())
    }

    /// Lets it finish its work, and then keeps it off the CPUs.
    pub fn pause(&self) -> Result<()> {
        self.process()?.wait_until_quiet()?;
        self.process()?.signal(Signal::SIGSTOP)
    }

    /// Returns once it has caught up.
    pub fn resume(&self) -> Result<()> {
        self.process()?.signal(Signal::SIGCONT)?;
        self.process()?.wait_until_quiet()
    }

    /// Starts each node's agent anew, with these flags beside the usual ones, and leaves node A's paused.
    pub fn restart_agents(&mut self, flags: &[&str]) -> Result<()> {
        for node in [Node::B, Node::A] {
            let all = [USUAL_FLAG].iter().chain(flags);
            self.agents[node as usize].flags = all.map(ToString::to_string).collect();
            self.start(node, Pace::Default)?;
        }
        self.pause()
    }

    /// Fails if the process has ended.
    pub fn note_children(&mut self) -> Result<()> {
        self.child_peak_mib = self.child_peak_mib.max(self.process()?.child_peak_mib());
        self.process()?.peak_mib().map(drop)
    }

    /// Waits until a new connection through the switching Service reaches `backend`, and returns when it did.
    pub fn await_backend(&self, backend: Role) -> Result<Instant> {
        let node = self.running.context("nothing is running")?.0;
        let client = Role::client_on(node);
        let started = Instant::now();
        self.pod(client).netns.run(|| {
            while self.greet() != Some(backend) {
                ensure!(started.elapsed() < LONGEST_WAIT, "{backend:?} is not reached:\n{}", self.log(node));
                thread::sleep((started.elapsed() / 200).max(Duration::from_micros(50)));
            }
            Ok(Instant::now())
        })
    }

    /// All that the API server has sent to this side, with the headers of its packets.
    pub fn bytes_from_server(&self) -> Result<f64> {
        let devices = self.cluster.wire.run(|| fs::read_to_string("/proc/thread-self/net/dev"))?;
        let counts = devices.lines().find_map(|line| line.trim_start().strip_prefix("api:"));
        Ok(counts
            .and_then(|counts| counts.split_whitespace().next())
            .context("no port has the server")?
            .parse()?)
    }

    /// Connects from the caller's namespace to the switching Service, and returns the pod that got the connection.
    fn greet(&self) -> Option<Role> {
        let stream = TcpStream::connect_timeout(&switch_address(), HANDSHAKE).ok()?;
        SockRef::from(&stream).set_linger(Some(Duration::ZERO)).ok()?;
        let from = stream.local_addr().ok()?;
        let has_it = |role: &Role| {
            std::iter::from_fn(|| self.pods[*role as usize].1.accept().ok()).any(|(_, peer)| peer == from)
        };
        [Role::Near, Role::Spare].into_iter().find(has_it)
    }

    fn log(&self, node: Node) -> String {
        let agent = self.agents.get(node as usize).map(Agent::recent_log);
        agent.unwrap_or_else(|| self.proxies[node as usize].recent_log())
    }
}
