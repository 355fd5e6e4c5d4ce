//! What the agent answers on its control socket. It is also the commands' JSON output.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use tidegate_core::{Engine, FrontendAddress, MapId};

use super::enforcement::{self, Unenforced};
use super::path::Path;
use super::sync::Syncer;
use tidegate_datapath::bpf::Standing;
use tidegate_datapath::host::{Role, Sides};
use tidegate_kube::cluster::Class;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub node: String,
    pub source: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_server: Option<ApiStatus>,
    /// Every resource has listed once.
    pub listed: bool,
    pub ready: bool,
    pub objects: BTreeMap<String, usize>,
    pub interfaces: Vec<InterfaceStatus>,
    pub maps: Vec<MapStatus>,
    pub problems: Vec<String>,
}

/// The whole answer to `status`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    pub status: Status,
    /// One for each uplink that takes packets in. An earlier agent sends none.
    #[serde(default)]
    pub paths: Vec<Path>,
    /// The local pods that a policy selects, and for which it is not in force.
    #[serde(default, rename = "unenforcedPods")]
    pub unenforced: BTreeSet<Unenforced>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiStatus {
    /// The one in use.
    pub address: String,
    pub staleness_seconds: f64,
    pub stale_resources: BTreeSet<String>,
    pub flow_control: BTreeSet<Class>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InterfaceStatus {
    pub name: String,
    pub role: Role,
    pub hooks: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub without_xdp: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MapStatus {
    pub name: String,
    pub entries: usize,
    pub last_sync_written: usize,
    pub last_sync_deleted: usize,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    pub service: String,
    pub kind: String,
    /// `0.0.0.0` or `::` for a NodePort.
    pub address: IpAddr,
    pub port: u16,
    pub protocol: String,
    pub backends: Vec<SocketAddr>,
    /// Those for pods, where they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub internal_backends: Option<Vec<SocketAddr>>,
    /// Whether Maglev balances outside clients.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub maglev: bool,
    /// Why the frontend is not served.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

pub(super) fn status(syncer: &Syncer) -> Report {
    let Syncer { attacher, topology, .. } = syncer;
    let uplinks =
        topology.devices.iter().filter(|(_, it)| it.role == Role::Uplink && it.sides != Sides::Egress);
    let paths = uplinks.filter_map(|(&index, _)| {
        let attached = attacher.get(index).filter(|attached| attached.has_tc())?;
        let mut path = Path::of(topology, index, attached.has_xdp(), &topology.xdp_targets);
        path.notes.extend(attached.kept_xdp().cloned());
        Some(path)
    });
    Report { status: summary(syncer), paths: paths.collect(), unenforced: enforcement::check(syncer) }
}

fn summary(syncer: &Syncer) -> Status {
    let Syncer { options, engine, attacher, topology, last_report, .. } = syncer;
    let counts = engine.counts();
    let objects = [
        ("services", counts.services),
        ("endpointSlices", counts.endpoint_slices),
        ("pods", counts.pods),
        ("localPods", counts.local_pods),
        ("namespaces", counts.namespaces),
        ("networkPolicies", counts.network_policies),
        ("clusterPolicies", counts.cluster_policies),
    ];
    let interfaces = topology.devices.iter().map(|(index, device)| {
        let attached = attacher.get(*index);
        let xdp = attached.filter(|attached| attached.has_xdp()).map(|_| "xdp");
        let is_there = || attacher.standing(*index, device).is_ok_and(|it| it > Standing::Absent);
        let tc =
            attached.filter(|it| it.has_tc() && (it.is_partial() || is_there())).map(|_| attacher.tc_kind());
        InterfaceStatus {
            name: device.name.clone(),
            role: device.role,
            hooks: xdp.into_iter().chain(tc).map(String::from).collect(),
            without_xdp: attached.and_then(|attached| attached.without_xdp().cloned()),
            pod: engine.pod_behind(*index).map(ToString::to_string),
        }
    });
    let maps = MapId::ALL.map(|map| MapStatus {
        name: map.name().into(),
        entries: engine.tables().len(map),
        last_sync_written: last_report.written[map],
        last_sync_deleted: last_report.deleted[map],
    });
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        node: options.proxy.node_name.clone(),
        source: options
            .manifests
            .as_ref()
            .map_or("API server".into(), |path| format!("manifests in {}", path.display())),
        api_server: syncer.shared.api.as_ref().map(|api| ApiStatus {
            address: api.address().into(),
            staleness_seconds: api.contact.staleness().as_secs_f64(),
            stale_resources: api.contact.stale_resources(),
            flow_control: api.contact.classes(),
        }),
        listed: syncer.has_listed,
        ready: syncer.shared.health.is_ready(),
        objects: objects.into_iter().map(|(kind, count)| (kind.into(), count)).collect(),
        interfaces: interfaces.collect(),
        maps: maps.into(),
        problems: syncer.shared.problems.list(),
    }
}

pub(super) fn services(engine: &Engine) -> Vec<Frontend> {
    let mut frontends = Vec::new();
    for service in engine.services() {
        let unserved = |frontend: &FrontendAddress, problem| Frontend {
            service: service.name.to_string(),
            kind: frontend.kind.as_str().into(),
            address: frontend.address,
            port: frontend.port,
            protocol: frontend.protocol.to_string(),
            backends: Vec::new(),
            internal_backends: None,
            maglev: false,
            problem,
        };
        frontends.extend(service.frontends.iter().map(|view| Frontend {
            backends: view.backends.clone(),
            maglev: view.maglev,
            internal_backends:
                (view.internal_backends != view.backends).then(|| view.internal_backends.clone()),
            ..unserved(&view.frontend, (!view.installed).then(|| "not written yet".into()))
        }));
        frontends.extend(
            service
                .lost
                .iter()
                .map(|lost| unserved(&lost.frontend, Some(format!("held by {}", lost.winner)))),
        );
    }
    frontends
}
