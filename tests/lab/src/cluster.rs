//! Two nodes and an outside client on one wire, and pods on the nodes.
//!
//! ```text
//! pod ─ veth ─ node-a ─┐      ┌─ outside
//!                      ├ wire ┤
//! pod ─ veth ─ node-b ─┘      └─ API server
//! ```

use std::net::Ipv4Addr;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use tidegate_common::Family;

use crate::address::{LOAD_BALANCERS, Node, OUTSIDE, Range, WIRE, in_family};
use crate::cni::{self, Attachment};
use crate::syscalls::pin_idle_xdp_program;
use crate::tun::TunPair;
use crate::{Bpffs, Host, Netns, Network, output_of};

/// The name of every host's only way out.
pub const UPLINK: &str = "eth0";

pub(crate) const EVERYWHERE: Range = Range(Ipv4Addr::UNSPECIFIED, 0);

/// The agents' `--xdp` flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Xdp {
    /// The far ends of the uplinks are prepared to receive XDP frames, in this mode alone.
    Native,
    Auto,
    Off,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub xdp: Xdp,
    /// With offloads, packets on a pod's veth are oversized and carry partial checksums.
    pub pod_offloads: bool,
}

impl From<Xdp> for Options {
    fn from(xdp: Xdp) -> Self {
        Self { xdp, pod_offloads: true }
    }
}

pub struct Cluster {
    pub outside: Host,
    pub(crate) options: Options,
    /// Holds a bridge, with a port named after each node.
    pub wire: Netns,
    pub(crate) bpffs: Bpffs,
    nodes: [Host; 2],
    /// Without one, the lab connects pods itself, which is faster.
    network: Option<Network>,
    _tun: Option<TunPair>,
    folder: TempDir,
}

impl Cluster {
    pub fn new(options: impl Into<Options>) -> Result<Self> {
        let options = options.into();
        let wire = Netns::new()?;
        wire.sysctl("net.ipv6.conf.default.disable_ipv6", "1")?;
        wire.ip("link add wire up type bridge mcast_snooping 0")?;

        let outside = plug_in(&wire, "outside", OUTSIDE, false)?;
        let mut routes = Vec::from(route(LOAD_BALANCERS, Node::A.address()));
        routes.extend(Node::ALL.iter().flat_map(|node| route(node.pods(), node.address())));
        // Otherwise IPv6 would answer "no route" where a test expects silence.
        routes.push("route add blackhole ::/0 metric 4000".into());
        outside.ip_batch(&routes)?;

        let node = |node: Node, other: Node| {
            let netns = plug_in(&wire, node.name(), node.address(), true)?;
            netns.ip_batch(&[route(EVERYWHERE, OUTSIDE), route(other.pods(), other.address())].concat())?;
            if options.xdp == Xdp::Native {
                // A veth takes XDP frames only with GRO on, and XDP cannot finish a partial checksum.
                wire.offloads(node.name(), "gro on tx off")?;
            }
            Host::start(node.name(), netns, node.address())
        };
        Ok(Self {
            outside: Host::start("outside", outside, OUTSIDE)?,
            nodes: [node(Node::A, Node::B)?, node(Node::B, Node::A)?],
            bpffs: Bpffs::new()?,
            folder: TempDir::with_prefix("tidegate-")?,
            network: None,
            _tun: None,
            options,
            wire,
        })
    }

    /// The real CNI plugins connect its pods, and its nodes have strict firewalls.
    pub fn with_network(options: impl Into<Options>, network: Network) -> Result<Self> {
        let cluster = Self::new(options)?;
        let tun = network.set_up(Node::ALL.map(|node| cluster.node(node).netns.clone()))?;
        Ok(Self { network: Some(network), _tun: tun, ..cluster })
    }

    pub fn node(&self, node: Node) -> &Host {
        &self.nodes[node as usize]
    }

    /// For files that should go when the cluster does.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Its address should lie in [`Node::pods`].
    pub fn add_pod(&self, name: &str, node: Node, address: Ipv4Addr) -> Result<Pod> {
        let (pod, host) = (quiet_namespace(false)?, self.node(node).netns.clone());
        let attach =
            |network| Attachment::new(network, (node, host.clone()), (address, pod.clone()), self.folder());
        let attachment = self.network.map(attach).transpose()?;
        let veth = match &attachment {
            Some(attachment) => attachment.veth()?,
            None => route_pod(&host, node.gateway(), &pod, address)?,
        };
        if !self.options.pod_offloads {
            host.offloads(&veth, "tx off rx off")?;
            pod.offloads(UPLINK, "tx off rx off")?;
        }
        notice_carrier(&pod, UPLINK)?;
        Ok(Pod { host: Host::start(name, pod, address)?, node: host, veth, attachment })
    }

    /// A further node, which has no pods. Its port on the wire has its name.
    pub fn add_node(&self, name: &str, address: Ipv4Addr) -> Result<Host> {
        let netns = plug_in(&self.wire, name, address, true)?;
        let to_pods = Node::ALL.map(|node| route(node.pods(), node.address()));
        netns.ip_batch(&[route(EVERYWHERE, OUTSIDE).as_slice(), to_pods.as_flattened()].concat())?;
        if self.options.xdp == Xdp::Native {
            self.wire.offloads(name, "gro on tx off")?;
        }
        Host::start(name, netns, address)
    }

    /// Gives the outside client another address, which the nodes reach by their default route.
    pub fn add_outside_host(&self, name: &str, address: Ipv4Addr) -> Result<Host> {
        add_address(&self.outside, name, address)
    }

    /// Gives a node another address on `lo`, with servers of its own.
    pub fn add_node_host(&self, name: &str, node: Node, address: Ipv4Addr) -> Result<Host> {
        add_address(self.node(node), name, address)
    }

