//! The node's devices: follows netlink, tells the index what is behind each, and gives them their hooks.

mod fdb_lease;
mod host_routing;
mod older_flows;
mod shaping;
mod veths;

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use tidegate_common::{Family, InterfaceIndex};
use tidegate_core::Engine;
use tidegate_datapath::attach::{Attached, Attacher};
use tidegate_datapath::bpf::{Hooks, Programs, Standing};
use tidegate_datapath::host::{Device, Network, RoutingTables, Switch, Topology};
use tokio::sync::watch;

use self::fdb_lease::FdbLease;
use self::host_routing::HostRouting;
use self::older_flows::OlderFlows;
pub use self::older_flows::keep_sweeping as keep_sweeping_older_flows;
use self::shaping::Shaping;
use self::veths::Veths;
use super::index::Index;
use super::shared::Shared;
use crate::config::{HOST_ROUTING_NOTE, Options};

pub struct Devices<'a> {
    uplinks: &'a [String],
    network: watch::Receiver<Network>,
    topology: Topology,
    attacher: Attacher,
    /// What the programs' routing maps hold.
    routing_tables: RoutingTables,
    veths: Veths,
    older_flows: OlderFlows,
    shaping: Shaping,
    host_routing: HostRouting,
    fdb_lease: FdbLease,
    is_dirty: bool,
    shared: Shared,
}

