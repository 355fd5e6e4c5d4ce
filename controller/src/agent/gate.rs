//! The agent's side of the CNI plugin: gives a starting pod its addresses before its status has them, and
//! says when its policy is in force.
//!
//! Each sandbox is noted among the pins, as a symbolic link with JSON for its target. So it outlives the
//! agent, and goes with a reboot, as its veth does.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io, mem};

use serde::{Deserialize, Serialize};
use tidegate_common::InterfaceIndex;
use tidegate_core::model::{Event, Name, Pod};
use tidegate_core::{Engine, Owner};

use super::Duty;
use super::sync::Syncer;
use tidegate_datapath::bpf::Standing;
use tidegate_datapath::host::{Past, Role, Topology};

const FOLDER: &str = "sandboxes";

/// What the container runtime says of a pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
    pub addresses: Vec<IpAddr>,
    /// Those on the node that the CNI made or used.
    pub interfaces: Vec<String>,
}

impl Sandbox {
    pub fn pod(&self) -> Name {
        Name::new(&self.namespace, &self.name)
    }

    /// Not an earlier or later pod with the same name.
    fn is_for(&self, pod: &Pod) -> bool {
        let its = pod.uid.as_deref().filter(|uid| !uid.is_empty());
        self.uid.as_deref().zip(its).is_none_or(|(ours, its)| ours == its)
    }

    fn veth(&self, topology: &Topology) -> Result<InterfaceIndex, String> {
        let behind = |address| {
            let veth = topology.pod_addresses.get(address).copied();
            veth.ok_or_else(|| format!("no veth of this node leads to {address}"))
        };
        let veths = self.addresses.iter().map(behind).collect::<Result<BTreeSet<_>, _>>()?;
        let is_named = |veth| self.interfaces.contains(&topology.devices[veth].name);
        let names_a_veth =
            topology.devices.iter().any(|(veth, device)| device.role == Role::Pod && is_named(veth));
        match veths.first() {
            Some(veth) if veths.len() == 1 && (is_named(veth) || !names_a_veth) => Ok(*veth),
            _ => Err("its addresses still lead to another pod's veth".into()),
        }
    }
}

struct Admitted {
    veth: InterfaceIndex,
    sandbox: Sandbox,
    /// The addresses in the Pod's status, for when the sandbox has gone.
    reported: Vec<IpAddr>,
}

pub(super) struct Gate {
    folder: PathBuf,
    admitted: BTreeMap<Name, Admitted>,
    unreadable: BTreeSet<InterfaceIndex>,
}

impl Gate {
    /// Reads what an earlier agent noted.
    pub fn adopt(pin_dir: &Path) -> io::Result<Self> {
        let mut gate =
            Self { folder: pin_dir.join(FOLDER), admitted: BTreeMap::new(), unreadable: BTreeSet::new() };
        let notes = match fs::read_dir(&gate.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(gate),
            notes => notes?.collect::<io::Result<Vec<_>>>()?,
        };
        let read = |note: &Path| serde_json::from_str::<Sandbox>(fs::read_link(note).ok()?.to_str()?).ok();
        for id in notes.iter().filter_map(|note| note.file_name().to_str()?.parse().ok()) {
            let veth = InterfaceIndex { id };
            if let Some(sandbox) = read(&gate.note(veth)) {
                gate.admitted.insert(sandbox.pod(), Admitted { veth, sandbox, reported: Vec::new() });
            } else {
                gate.unreadable.insert(veth);
            }
        }
        Ok(gate)
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.unreadable.iter().map(|&veth| {
            format!(
                "{} is unreadable, so that veth keeps the policy of its last pod",
                self.note(veth).display()
            )
        })
    }

    /// The runtime knows better than the status, which lags and may be that of an earlier sandbox.
    pub fn amend(&mut self, name: &Name, pod: &mut Pod) {
        if let Some(admitted) = self.admitted.get_mut(name).filter(|admitted| admitted.sandbox.is_for(pod)) {
            admitted.reported = mem::replace(&mut pod.addresses, admitted.sandbox.addresses.clone());
        }
    }

    /// Forgets the sandboxes whose veths have gone. Returns whether there were any.
    pub fn prune(&mut self, topology: &Topology, past: &Past, engine: &mut Engine) -> bool {
        let has_gone =
            |veth: &InterfaceIndex| !topology.devices.contains_key(veth) || past.replaced.contains(veth);
        for veth in Vec::from_iter(self.unreadable.extract_if(.., has_gone)) {
            let _ = fs::remove_file(self.note(veth));
        }
        let gone = self.admitted.iter().filter(|(_, admitted)| has_gone(&admitted.veth));
        let gone: Vec<Name> = gone.map(|(name, _)| name.clone()).collect();
        gone.iter().for_each(|name| self.forget(name, engine));
        !gone.is_empty()
    }

