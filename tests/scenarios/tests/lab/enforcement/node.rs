//! One node whose veths the test makes itself. Pods labelled `guarded` take UDP on [`OPEN`] alone, and send nothing.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self, Edit};
use tidegate_lab::{
    Agent, Cluster, Netns, SILENCE, Source, Xdp, eventually, output_of, quiet_namespace, tidegate_binary,
};
use tidegate_scenarios::on_small_node;
use tidegate_scenarios::{manifest, nodes};

const BRIDGE: &str = "cni0";
const OPEN: u16 = 80;
const CLOSED: u16 = 81;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wiring {
    Routed,
    Bridged,
}

pub struct Sandbox {
    pub name: String,
    pub address: Ipv4Addr,
    pub wiring: Wiring,
    pub veth: String,
    pub index: u32,
    pub netns: Arc<Netns>,
    open: UdpSocket,
    closed: UdpSocket,
}

impl Sandbox {
    /// As a virtual machine behind the veth does: it answers for the address, and no device has it.
    pub fn hide_address(&self) -> Result<()> {
        self.netns.ip_batch(&[
            format!("route replace local {} dev lo", self.address),
            "address flush dev eth0".into(),
            format!("route replace {} dev eth0", Node::A.gateway()),
            "route replace default dev eth0".into(),
        ])
    }

    pub fn show_address(&self) -> Result<()> {
        self.netns.ip_batch(&[
            format!("address replace {}/32 dev eth0", self.address),
            format!("route replace default via {} dev eth0 onlink", Node::A.gateway()),
        ])
    }

    pub fn socket(&self, port: u16) -> Result<UdpSocket> {
        socket(&self.netns, self.address, port)
    }
}

