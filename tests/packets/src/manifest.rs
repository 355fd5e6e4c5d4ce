//! Dual-stack objects for the rig.

use serde_json::{Value, json};
use tidegate_common::Family;
use tidegate_lab::objects::{self, Edit, Port, app, endpoint, manifest};

use crate::{CLIENT, Host, REMOTE, SERVER, SERVICE};

pub const PORT: u16 = 80;
pub const NODE_PORT: u16 = 30080;
pub const TARGET_PORT: u16 = 8080;

/// `client`, `server` and `remote`, each with its name as the label `app`.
pub fn pods() -> String {
    let pod = |(name, host): (&str, Host)| objects::pod(name, host.ips()).label("app", name);
    manifest([("client", CLIENT), ("server", SERVER), ("remote", REMOTE)].map(pod))
}

/// A NodePort Service at [`SERVICE`] for all three protocols. `spec` adds fields, each with a comma after it.
pub fn service(spec: &str, backends: &[Host]) -> String {
    edited_service(spec, backends, |service| service)
}

/// The same, after a change to the Service's object.
pub fn edited_service(spec: &str, backends: &[Host], edit: impl FnOnce(Value) -> Value) -> String {
    let ports = Port::tcp(PORT).to(TARGET_PORT).node_port(NODE_PORT).in_each(["TCP", "UDP", "SCTP"]);
    let mut service = objects::service("web", SERVICE.ips(), &ports);
    for (field, value) in fields(spec).as_object().into_iter().flatten() {
        service["spec"][field] = value.clone();
    }
    let slice = |family| {
        let node = |host| if [CLIENT, SERVER].contains(host) { "here" } else { "there" };
        let endpoints = backends.iter().map(|host| endpoint(host.ip(family), Some(node(host))));
        objects::slice("web", family, &ports, endpoints)
    };
    manifest([edit(service), slice(Family::V4), slice(Family::V6)])
}

/// A policy for one pod. `spec` holds `policyTypes` and the rules.
pub fn policy(pod: &str, spec: &str) -> String {
    manifest([objects::policy(pod, fields(spec).with("podSelector", app(pod)))])
}

/// Audits the one policy in `yaml`.
pub fn audited(yaml: &str) -> String {
    let policy: Value = serde_saphyr::from_str(yaml).expect("it is one policy");
    let name = format!("audited-{}", policy["metadata"]["name"].as_str().expect("it has a name"));
    manifest([policy.with("metadata.name", name).annotation("tidegate.io/audit", "true")])
}

/// An Admin-tier policy for one pod. `rules` holds `ingress` or `egress`.
pub fn admin_policy(pod: &str, rules: &str) -> String {
    let subject = json!({"pods": {"namespaceSelector": {}, "podSelector": app(pod)}});
    manifest([json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha1", "kind": "AdminNetworkPolicy", "metadata": {"name": pod},
        "spec": fields(rules).with("priority", 1).with("subject", subject),
    })])
}

/// The inside of a YAML flow mapping.
fn fields(yaml: &str) -> Value {
    serde_saphyr::from_str(&format!("{{{yaml}}}")).unwrap_or_else(|error| panic!("{yaml}: {error}"))
}

pub fn deny_all(pod: &str) -> String {
    policy(pod, "policyTypes: [Ingress, Egress]")
}