    fn forget(&mut self, name: &Name, engine: &mut Engine) {
        let Some(Admitted { veth, sandbox, reported }) = self.admitted.remove(name) else { return };
        // A note that stays is pruned again by the next agent.
        let _ = fs::remove_file(self.note(veth));
        if let Some(pod) = engine.pod(name).filter(|pod| sandbox.is_for(pod)) {
            engine.observe(Event::Pod(name.clone(), Some(Pod { addresses: reported, ..pod.clone() })));
        }
    }

    /// Returns whether the sandbox is new.
    fn admit(&mut self, veth: InterfaceIndex, sandbox: &Sandbox, engine: &mut Engine) -> io::Result<bool> {
        let name = sandbox.pod();
        if self.admitted.get(&name).is_some_and(|known| known.veth == veth && known.sandbox == *sandbox) {
            return Ok(false);
        }
        fs::create_dir_all(&self.folder)?;
        let _ = fs::remove_file(self.note(veth));
        self.unreadable.remove(&veth);
        self.forget(&name, engine);
        symlink(serde_json::to_string(sandbox)?, self.note(veth))?;
        self.admitted.insert(name.clone(), Admitted { veth, sandbox: sandbox.clone(), reported: Vec::new() });
        if let Some(mut pod) = engine.pod(&name).cloned() {
            self.amend(&name, &mut pod);
            engine.observe(Event::Pod(name, Some(pod)));
        }
        Ok(true)
    }

    fn note(&self, veth: InterfaceIndex) -> PathBuf {
        self.folder.join(veth.id.to_string())
    }
}

pub fn remove_notes(pin_dir: &Path) -> io::Result<()> {
    let gate = Gate::adopt(pin_dir)?;
    gate.admitted.values().try_for_each(|admitted| fs::remove_file(gate.note(admitted.veth)))?;
    // It may never have been made, or hold somebody else's files.
    let _ = fs::remove_dir(&gate.folder);
    Ok(())
}

/// Succeeds once the pod's policy is in force on its veth. Until then it says what is missing, and the
/// plugin asks again.
pub(super) fn answer(syncer: &mut Syncer, sandbox: &Sandbox) -> Result<(), String> {
    let name = sandbox.pod();
    if syncer.options.only == Some(Duty::Services) {
        return Ok(());
    }
    if !syncer.has_synced {
        return Err("the agent has not yet read the cluster".into());
    }
    match syncer.engine.pod(&name) {
        None => return Err("the agent has not seen this Pod on its node".into()),
        Some(pod) if !sandbox.is_for(pod) => {
            return Err("the agent knows a Pod of this name with another UID".into());
        }
        Some(_) => {}
    }
    let veth = sandbox.veth(&syncer.topology)?;
    let is_new = syncer.gate.admit(veth, sandbox, &mut syncer.engine);
    syncer.needs_sync |= !matches!(is_new, Ok(false));
    is_new.map_err(|error| format!("the agent cannot note the sandbox among its pins: {error}"))?;
    syncer.needs_hooks |= syncer.shaping.is_waiting();
    // Another program that runs first most often passes every packet on, and must not keep all pods from starting.
    let standing = syncer.attacher.standing(veth, &syncer.topology.devices[&veth]);
    let is_selected = syncer.engine.pod(&name).is_some_and(|pod| syncer.engine.is_selected(&name, pod));
    if syncer.attacher.get(veth).is_none() || is_selected && !standing.is_ok_and(|it| it > Standing::Absent) {
        return Err("its veth cannot be hooked: see `tidegate status`".into());
    }
    if !syncer.engine.policy_is_settled() {
        let failure = syncer.last_report.failures.iter().find(|failure| failure.owner == Owner::Policy);
        return Err(failure.map_or("its policy is being written".into(), ToString::to_string));
    }
    sandbox.addresses.iter().try_for_each(|&address| match syncer.engine.pod_at(address) {
        Some(rival) if *rival != name => Err(format!("{address} is still in the status of Pod {rival}")),
        _ => Ok(()),
    })?;
    match syncer.engine.pod_behind(veth) {
        Some(other) if *other != name => Err(format!("its veth still counts as that of Pod {other}")),
        _ => Ok(()),
    }
}
