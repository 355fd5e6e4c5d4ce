//! Remembers which pod is behind which veth, until that device is deleted. So a pod keeps its policy through a restart
//! of the agent, and after it has lost its routes, its addresses or its Pod object.

mod notes;
mod pod;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::{io, mem};

use anyhow::{Context, Result};
use notes::Notes;
use pod::NotedPod;
use serde::{Deserialize, Serialize};
use tidegate_common::{Address, InterfaceIndex, Staged};
use tidegate_core::Engine;
use tidegate_core::Problems;
use tidegate_datapath::attach::Attacher;
use tidegate_datapath::bpf::{Dns, Standing};
use tidegate_datapath::host::{Identity, Network, Past, Role, Topology};

use crate::config::{Duty, Options};

#[derive(Default, Serialize, Deserialize)]
struct Veth {
    identity: Identity,
    addresses: Vec<IpAddr>,
    /// The last pod that was behind it.
    pod: Option<NotedPod>,
    /// Whether it is sure to lead to a pod of this node.
    is_certain: bool,
    /// Why the note of an earlier agent could not be read, until the pod is known again.
    #[serde(skip)]
    flaw: Option<String>,
}

pub(super) struct Veths {
    known: BTreeMap<InterfaceIndex, Veth>,
    notes: Notes,
    dns: Dns,
    unsaved: BTreeSet<InterfaceIndex>,
    /// How often netlink had lost notifications, at the last review.
    overruns: Option<u64>,
    /// The adopted maps held no pod, and policy has not been written since.
    is_blank: bool,
    problems: Problems,
}

impl Veths {
    /// Reads what an earlier agent noted. Where there is no note, as after an upgrade, the policy maps still have
    /// the pod's addresses.
    pub fn adopt(options: &Options, engine: &mut Engine, problems: Problems) -> Result<Self> {
        let notes = Notes::open(&options.folders.pin_dir).context("cannot list the notes about veths")?;
        let (mut known, tables) = (BTreeMap::<_, Veth>::new(), engine.tables());
        let is_blank = tables.policy_pods.is_empty();
        for (&index, entry) in tables.policy_pods.iter() {
            let pod = entry.at(tables.epoch);
            let addresses = [pod.ipv4, pod.ipv6].into_iter().filter(|&it| it != Address::NONE);
            let addresses = addresses.map(|address| address.ip()).collect();
            known.insert(index, Veth { addresses, is_certain: true, ..Veth::default() });
        }
        for (index, text) in notes.read_all() {
            match text.and_then(|text| Ok(serde_json::from_slice(&text)?)) {
                Ok(veth) => drop(known.insert(index, veth)),
                Err(error) => known.entry(index).or_default().flaw = Some(error.to_string()),
            }
        }
        for (&index, veth) in &mut known {
            veth.pod.take_if(|_| options.only == Some(Duty::Services));
            engine.set_last_pod(index, veth.pod.as_ref().map(NotedPod::in_model));
        }
        Ok(Self {
            unsaved: known.keys().copied().collect(),
            known,
            notes,
            dns: Dns::open(&options.folders.pin_dir)?,
            overruns: None,
            is_blank,
            problems,
        })
    }

    /// Finds the indexes of `before`, or of the notes, that have passed to another device. A device that looks different
    /// is a new one only if our hook is gone: a hook is deleted with its device, and survives any other change.
    pub fn review(&mut self, network: &Network, before: &Topology, attacher: &mut Attacher) -> Past {
        let overruns = self.overruns.replace(network.overruns);
        if overruns != Some(network.overruns) {
            attacher.forget_lost_hooks();
        }
        let is_first = overruns.is_none();
        let noted = self.known.iter().filter(|_| is_first).map(|(index, veth)| (index, &veth.identity));
        let mut past = Past::default();
        for (&index, old) in noted.chain(before.devices.iter().map(|(index, it)| (index, &it.identity))) {
            let Some(new) = network.links.get(&index).map(|link| link.identity()) else { continue };
            let is_same = new == *old || is_first && new.looks_like(old);
            if !is_same && attacher.has_lost_hooks(index) {
                past.replaced.insert(index);
            }
        }
        for (&index, veth) in self.known.iter().filter(|(index, _)| !past.replaced.contains(index)) {
            past.pod_addresses.extend(veth.addresses.iter().map(|&address| (address, index)));
            past.known_pods.extend(veth.is_certain.then_some(index));
        }
        past
    }

