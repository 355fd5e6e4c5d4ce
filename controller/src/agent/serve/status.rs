//! The answer to `status`.

use tidegate_api::status::{ApiStatus, InterfaceStatus, MapStatus, Report, Status};
use tidegate_core::MapId;
use tidegate_datapath::attach::Attached;
use tidegate_datapath::bpf::Standing;
use tidegate_datapath::host::{Role, Sides};

use crate::agent::sync::Syncer;
use crate::path;

pub fn answer(syncer: &Syncer) -> Report {
    let (attacher, topology) = (syncer.devices.attacher(), syncer.devices.topology());
    let uplinks =
        topology.devices.iter().filter(|(_, it)| it.role == Role::Uplink && it.sides != Sides::Egress);
    let paths = uplinks.filter_map(|(&index, _)| {
        let attached = attacher.get(index).filter(|attached| attached.has_tc())?;
        let has_xdp = |nic| attacher.get(nic).is_some_and(Attached::has_xdp);
        let mut path = path::of(topology, index, has_xdp, &topology.xdp_targets);
        path.notes.extend(attached.kept_xdp().cloned());
        Some(path)
    });
    Report { status: summary(syncer), paths: paths.collect(), unenforced: syncer.unenforced_pods() }
}

fn summary(syncer: &Syncer) -> Status {
    let Syncer { options, index, devices, writer, .. } = syncer;
    let (engine, last_report) = (index.engine(), writer.last_report());
    let (attacher, topology) = (devices.attacher(), devices.topology());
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
        listed: index.has_listed(),
        ready: syncer.shared.health.is_ready(),
        objects: objects.into_iter().map(|(kind, count)| (kind.into(), count)).collect(),
        interfaces: interfaces.collect(),
        maps: maps.into(),
        problems: syncer.shared.problems.list(),
    }
}