pub fn socket(netns: &Netns, address: Ipv4Addr, port: u16) -> Result<UdpSocket> {
    let socket = netns.run(|| UdpSocket::bind((address, port)))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Empties the socket.
pub fn has_received(socket: &UdpSocket) -> bool {
    std::iter::from_fn(|| socket.recv(&mut [0; 8]).ok()).count() > 0
}

pub fn pod(name: &str, node: Node, address: Ipv4Addr, app: &str) -> Value {
    objects::pod(name, [address]).label("app", app).on_node(node.name())
}

pub struct TestNode {
    pub agent: Agent,
    /// By name. [`Self::publish`] shows them to the agent.
    pub objects: BTreeMap<String, Value>,
    pub cluster: Cluster,
}

impl TestNode {
    pub fn start() -> Result<Self> {
        let cluster = Cluster::new(Xdp::Off)?;
        let folder = cluster.folder().join("manifests");
        fs::create_dir(&folder)?;
        let mut agent =
            on_small_node(Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(folder)));
        // The background check must not make up for a missed event.
        agent.flags = vec!["--check-period=1h".into()];
        let spec = json!({
            "podSelector": objects::app("guarded"), "policyTypes": ["Ingress", "Egress"],
            "ingress": [{"ports": [{"protocol": "UDP", "port": OPEN}]}],
        });
        let policy = objects::policy("guard", spec);
        let mut node = Self { agent, objects: [("guard".into(), policy)].into(), cluster };
        node.netns().ip_batch(&[
            format!("link add {BRIDGE} address 02:00:00:00:00:01 up type bridge"),
            format!("address add {}/24 dev {BRIDGE}", Node::A.gateway()),
        ])?;
        node.publish()?;
        node.restart()?;
        Ok(node)
    }

    pub fn netns(&self) -> &Netns {
        &self.cluster.node(Node::A).netns
    }

    pub fn restart(&mut self) -> Result<()> {
        self.agent.start()?;
        self.agent.wait_ready()
    }

    pub fn publish(&self) -> Result<()> {
        let objects = Vec::from_iter(nodes().into_iter().chain(self.objects.values().cloned()));
        let draft = self.cluster.folder().join("draft");
        fs::write(&draft, manifest(&objects))?;
        Ok(fs::rename(draft, self.cluster.folder().join("manifests/all.yaml"))?)
    }

    /// A veth with this index and its Pod, whose address ends in `number`.
    pub fn add_pod(&mut self, number: u8, index: u32, wiring: Wiring, app: &str) -> Result<Sandbox> {
        let (name, address, veth) =
            (format!("pod-{number}"), Node::A.pods().host(number), format!("veth{index}"));
        let netns = quiet_namespace(false)?;
        let peer = format!("peer name eth0 netns {}", netns.path().display());
        self.netns().ip(&format!("link add {veth} index {index} type veth {peer}"))?;
        netns.ip("link set eth0 up")?;
        let [open, closed] = [OPEN, CLOSED].map(|port| socket(&netns, Ipv4Addr::UNSPECIFIED, port));
        let sandbox = Sandbox { name, address, wiring, veth, index, netns, open: open?, closed: closed? };
        sandbox.show_address()?;
        self.connect(&sandbox)?;
        self.objects.insert(sandbox.name.clone(), pod(&sandbox.name, Node::A, address, app));
        self.publish()?;
        Ok(sandbox)
    }

    /// Sets up the node's side of the veth, also again.
    pub fn connect(&self, Sandbox { veth, address, wiring, netns, .. }: &Sandbox) -> Result<()> {
        let wire = match wiring {
            Wiring::Routed => format!("route replace {address} dev {veth}"),
            Wiring::Bridged => format!("link set {veth} master {BRIDGE}"),
        };
        // To ask about a device makes the kernel act on its carrier at once.
        let lines = [format!("link set {veth} up"), wire, format!("link show {veth}")];
        self.netns().ip_batch(&[&lines[..], &[format!("neighbour flush to {address}")]].concat())?;
        netns.ip_batch(&["link show eth0".into(), "neighbour flush all".into()])
    }

    /// Whether a packet to the closed port arrives. One to the open port follows it, so that no silence is waited for.
    pub fn is_open(&self, sandbox: &Sandbox) -> Result<bool> {
        let client = socket(&self.cluster.outside.netns, Ipv4Addr::UNSPECIFIED, 0)?;
        let _ = [&sandbox.open, &sandbox.closed].map(has_received);
        sandbox.open.set_nonblocking(false)?;
        sandbox.open.set_read_timeout(Some(SILENCE))?;
        eventually(|| {
            [CLOSED, OPEN]
                .into_iter()
                .try_for_each(|port| client.send_to(b"?", (sandbox.address, port)).map(drop))?;
            sandbox.open.recv(&mut [0; 8]).with_context(|| format!("{} cannot be reached", sandbox.name))
        })?;
        sandbox.open.set_nonblocking(true)?;
        Ok(has_received(&sandbox.closed))
    }

    pub fn ensure_isolated(&self, sandbox: &Sandbox) -> Result<()> {
        ensure!(!self.is_open(sandbox)?, "{} is open\n{}", sandbox.name, self.agent.recent_log());
        Ok(())
    }

    pub fn wait_until_isolated(&self, sandbox: &Sandbox) -> Result<()> {
        eventually(|| self.ensure_isolated(sandbox))
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&output_of(self.agent.command("status").args(["-o", "json"]))?)?)
    }

    /// Waits until the agent has acted on all that has happened to the node's network and the manifests.
    pub fn catch_up(&mut self) -> Result<()> {
        let witness = self.add_pod(250, 250, Wiring::Routed, "guarded")?;
        self.wait_until_isolated(&witness)?;
        self.remove_pod(witness)?;
        eventually(|| {
            let status = self.status()?;
            let pods = self.objects.values().filter(|object| object["kind"] == "Pod").count();
            ensure!(status["objects"]["pods"] == pods && !status.to_string().contains("veth250"), "{status}");
            Ok(())
        })
    }

    pub fn remove_pod(&mut self, sandbox: Sandbox) -> Result<()> {
        self.netns().ip(&format!("link delete {}", sandbox.veth))?;
        self.objects.remove(&sandbox.name);
        self.publish()
    }

    /// Makes more notifications than the socket of a paused agent holds.
    pub fn flood(&self) -> Result<()> {
        let both = ["add", "delete"].map(|verb| format!("route {verb} blackhole 198.18.0.0/24"));
        self.netns().ip_batch(&Vec::from_iter(both.into_iter().cycle().take(30_000)))?;
        let sockets = self.netns().run(|| fs::read_to_string("/proc/thread-self/net/netlink"))?;
        let mut drops = sockets.lines().skip(1).filter_map(|line| line.split_whitespace().nth(8));
        ensure!(drops.any(|count| count != "0"), "no socket has overrun:\n{sockets}");
        Ok(())
    }
}
