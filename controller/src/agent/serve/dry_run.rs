//! Runs a question's first packet through the loaded programs.

use std::net::SocketAddr;

use anyhow::Result;
use tidegate_api::answer::{self, KernelCheck};
use tidegate_core::model::Direction;
use tidegate_datapath::bpf::DryRun;
use tidegate_datapath::host::Role;
use tidegate_explain::Route;
use tidegate_explain::dry_run::compare;

use crate::agent::devices::Devices;
use crate::agent::enforcement::NO_VETH;
use crate::agent::sync::Syncer;

/// How many of the ways to one server are run. A cluster may have thousands of nodes.
const MOST_WAYS: usize = 4;

/// Runs it at the client's veth and at each server's, as far as they are on this node.
pub fn check(syncer: &mut Syncer, route: &Route) -> Result<KernelCheck> {
    let (engine, devices) = (syncer.index.engine(), &mut syncer.devices);
    // A packet for the pod's own address never reaches its veth, and a dry run cannot show the hook that one came back.
    let client = (route.source.address != route.destination).then_some(None);
    let ways = route.targets.iter().flat_map(|it| route.ways(it).take(MOST_WAYS).map(move |way| (it, way)));
    let arrivals = ways.filter(|(target, way)| target.host.address != way.client.address);

    let (mut runs, mut is_whole) = (unhooked_frontends(devices, route), true);
    for arrival in client.into_iter().chain(arrivals.map(Some)) {
        let (host, source, destination, direction) = match &arrival {
            None => (&route.source, &route.source, (route.destination, route.port), Direction::Egress),
            Some((it, way)) => (&it.host, &way.client, (it.host.address, it.port), Direction::Ingress),
        };
        let Some(pod) = &host.pod else { continue };
        let Some(veth) = engine.veth_of(pod) else {
            let Some(local) = engine.pod(pod).filter(|it| it.uid.is_some()) else { continue };
            is_whole = false;
            if engine.is_selected(pod, local) || direction == Direction::Egress && route.service.is_some() {
                runs.push(unhooked(direction.as_str(), pod.to_string(), NO_VETH.into()));
            }
            continue;
        };
        let from_node = arrival.as_ref().is_some_and(|(target, way)| route.is_from_node(target, way));
        let (source, destination, protocol) = (source.address, SocketAddr::from(destination), route.protocol);
        let packet = DryRun { veth, direction, source, destination, protocol, from_node };
        let seen = devices.programs().dry_run(&packet)?;
        let mut run = compare(engine, (route, arrival.as_ref()), pod, &packet, &seen);
        if let Some(fault) = devices.hook_fault(veth) {
            (run.agrees, run.kernel) = (false, fault);
        }
        runs.push(run);
    }
    let agrees = runs.iter().all(|run| run.agrees);
    Ok(KernelCheck { agrees: (!agrees || is_whole && !runs.is_empty()).then_some(agrees), runs })
}

/// For a client that is no pod, the DNAT happens at a device that is not known, so each candidate's hooks are checked.
fn unhooked_frontends(devices: &Devices, route: &Route) -> Vec<answer::DryRun> {
    let is_from_node = devices.topology().node_addresses.contains(&route.source.address);
    let is_needed = route.service.is_some() && route.source.pod.is_none();
    let ways_in = devices.topology().devices.iter().filter(|(_, device)| match device.role {
        Role::Pod => false,
        Role::Loopback => is_needed && is_from_node,
        Role::Uplink | Role::Tunnel => is_needed && !is_from_node,
    });
    let faults =
        ways_in.filter_map(|(&index, device)| Some((device.name.clone(), devices.hook_fault(index)?)));
    faults.map(|(device, fault)| unhooked("frontend", device, fault)).collect()
}

fn unhooked(direction: &str, at: String, fault: String) -> answer::DryRun {
    answer::DryRun {
        direction: direction.into(),
        pod: at,
        agrees: false,
        kernel: fault,
        model: "hooked".into(),
    }
}
