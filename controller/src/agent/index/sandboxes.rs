//! The sandboxes that the CNI plugin has reported. They give a starting pod its addresses before its status has them.
//!
//! Each is noted among the pins, as a symbolic link with JSON for its target. So it outlives the agent, and goes
//! with a reboot, as its veth does.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io, mem};

use tidegate_api::sandbox::Sandbox;
use tidegate_common::InterfaceIndex;
use tidegate_core::Engine;
use tidegate_core::model::{Event, Name, Pod};
use tidegate_datapath::host::{Past, Topology};

const FOLDER: &str = "sandboxes";

/// It is not if the UIDs show an earlier or later pod with the same name.
pub fn is_sandbox_of(sandbox: &Sandbox, pod: &Pod) -> bool {
    let its = pod.uid.as_deref().filter(|uid| !uid.is_empty());
    sandbox.uid.as_deref().zip(its).is_none_or(|(ours, its)| ours == its)
}

struct Admitted {
    veth: InterfaceIndex,
    sandbox: Sandbox,
    /// The addresses in the Pod's status, for when the sandbox has gone.
    reported: Vec<IpAddr>,
}

pub struct Sandboxes {
    folder: PathBuf,
    admitted: BTreeMap<Name, Admitted>,
    unreadable: BTreeSet<InterfaceIndex>,
}

impl Sandboxes {
    /// Reads what an earlier agent noted.
    pub fn adopt(pin_dir: &Path) -> io::Result<Self> {
        let mut all =
            Self { folder: pin_dir.join(FOLDER), admitted: BTreeMap::new(), unreadable: BTreeSet::new() };
        let notes = match fs::read_dir(&all.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(all),
            notes => notes?.collect::<io::Result<Vec<_>>>()?,
        };
        let read = |note: &Path| serde_json::from_str::<Sandbox>(fs::read_link(note).ok()?.to_str()?).ok();
        for id in notes.iter().filter_map(|note| note.file_name().to_str()?.parse().ok()) {
            let veth = InterfaceIndex { id };
            if let Some(sandbox) = read(&all.note(veth)) {
                all.admitted.insert(sandbox.pod(), Admitted { veth, sandbox, reported: Vec::new() });
            } else {
                all.unreadable.insert(veth);
            }
        }
        Ok(all)
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.unreadable.iter().map(|&veth| {
            format!(
                "{} is unreadable, so that veth keeps the policy of its last pod",
                self.note(veth).display()
            )
        })
    }

    /// The runtime's addresses replace those of the status, which lags and may be that of an earlier sandbox.
    pub fn amend(&mut self, name: &Name, pod: &mut Pod) {
        if let Some(admitted) =
            self.admitted.get_mut(name).filter(|admitted| is_sandbox_of(&admitted.sandbox, pod))
        {
            admitted.reported = mem::replace(&mut pod.addresses, admitted.sandbox.addresses.clone());
        }
    }

    /// Returns the pods whose veths have gone, which are to be [forgotten](Self::forget).
    pub fn prune(&mut self, topology: &Topology, past: &Past) -> Vec<Name> {
        let has_gone =
            |veth: &InterfaceIndex| !topology.devices.contains_key(veth) || past.replaced.contains(veth);
        for veth in Vec::from_iter(self.unreadable.extract_if(.., has_gone)) {
            let _ = fs::remove_file(self.note(veth));
        }
        let gone = self.admitted.iter().filter(|(_, admitted)| has_gone(&admitted.veth));
        gone.map(|(name, _)| name.clone()).collect()
    }

    /// Returns the event that gives the pod the addresses of its status back.
    pub fn forget(&mut self, name: &Name, engine: &Engine) -> Option<Event> {
        let Admitted { veth, sandbox, reported } = self.admitted.remove(name)?;
        // A note that stays is pruned again by the next agent.
        let _ = fs::remove_file(self.note(veth));
        let pod = engine.pod(name).filter(|pod| is_sandbox_of(&sandbox, pod))?;
        Some(Event::Pod(name.clone(), Some(Pod { addresses: reported, ..pod.clone() })))
    }

    pub fn has(&self, veth: InterfaceIndex, sandbox: &Sandbox) -> bool {
        self.admitted.get(&sandbox.pod()).is_some_and(|known| known.veth == veth && known.sandbox == *sandbox)
    }

    /// Any earlier sandbox of the pod must have been forgotten.
    pub fn admit(&mut self, veth: InterfaceIndex, sandbox: &Sandbox) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let _ = fs::remove_file(self.note(veth));
        self.unreadable.remove(&veth);
        symlink(serde_json::to_string(sandbox)?, self.note(veth))?;
        self.admitted
            .insert(sandbox.pod(), Admitted { veth, sandbox: sandbox.clone(), reported: Vec::new() });
        Ok(())
    }

    fn note(&self, veth: InterfaceIndex) -> PathBuf {
        self.folder.join(veth.id.to_string())
    }
}

pub fn remove_notes(pin_dir: &Path) -> io::Result<()> {
    let all = Sandboxes::adopt(pin_dir)?;
    all.admitted.values().try_for_each(|admitted| fs::remove_file(all.note(admitted.veth)))?;
    // It may never have been made, or hold somebody else's files.
    let _ = fs::remove_dir(&all.folder);
    Ok(())
}