impl<'a> Devices<'a> {
    pub fn adopt(
        options: &'a Options,
        programs: Programs,
        network: watch::Receiver<Network>,
        index: &mut Index,
        shared: Shared,
    ) -> Result<Self> {
        let pin_dir = &options.folders.pin_dir;
        Ok(Self {
            uplinks: &options.uplinks,
            network,
            topology: Topology::default(),
            veths: Veths::adopt(options, index.engine_mut(), shared.problems.clone())?,
            older_flows: OlderFlows::adopt(pin_dir)?,
            attacher: Attacher::new(programs, Hooks::new(pin_dir), options.xdp),
            routing_tables: RoutingTables::default(),
            shaping: Shaping::default(),
            host_routing: HostRouting::adopt(options)?,
            fdb_lease: FdbLease::default(),
            is_dirty: true,
            shared,
        })
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn attacher(&self) -> &Attacher {
        &self.attacher
    }

    pub fn programs(&mut self) -> &mut Programs {
        self.attacher.programs()
    }

    /// Whether [`Self::follow`] is due.
    pub fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    pub fn set_dirty(&mut self) {
        self.is_dirty = true;
    }

    /// Waits until the network has changed, or another program has changed a qdisc or a filter. Hooks that this
    /// removed are put back at once. It is cancel safe.
    pub async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.network.changed() => {}
            () = self.fdb_lease.due() => return self.renew_fdb_lease(),
            devices = self.attacher.disturbed() => {
                let hooks = self.attacher.restore_hooks_of(devices);
                if hooks > 0 {
                    tracing::warn!("repaired {hooks} hooks that something else had changed");
                }
                self.shared.metrics.drift.hooks(hooks);
            }
        }
        self.is_dirty = true;
    }

    /// Checks every hook, and returns how many it put back.
    pub fn restore_hooks(&mut self) -> u64 {
        self.is_dirty = true;
        self.host_routing.review_firewall();
        self.attacher.restore_hooks()
    }

    /// Brings the topology, the hooks and the index up to date with the network.
    pub fn follow(&mut self, index: &mut Index, has_synced: bool) -> Result<()> {
        self.is_dirty = false;
        let network = self.network.borrow_and_update();
        let past = self.veths.review(&network, &self.topology, &mut self.attacher);
        let mut topology = self.topology.next_after(&past, &network, self.uplinks, index.node_addresses());
        drop(network);
        index.prune_sandboxes(&topology, &past);
        self.veths.note_devices(&topology, &past, index.engine_mut())?;
        let mut deferred = self.veths.held(&topology, &self.attacher);
        if self.attacher.needs_qdisc() {
            deferred.extend(self.shaping.deferred([&self.topology, &topology], &past, index.engine()));
        }
        // The second write, after the hooks, tries again and reports.
        let _ = self.write_routing(&mut topology);
        self.older_flows.before_hooks(&topology.pod_addresses, has_synced);
        if self.older_flows.is_waiting() {
            deferred.extend(topology.devices.keys());
        }
        let mut failures = self.attacher.reconcile(&topology.devices, &deferred)?;
        self.older_flows.after_hooks(&topology.pod_addresses)?;
        failures.extend(self.write_routing(&mut topology).err().map(|error| format!("{error:#}")));
        failures.extend(self.host_routing.problem(&topology));
        failures.extend(topology.routing.problem());
        failures.extend(index.sandbox_problems());
        index.followers.router.note_topology(&topology);
        topology.xdp_targets = self.attacher.xdp_targets();
        index.observe_all(topology.events_since(&self.topology));
        index.followers.set_node_port_addresses(index.node_port_addresses());
        let problems =
            failures.into_iter().chain(topology.problems.clone()).chain(forwarding_problems(&topology));
        self.shared.problems.set("network", problems);
        self.topology = topology;
        self.renew_fdb_lease();
        Ok(())
    }

    fn renew_fdb_lease(&mut self) {
        let has_xdp =
            self.topology.devices.keys().any(|&it| self.attacher.get(it).is_some_and(Attached::has_xdp));
        let is_true = self.routing_tables == self.topology.routing_tables;
        self.fdb_lease.renew(self.attacher.programs(), has_xdp && is_true && self.routing_tables.has_fdbs());
    }

    fn write_routing(&mut self, topology: &mut Topology) -> Result<()> {
        self.host_routing.open_pods(topology, &self.attacher);
        self.attacher.programs().write_routing(&mut self.routing_tables, &topology.routing_tables)
    }

    /// Notes which pod is behind each veth. Call it before each plan. Returns whether any veth is dirty.
    pub fn note_pods(&mut self, index: &mut Index) -> bool {
        let has_dirty_veths = self.veths.note_pods(index.engine_mut());
        if has_dirty_veths {
            index.set_dirty();
        }
        has_dirty_veths
    }

    /// Returns whether devices that waited for the maps to be written can have their hooks now.
    pub fn release_held(&mut self, engine: &Engine, has_synced: bool) -> bool {
        self.veths.release(engine) || self.older_flows.is_waiting() && has_synced
    }

    /// Whether a new veth waits for the `bandwidth` plugin, or for its pod to be known.
    pub fn is_deferring(&self) -> bool {
        self.shaping.is_waiting()
    }

    pub fn review_deferred(&mut self) {
        self.is_dirty |= self.is_deferring();
    }

    pub fn are_hooked(&self, counts: fn(&Device) -> bool) -> bool {
        self.routing_tables == self.topology.routing_tables
            && self
                .topology
                .devices
                .iter()
                .all(|(&index, it)| !counts(it) || self.attacher.get(index).is_some())
    }

    /// Why the kernel, asked now, does not run all of a device's hooks first.
    pub fn hook_fault(&self, index: InterfaceIndex) -> Option<String> {
        let Some(device) = self.topology.devices.get(&index) else { return Some("its veth has gone".into()) };
        let name = &device.name;
        match self.attacher.standing(index, device) {
            Ok(Standing::First) => None,
            Ok(Standing::Behind) => Some(format!("another program runs before the hook on {name}")),
            Ok(Standing::Absent) => Some(format!("a hook is missing on {name}")),
            Err(error) => Some(format!("the hooks on {name} cannot be checked: {error:#}")),
        }
    }
}

pub fn remove_notes(pin_dir: &Path) -> Result<()> {
    older_flows::remove_note(pin_dir).context("cannot remove the note of unfinished hooks")?;
    remove_note(pin_dir, HOST_ROUTING_NOTE).context("cannot remove the note of host routing")?;
    veths::remove_notes(pin_dir).context("cannot remove the notes about veths")
}

/// A note is an empty folder among the pins. It need not be there.
pub fn remove_note(pin_dir: &Path, name: &str) -> io::Result<()> {
    match fs::remove_dir(pin_dir.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// The programs ask the kernel where it would forward a packet, so it must be willing to.
fn forwarding_problems(topology: &Topology) -> impl Iterator<Item = String> {
    let needed =
        Family::ALL.into_iter().filter(|&family| topology.has_family(family)).map(Switch::forwarding);
    let off = needed.filter(|switch| switch.is_on().is_ok_and(|is_on| !is_on));
    off.map(|switch| {
        format!("forwarding is off, so no backend can be reached: `sysctl -w {}=1`", switch.name)
    })
}
