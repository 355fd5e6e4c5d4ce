//! Dual-stack objects for the rig.

use tidegate_common::Family::{V4, V6};

use crate::{CLIENT, Host, REMOTE, SERVER, SERVICE};

pub const PORT: u16 = 80;
pub const NODE_PORT: u16 = 30080;
pub const TARGET_PORT: u16 = 8080;

/// `client`, `server` and `remote`, each with its name as the label `app`.
pub fn pods() -> String {
    let pod = |(name, host): (&str, Host)| {
        let (v4, v6) = (host.ip(V4), host.ip(V6));
        format!(
            "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, labels: {{app: {name}}}}}, \
             status: {{podIPs: [{{ip: '{v4}'}}, {{ip: '{v6}'}}]}}}}\n"
        )
    };
    [("client", CLIENT), ("server", SERVER), ("remote", REMOTE)].map(pod).concat()
}

/// A NodePort Service at [`SERVICE`] for all three protocols. `spec` adds fields, each with a comma after it.
pub fn service(spec: &str, backends: &[Host]) -> String {
    let ports = |fields: String| {
        ["TCP", "UDP", "SCTP"]
            .map(|protocol| format!("{{name: {}, protocol: {protocol}, {fields}}}", protocol.to_lowercase()))
            .join(", ")
    };
    let mut yaml = format!(
        "---\n{{apiVersion: v1, kind: Service, metadata: {{name: web}}, spec: {{{spec} type: NodePort, \
         clusterIPs: ['{}', '{}'], ports: [{}]}}}}\n",
        SERVICE.ip(V4),
        SERVICE.ip(V6),
        ports(format!("port: {PORT}, nodePort: {NODE_PORT}")),
    );
    for (family, name) in [(V4, "IPv4"), (V6, "IPv6")] {
        let endpoint = |host: &Host| {
            let node = if [CLIENT, SERVER].contains(host) { "here" } else { "there" };
            format!("{{addresses: ['{}'], nodeName: {node}}}", host.ip(family))
        };
        yaml += &format!(
            "---\n{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: {name}, metadata: {{name: web-{}, \
             labels: {{kubernetes.io/service-name: web}}}}, ports: [{}], endpoints: [{}]}}\n",
            name.to_lowercase(),
            ports(format!("port: {TARGET_PORT}")),
            backends.iter().map(endpoint).collect::<Vec<_>>().join(", "),
        );
    }
    yaml
}

/// A policy for one pod. `spec` holds `policyTypes` and the rules.
pub fn policy(pod: &str, spec: &str) -> String {
    format!(
        "---\n{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: {pod}}}, \
         spec: {{podSelector: {{matchLabels: {{app: {pod}}}}}, {spec}}}}}\n"
    )
}

/// Audits the one policy in `yaml`.
pub fn audited(yaml: &str) -> String {
    yaml.replacen(
        "metadata: {name: ",
        "metadata: {annotations: {tidegate.io/audit: 'true'}, name: audited-",
        1,
    )
}

/// An Admin-tier policy for one pod. `rules` holds `ingress` or `egress`.
pub fn admin_policy(pod: &str, rules: &str) -> String {
    format!(
        "---\n{{apiVersion: policy.networking.k8s.io/v1alpha1, kind: AdminNetworkPolicy, metadata: {{name: {pod}}}, \
         spec: {{priority: 1, subject: {{pods: {{namespaceSelector: {{}}, podSelector: {{matchLabels: {{app: {pod}}}}}}}}}, \
         {rules}}}}}\n"
    )
}

pub fn deny_all(pod: &str) -> String {
    policy(pod, "policyTypes: [Ingress, Egress]")
}
