//! Slices that the real controller manager makes, while pods drain one by one.

use anyhow::{Result, ensure};
use serde_json::Value;
use tidegate_lab::{Xdp, eventually, output_of};
use tidegate_scenarios::Twins;

use super::random::requests;
use super::{health, traffic};

const WEB: &str = "
pods:
  client: {node: a}
  web-a: {node: a, labels: {app: web}}
  web-b: {node: b, labels: {app: web}}
  starting: {node: a, labels: {app: web}, unready: true}
services:
  local: {type: LoadBalancer, spec: {selector: {app: web}, externalTrafficPolicy: Local}}
  zonal: {type: NodePort, spec: {selector: {app: web}, trafficDistribution: PreferSameZone}}
  near: {spec: {selector: {app: web}, trafficDistribution: PreferSameNode}}
";
const PLACES: [&str; 7] =
    ["local", "local@lb", "local@node-b", "zonal", "zonal@node-a", "zonal@node-b", "near"];

#[test]
fn real_slices_are_read_alike() -> Result<()> {
    let mut twins = Twins::new(Xdp::Native)?;
    twins.lab.api()?.start_slice_controller()?;
    twins.play(WEB)?;
    compare(
        &mut twins,
        0,
        &["client -> local:80 = web-a web-b", "client -> zonal:80 = web-a", "web-b -> near:80 = web-b"],
    )?;

    terminate(&mut twins, "web-a")?;
    compare(&mut twins, 1, &["client -> near:80 = web-b", "outside -> local@lb:80 = web-a from outside"])?;

    terminate(&mut twins, "web-b")?;
    compare(&mut twins, 2, &["client -> zonal:80 = web-a web-b"])
}

/// With no kubelet to end it, the pod stays terminating.
fn terminate(twins: &mut Twins, pod: &str) -> Result<()> {
    output_of(twins.lab.api()?.kubectl().args(["delete", "pod", pod, "--wait=false"])).map(drop)
}

fn compare(twins: &mut Twins, terminating: usize, expected: &[&str]) -> Result<()> {
    eventually(|| slices_show(twins, terminating))?;
    // kube-proxy updates health check ports after its rules are in force, but before its next sync.
    twins.settle()?;
    twins.settle()?;
    twins.lab.expect(expected)?;
    let clients = ["client", "web-a", "web-b", "outside", "node-a"];
    traffic::compare(twins, &requests(twins, &PLACES.map(String::from), &clients)?)?;
    health::compare_service(twins, "local")
}

fn slices_show(twins: &mut Twins, terminating: usize) -> Result<()> {
    let theirs = "--selector=endpointslice.kubernetes.io/managed-by=endpointslice-controller.k8s.io";
    let list =
        output_of(twins.lab.api()?.kubectl().args(["get", "endpointslices", theirs, "--output=json"]))?;
    let slices: Value = serde_json::from_str(&list)?;
    let slices = slices["items"].as_array().into_iter().flatten();
    let endpoints: Vec<_> = slices.filter_map(|slice| slice["endpoints"].as_array()).flatten().collect();
    let draining = endpoints.iter().filter(|endpoint| endpoint["conditions"]["terminating"] == true);
    // Three Services in two families.
    ensure!((endpoints.len(), draining.count()) == (6 * 3, 6 * terminating), "the slices lag: {list}");
    Ok(())
}
