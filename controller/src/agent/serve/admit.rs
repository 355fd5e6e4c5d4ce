//! The agent's side of the gate: says when a starting pod's policy is in force.

use std::collections::BTreeSet;

use tidegate_api::sandbox::Sandbox;
use tidegate_common::InterfaceIndex;
use tidegate_datapath::bpf::Standing;
use tidegate_datapath::host::{Role, Topology};

use crate::agent::index::is_sandbox_of;
use crate::agent::sync::Syncer;
use crate::config::Duty;

/// Succeeds once the pod's policy is in force on its veth. Until then it says what is missing, and the
/// plugin asks again.
pub fn answer(
    Syncer { options, index, devices, writer, .. }: &mut Syncer,
    sandbox: &Sandbox,
) -> Result<(), String> {
    let name = sandbox.pod();
    if options.only == Some(Duty::Services) {
        return Ok(());
    }
    if !writer.has_synced() {
        return Err("the agent has not yet read the cluster".into());
    }
    match index.engine().pod(&name) {
        None => return Err("the agent has not seen this Pod on its node".into()),
        Some(pod) if !is_sandbox_of(sandbox, pod) => {
            return Err("the agent knows a Pod of this name with another UID".into());
        }
        Some(_) => {}
    }
    let veth = veth_of(sandbox, devices.topology())?;
    let admitted = index.admit(veth, sandbox);
    admitted.map_err(|error| format!("the agent cannot note the sandbox among its pins: {error}"))?;
    devices.review_deferred();
    let engine = index.engine();
    // Another program that runs first most often passes every packet on, and must not keep all pods from starting.
    let standing = devices.attacher().standing(veth, &devices.topology().devices[&veth]);
    let is_selected = engine.pod(&name).is_some_and(|pod| engine.is_selected(&name, pod));
    if devices.attacher().get(veth).is_none()
        || is_selected && !standing.is_ok_and(|it| it > Standing::Absent)
    {
        return Err("its veth cannot be hooked: see `tidegate status`".into());
    }
    if !engine.policy_is_settled() {
        return Err(writer
            .policy_failure()
            .map_or("its policy is being written".into(), ToString::to_string));
    }
    sandbox.addresses.iter().try_for_each(|&address| match engine.pod_at(address) {
        Some(rival) if *rival != name => Err(format!("{address} is still in the status of Pod {rival}")),
        _ => Ok(()),
    })?;
    match engine.pod_behind(veth) {
        Some(other) if *other != name => Err(format!("its veth still counts as that of Pod {other}")),
        _ => Ok(()),
    }
}

fn veth_of(sandbox: &Sandbox, topology: &Topology) -> Result<InterfaceIndex, String> {
    let behind = |address| {
        let veth = topology.pod_addresses.get(address).copied();
        veth.ok_or_else(|| format!("no veth of this node leads to {address}"))
    };
    let veths = sandbox.addresses.iter().map(behind).collect::<Result<BTreeSet<_>, _>>()?;
    let is_named = |veth| sandbox.interfaces.contains(&topology.devices[veth].name);
    let names_a_veth =
        topology.devices.iter().any(|(veth, device)| device.role == Role::Pod && is_named(veth));
    match veths.first() {
        Some(veth) if veths.len() == 1 && (is_named(veth) || !names_a_veth) => Ok(*veth),
        _ => Err("its addresses still lead to another pod's veth".into()),
    }
}
