//! A node with a quiet namespace, whose changes are timed.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, SERVICES};
use tidegate_lab::{Agent, Cluster, Pod, Source, Transport, Xdp, eventually, tidegate_binary};

use super::server::Server;
use super::switch::Switch;
use crate::objects::Service;

/// They have no endpoints.
pub const OTHER_SERVICES: u32 = 2000;
/// A namespace with one pod on the node.
pub const GREEDY: &str = "greedy";

pub struct Scene {
    pub switches: [Switch; 2],
    pub agent: Agent,
    pub server: Server,
    _pods: [Pod; 5],
    _cluster: Cluster,
}

impl Scene {
    pub fn new() -> Result<Self> {
        let cluster = Cluster::new(Xdp::Off)?;
        let server = Server::start(&cluster.node(Node::A).netns)?;
        let add_pod = |name, number| cluster.add_pod(name, Node::A, Node::A.pods().host(number));
        let pods = [
            add_pod("client", 10)?,
            add_pod("one", 11)?,
            add_pod("two", 12)?,
            add_pod("guarded", 13)?,
            add_pod(GREEDY, 14)?,
        ];
        let [client, one, two, guarded, _] = &pods;
        let agent = start_agent(&cluster, &server)?;

        for pod in &pods {
            let spec = json!({"nodeName": Node::A.name(), "containers": [{"name": "web", "image": "web"}]});
            let mut object = quiet("v1", "Pod", &pod.name, json!({"app": pod.name}));
            if pod.name == GREEDY {
                object["metadata"]["namespace"] = GREEDY.into();
            }
            (object["spec"], object["status"]) =
                (spec, json!({"phase": "Running", "podIPs": [{"ip": pod.address}]}));
            server.send(&object)?;
        }
        let (mut service, cluster_ip) = (quiet("v1", "Service", "web", json!({})), SERVICES.host(10));
        service["spec"] = json!({"clusterIP": cluster_ip, "ports": [{"port": 80, "protocol": "UDP"}]});
        server.send(&service)?;
        server.send(&slice(one.address))?;
        Service::first(OTHER_SERVICES).try_for_each(|service| server.send(&service.objects()[0]))?;
        eventually(|| {
            ensure!(
                agent.metrics()?.sum(r#"tidegate_map_entries{map="frontends"}"#)? > OTHER_SERVICES.into()
            );
            Ok(())
        })?;

        let flow = |address: Ipv4Addr| client.open(Transport::Udp, None, (address, 80).into());
        let switches = [
            Switch {
                name: "replace an endpoint",
                flow: flow(cluster_ip)?,
                versions: [(slice(one.address), Some("one")), (slice(two.address), Some("two"))],
            },
            Switch {
                name: "revoke a permission",
                flow: flow(guarded.address)?,
                versions: [(policy("client"), Some("guarded")), (policy("nobody"), None)],
            },
        ];
        Ok(Self { switches, agent, server, _pods: pods, _cluster: cluster })
    }
}

fn start_agent(cluster: &Cluster, server: &Server) -> Result<Agent> {
    let path = cluster.folder().join("kubeconfig");
    let kubeconfig = json!({
        "clusters": [{"name": "bench", "cluster": {"server": format!("http://{}", server.address)}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench"}}],
        "current-context": "bench",
    });
    fs::write(&path, kubeconfig.to_string())?;
    let mut agent = Agent::new(cluster, Node::A, &tidegate_binary()?, Source::Kubeconfig(path));
    // A refusal shows a revocation at once, where silence would have to be waited out.
    agent.flags = vec!["--policy-reject".into(), "--api-timeout=300".into()];
    agent.start()?;
    agent.wait_ready()?;
    Ok(agent)
}

fn quiet(version: &str, kind: &str, name: &str, labels: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": "quiet", "name": name, "labels": labels}})
}

fn slice(backend: Ipv4Addr) -> Value {
    let mut slice =
        quiet("discovery.k8s.io/v1", "EndpointSlice", "web", json!({"kubernetes.io/service-name": "web"}));
    slice["addressType"] = json!("IPv4");
    slice["ports"] = json!([{"name": "", "port": 80, "protocol": "UDP"}]);
    slice["endpoints"] = json!([{"addresses": [backend]}]);
    slice
}

/// It also admits half of the churning pods, so that their changes reach the maps.
fn policy(admitted: &str) -> Value {
    let pods = |key: &str, value: &str| json!({"matchLabels": {key: value}});
    let from = json!([{"podSelector": pods("app", admitted)}, {"namespaceSelector": {}, "podSelector": pods("side", "0")}]);
    let mut policy = quiet("networking.k8s.io/v1", "NetworkPolicy", "guard", json!({}));
    policy["spec"] = json!({"podSelector": pods("app", "guarded"), "policyTypes": ["Ingress"], "ingress": [{"from": from}]});
    policy
}
