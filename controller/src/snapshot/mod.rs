//! Keeps the snapshot up to date. The sync loop hands over the objects that changed, and a thread does the rest.

pub mod file;
mod restore;
mod settings;
mod writer;

use std::mem;
use std::time::SystemTime;

use anyhow::Result;
pub use restore::{drop_doubtful_endpoints, read};
use tidegate_common::SubjectId;
use tidegate_core::Problems;
use tidegate_core::model::{EndpointSlice, Event, Name};
use tidegate_core::queue::Batch;
use tidegate_core::{MapId, SyncReport, Tables};
use tidegate_datapath::host::Topology;
use writer::Writer;

use crate::config::Options;
use crate::snapshot::file::{Header, LocalPod};

/// Lines are much smaller than objects, so the first lists go to the thread in parts of this size.
const PART: usize = 128;

#[derive(Default)]
struct Changes {
    objects: Batch,
    local_pods: Option<Vec<LocalPod>>,
    /// Until then the thread writes nothing, since it has only part of the cluster.
    has_synced: bool,
}

pub struct Recorder {
    /// The changes that are not in the maps yet.
    changes: Changes,
    pods_moved: bool,
    writer: Writer,
}

impl Recorder {
    /// Only for the holder of the writer's lock. The old file stays until the first sync.
    pub fn start(options: &Options, problems: Problems) -> Result<Self> {
        let header = Header {
            node: options.proxy.node_name.clone(),
            host_name: kernel_says("hostname").to_ascii_lowercase(),
            boot_id: boot_id(),
            settings: settings::save(options),
            ..Header::default()
        };
        let writer = Writer::start(options.folders.state_dir.clone(), header, problems)?;
        Ok(Self { changes: Changes::default(), pods_moved: true, writer })
    }

    pub fn note(&mut self, event: &Event) {
        match event {
            Event::Node(Some(_)) | Event::Service(..) => {}
            Event::EndpointSlice(name, slice) if !loses_api_server(name, slice.as_ref()) => {}
            Event::PodAddress(..) => return self.pods_moved = true,
            _ => return,
        }
        self.changes.objects.push(event.clone());
        if !self.changes.has_synced && self.changes.objects.len() >= PART {
            self.send();
        }
    }

    pub fn synced(&mut self, report: &SyncReport, topology: &Topology, tables: &Tables) {
        self.changes.has_synced = true;
        if mem::take(&mut self.pods_moved) || report.puts[MapId::PolicyPods] > 0 {
            self.changes.local_pods = Some(local_pods(topology, tables));
        }
        if !self.changes.objects.is_empty() || self.changes.local_pods.is_some() {
            self.send();
        }
    }

    fn send(&mut self) {
        let next = Changes { has_synced: self.changes.has_synced, ..Changes::default() };
        self.writer.send(mem::replace(&mut self.changes, next));
    }
}

/// The last API server to stop takes itself out of its slice, and comes back at the same address.
fn loses_api_server(name: &Name, slice: Option<&EndpointSlice>) -> bool {
    (name.namespace.as_str(), name.name.as_str()) == ("default", "kubernetes")
        && slice.is_some_and(|slice| slice.endpoints.is_empty())
}

fn local_pods(topology: &Topology, tables: &Tables) -> Vec<LocalPod> {
    let pods = topology.pod_addresses.iter().map(|(&address, index)| LocalPod {
        address,
        veth: topology.devices[index].name.clone(),
        index: index.id,
        guarded: tables.policy_pods.get(index).is_some_and(|pod| pod.after.ingress != SubjectId::NONE),
    });
    pods.collect()
}

fn kernel_says(name: &str) -> String {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default().trim().into()
}

fn boot_id() -> String {
    kernel_says("random/boot_id")
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests;