    /// Call it before a new device gets hooks. They would make it pass for the old device with that index.
    pub fn note_devices(&mut self, topology: &Topology, past: &Past, engine: &mut Engine) -> Result<()> {
        let is_pods =
            |index: &InterfaceIndex| topology.devices.get(index).is_some_and(|it| it.role == Role::Pod);
        let has_gone =
            |index: &InterfaceIndex, _: &mut Veth| past.replaced.contains(index) || !is_pods(index);
        for (index, _) in self.known.extract_if(.., has_gone) {
            self.dns.forget(index).context("cannot forget the domain names of a pod that has gone")?;
            engine.set_last_pod(index, None);
            self.unsaved.insert(index);
        }
        let mut behind = BTreeMap::<_, Vec<_>>::new();
        topology
            .pod_addresses
            .iter()
            .for_each(|(&address, veth)| behind.entry(veth).or_default().push(address));
        for (&index, device) in topology.devices.iter().filter(|(_, device)| device.role == Role::Pod) {
            let (veth, addresses) =
                (self.known.entry(index).or_default(), behind.remove(&index).unwrap_or_default());
            if !veth.identity.looks_like(&device.identity) || veth.addresses != addresses {
                (veth.identity, veth.addresses) = (device.identity.clone(), addresses);
                self.unsaved.insert(index);
            }
        }
        self.save();
        Ok(())
    }

    /// The veths that keep an earlier agent's programs for now. If `policy_pods` has lost its pin, those programs
    /// still use the old map, while ours would use a new and empty one.
    pub fn held(&mut self, topology: &Topology, attacher: &Attacher) -> BTreeSet<InterfaceIndex> {
        let pods = topology.devices.iter().filter(|(_, device)| self.is_blank && device.role == Role::Pod);
        let hooked =
            pods.filter(|&(&index, it)| !matches!(attacher.standing(index, it), Ok(Standing::Absent)));
        let held = BTreeSet::from_iter(hooked.map(|(&index, _)| index));
        self.is_blank = !held.is_empty();
        held
    }

    /// Returns whether veths that were held may now be hooked.
    pub fn release(&mut self, engine: &Engine) -> bool {
        self.is_blank && engine.policy_is_settled() && mem::take(&mut self.is_blank)
    }

    /// Call it before each plan. Returns whether any veth is dirty.
    pub fn note_pods(&mut self, engine: &mut Engine) -> bool {
        let dirty = Vec::from_iter(engine.dirty_veths());
        for &index in &dirty {
            // A Pod of another node may list an address that it has long given up.
            let local = engine.pod_on(index).filter(|(_, pod)| pod.uid.is_some());
            let Some((veth, (name, pod))) = self.known.get_mut(&index).zip(local) else {
                continue;
            };
            let pod = NotedPod::of(name, pod);
            if veth.pod.as_ref() != Some(&pod) {
                engine.set_last_pod(index, Some(pod.in_model()));
                (veth.is_certain, veth.flaw) = (true, None);
                veth.pod = Some(pod);
                self.unsaved.insert(index);
            }
        }
        if !dirty.is_empty() {
            self.save();
        }
        !dirty.is_empty()
    }

    /// What fails is tried again with the next change or check.
    fn save(&mut self) {
        let mut failure = None;
        for index in mem::take(&mut self.unsaved) {
            if let Err(error) = self.save_one(index) {
                self.unsaved.insert(index);
                failure = Some(format!(
                    "cannot note among the pins which pod is behind a veth ({error}): the next agent may not know"
                ));
            }
        }
        let flaws = self.known.iter().filter_map(|(index, veth)| {
            let flaw = veth.flaw.as_ref()?;
            Some(format!(
                "the note about interface {} was unreadable ({flaw}), and no Pod claims it",
                index.id
            ))
        });
        self.problems.set("veths", flaws.chain(failure));
    }

    fn save_one(&mut self, index: InterfaceIndex) -> io::Result<()> {
        match self.known.get(&index) {
            Some(veth) => self.notes.write(index, &serde_json::to_vec(veth)?),
            None => self.notes.remove(index),
        }
    }
}

pub fn remove_notes(pin_dir: &Path) -> io::Result<()> {
    Notes::open(pin_dir)?.remove_all()
}