    /// Puts a tap device on the wire, and returns the namespace in which a guest can open it.
    pub fn add_tap(&self, name: &str) -> Result<&Netns> {
        self.wire
            .ip_batch(&[format!("tuntap add {name} mode tap"), format!("link set {name} up master wire")])?;
        Ok(&self.wire)
    }

    /// Takes a device's XDP hook with a program that passes everything.
    pub fn occupy_xdp(&self, node: Node, device: &str) -> Result<()> {
        let pin = self.bpffs.path().join(format!("occupant-{}-{device}", node.name()));
        pin_idle_xdp_program(&pin)?;
        let mut command = self.node(node).netns.command("bpftool");
        command.args(["--nomount", "net", "attach", "xdpdrv", "pinned"]).arg(pin).args(["dev", device]);
        output_of(&mut command).map(drop)
    }
}

/// Dropping it removes its veth.
pub struct Pod {
    host: Host,
    node: Arc<Netns>,
    /// The name of the host side.
    pub veth: String,
    attachment: Option<Attachment>,
}

impl Pod {
    /// Its ports are free a moment later.
    pub fn stop_servers(&mut self) {
        self.host.stop_servers();
    }

    /// What its CNI plugin answered, for the next plugin in a chain.
    pub fn cni_result(&self) -> Result<&Value> {
        Ok(&self.attachment.as_ref().context("only a cluster with a network runs plugins")?.result)
    }

    /// Runs the `bandwidth` plugin, with a rate in bits a second.
    pub fn limit_egress(&self, rate: u32) -> Result<()> {
        cni::limit_egress(&self.node, (&self.netns, self.address), &self.veth, rate)
    }

    /// Has the `portmap` plugin forward a port of the node, over TCP and UDP.
    pub fn map_host_port(&self, host_port: u16, port: u16) -> Result<()> {
        self.attachment
            .as_ref()
            .context("host ports need a cluster with a network")?
            .map_port(host_port, port)
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Pod {
    /// The kernel would remove it with the namespace, but only later.
    fn drop(&mut self) {
        if self.attachment.is_none() {
            let _ = self.node.ip(&format!("link delete {}", self.veth));
        }
    }
}

/// Connects a pod as the `ptp` plugin does, and returns the name of the host side.
fn route_pod(host: &Netns, gateway: Ipv4Addr, pod: &Netns, address: Ipv4Addr) -> Result<String> {
    let veth: String = std::iter::repeat_with(fastrand::lowercase).take(11).collect();
    host.ip(&format!("link add {veth} type veth peer name {UPLINK} netns {}", pod.path().display()))?;
    let end = |device: &str, own: Ipv4Addr, far: Ipv4Addr| {
        let routes = Family::ALL.map(|family| format!("route add {} dev {device}", in_family(family, far)));
        [bring_up(device, Range(own, 32)).as_slice(), &routes].concat()
    };
    pod.ip_batch(&[end(UPLINK, address, gateway), route(EVERYWHERE, gateway).into()].concat())?;
    host.ip_batch(&end(&veth, gateway, address))?;
    Ok(veth)
}

pub(crate) fn add_address(owner: &Host, name: &str, address: Ipv4Addr) -> Result<Host> {
    owner.netns.ip_batch(&bring_up("lo", Range(address, 32)))?;
    Host::start(name, owner.netns.clone(), address)
}

/// A new namespace whose uplink is on the wire, at a port called `name`.
pub(crate) fn plug_in(wire: &Netns, name: &str, address: Ipv4Addr, forwards: bool) -> Result<Arc<Netns>> {
    let netns = quiet_namespace(forwards)?;
    connect(wire, name, &netns, address).map(|()| netns)
}

/// Gives a namespace its uplink.
pub(crate) fn connect(wire: &Netns, name: &str, netns: &Netns, address: Ipv4Addr) -> Result<()> {
    let path = netns.path();
    wire.ip(&format!(
        "link add {name} up master wire type veth peer name {UPLINK} netns {}",
        path.display()
    ))?;
    netns.ip_batch(&bring_up(UPLINK, Range(address, WIRE.1)))?;
    notice_carrier(wire, name)
}

/// Addresses work at once, routes stay as given, and nothing depends on the machine's own settings.
pub fn quiet_namespace(forwards: bool) -> Result<Arc<Netns>> {
    let netns = Netns::new()?;
    for devices in ["all", "default"] {
        for key in ["ipv4.conf.*.forwarding", "ipv6.conf.*.forwarding"] {
            netns.sysctl(&format!("net.{}", key.replace('*', devices)), if forwards { "1" } else { "0" })?;
        }
        for key in [
            "ipv4.conf.*.rp_filter",
            "ipv4.conf.*.accept_redirects",
            "ipv6.conf.*.accept_redirects",
            "ipv6.conf.*.accept_dad",
        ] {
            netns.sysctl(&format!("net.{}", key.replace('*', devices)), "0")?;
        }
    }
    Ok(Arc::new(netns))
}

pub(crate) fn bring_up(device: &str, address: Range) -> [String; 4] {
    [
        format!("link set {device} up"),
        format!("address replace {} dev {device}", address.cidr(Family::V4)),
        format!("address replace {} dev {device} nodad", address.cidr(Family::V6)),
        format!("link show {device}"),
    ]
}

/// The kernel may take a second to act on a new carrier, unless somebody asks about the device.
pub(crate) fn notice_carrier(netns: &Netns, device: &str) -> Result<()> {
    netns.ip(&format!("link show {device}")).map(drop)
}

pub(crate) fn route(range: Range, gateway: Ipv4Addr) -> [String; 2] {
    Family::ALL.map(|family| format!("route add {} via {}", range.cidr(family), in_family(family, gateway)))
}
