//! `explain` on manifests, where a node masquerades the client, and for workloads that only their pods name.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

/// `web-N` runs on `node-N`, and admits the outside range, `node-1` and the pod `client`.
fn cluster(nodes: u8, spec: &str) -> String {
    let mut objects = vec![format!(
        "{{apiVersion: v1, kind: Service, metadata: {{name: front}}, status: {{loadBalancer: {{ingress: [{{ip: 203.0.113.1}}]}}}},
          spec: {{type: LoadBalancer, selector: {{app: web}}, ports: [{{port: 80, nodePort: 30080}}], {spec}}}}}"
    )];
    objects.push(
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: web},
          spec: {podSelector: {matchLabels: {app: web}}, ingress: [{from: [{ipBlock: {cidr: 198.51.100.0/24}},
            {ipBlock: {cidr: 192.0.2.1/32}}, {podSelector: {matchLabels: {app: client}}}]}]}}"
            .into(),
    );
    for (name, app, node) in [("web-1", "web", 1), ("web-2", "web", 2), ("client", "client", 2)] {
        objects.push(format!(
            "{{apiVersion: v1, kind: Pod, spec: {{nodeName: node-{node}}}, metadata: {{name: {name},
              labels: {{app: {app}, pod-template-hash: 5d9c}},
              ownerReferences: [{{kind: ReplicaSet, name: the-{app}-5d9c, controller: true}}]}}}}"
        ));
    }
    objects.extend((1..=nodes).map(|number| {
        format!(
            "{{apiVersion: v1, kind: Node, metadata: {{name: node-{number}}},
              status: {{addresses: [{{type: InternalIP, address: 192.0.2.{number}}}]}}}}"
        )
    }));
    objects.join("\n---\n")
}

fn explain(manifests: &str, question: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("all.yaml"), manifests).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
    command.args(["explain", "--manifests"]).arg(folder.path()).args(question.split(' '));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Each way as `BACKEND VIA MASQUERADED_AS VERDICT`.
fn ways(manifests: &str, question: &str) -> Vec<String> {
    let answer: Value = serde_json::from_str(&explain(manifests, &format!("{question} -o json"))).unwrap();
    let way = |it: &Value| {
        let fields = [&it["destination"]["pod"], &it["via"], &it["masqueraded_as"], &it["verdict"]];
        fields.map(|field| field.as_str().unwrap_or("-")).join(" ").replace("default/", "")
    };
    let ways = Vec::from_iter(answer["connections"].as_array().unwrap().iter().map(way));
    let is_allowed = !ways.is_empty() && ways.iter().all(|way| way.ends_with("allow"));
    assert_eq!(answer["verdict"], json!(if is_allowed { "allow" } else { "deny" }));
    ways
}

#[test]
fn a_backend_on_another_node_sees_the_node_that_took_the_connection() {
    let manifests = cluster(2, "");
    let question = "--from 198.51.100.7 --to 192.0.2.2 --port 30080";
    assert_eq!(ways(&manifests, question), ["web-2 node-2 - allow", "web-1 node-2 192.0.2.2 deny"]);
    let text = explain(&manifests, question);
    assert!(text.contains("default/web-1 (from 192.0.2.2 via node-2)") && text.contains("a guess"), "{text}");
}

#[test]
fn where_any_node_may_take_it_every_way_must_be_allowed() {
    let manifests = cluster(2, "clusterIP: 10.96.0.9, externalIPs: [203.0.113.2]");
    for address in ["203.0.113.1", "203.0.113.2", "10.96.0.9"] {
        let question = format!("--from 198.51.100.7 --to {address} --port 80");
        assert_eq!(
            ways(&manifests, &question),
            [
                "web-2 node-2 - allow",
                "web-2 node-1 192.0.2.1 allow",
                "web-1 node-1 - allow",
                "web-1 node-2 192.0.2.2 deny"
            ]
        );
        assert!(explain(&manifests, &question).contains("by way of node-2."));
    }
}

#[test]
fn a_large_cluster_shows_a_few_ways_of_each_kind() {
    let (manifests, question) = (cluster(200, ""), "--from 198.51.100.7 --to 203.0.113.1 --port 80");
    assert_eq!(ways(&manifests, question).len(), 9);
    assert!(explain(&manifests, question).contains("391 more ways in are left out"));
}

#[test]
fn a_node_without_an_address_gets_a_made_up_one() {
    let text = explain(&cluster(0, ""), "--from 198.51.100.7 --to 203.0.113.1 --port 80");
    assert!(text.starts_with("deny") && text.contains("Its address below is made up"), "{text}");
}

#[test]
fn a_local_policy_leaves_the_nodes_own_backends_and_the_clients_address() {
    let manifests = cluster(3, "externalTrafficPolicy: Local");
    let to = |target| ways(&manifests, &format!("--from 198.51.100.7 --to {target}"));
    assert_eq!(to("192.0.2.2 --port 30080"), ["web-2 node-2 - allow"]);
    assert_eq!(to("192.0.2.3 --port 30080"), [""; 0]);
    assert_eq!(to("203.0.113.1 --port 80"), ["web-2 node-2 - allow", "web-1 node-1 - allow"]);
}

#[test]
fn masquerade_all_hides_a_pod_from_other_nodes() {
    let (manifests, question) = (cluster(2, ""), "--from default/client --to default/front --port 80");
    assert_eq!(ways(&manifests, question), ["web-2 node-2 - allow", "web-1 node-2 - allow"]);
    assert_eq!(
        ways(&manifests, &format!("{question} --masquerade-all")),
        ["web-2 node-2 - allow", "web-1 node-2 192.0.2.2 deny"]
    );
}

#[test]
fn egress_to_another_nodes_node_port_is_judged_before_translation() {
    let only_to_pods = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: client},
      spec: {podSelector: {matchLabels: {app: client}}, policyTypes: [Egress], egress: [{to: [{podSelector: {}}]}]}}";
    let manifests = format!("{}\n---\n{only_to_pods}", cluster(2, ""));
    let egress = |node| {
        let question = format!("--from default/client --to {node} --port 30080 -o json");
        let way =
            serde_json::from_str::<Value>(&explain(&manifests, &question)).unwrap()["connections"][0].take();
        json!([way["node_port"], way["egress"]["verdict"]])
    };
    assert_eq!(egress("192.0.2.2"), json!([null, "allow"]));
    assert_eq!(egress("192.0.2.1"), json!(["192.0.2.1:30080", "deny"]));
}

#[test]
fn a_pod_stands_for_its_owner() {
    for (to, note) in [
        ("the-web", "Pod default/web-1 stands for the Deployment default/the-web."),
        ("deploy/the-web --node-name node-2", "Pod default/web-2 stands for the Deployment default/the-web."),
        ("rs/the-web-5d9c", "Pod default/web-1 stands for the ReplicaSet default/the-web-5d9c."),
    ] {
        let text =
            explain(&cluster(2, ""), &format!("--from default/the-client --port 80 --to default/{to}"));
        assert!(text.starts_with("allow") && text.contains(note), "{text}");
    }
}

#[test]
fn under_direct_server_return_every_backend_sees_an_outside_client() {
    let manifests =
        cluster(2, "").replace("{name: front}", "{name: front, annotations: {tidegate.io/forwarding: dsr}}");
    let question = "--from 198.51.100.7 --to 192.0.2.2 --port 30080";
    let ways = ways(&manifests, question);
    assert!(ways.len() == 2 && ways.iter().all(|way| way.ends_with("- allow")), "{ways:?}");
    assert!(explain(&manifests, question).contains("direct server return"));
}
