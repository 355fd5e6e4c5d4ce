//! A node with a quiet namespace, whose changes are timed.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, SERVICES};
use tidegate_lab::objects::{self, Edit, Port, endpoint};
use tidegate_lab::{Agent, Cluster, Family, Pod, Source, Transport, Xdp, eventually, tidegate_binary};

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
            let name = format!("{}/{}", if pod.name == GREEDY { GREEDY } else { "quiet" }, pod.name);
            server
                .send(&objects::pod(&name, [pod.address]).label("app", &pod.name).on_node(Node::A.name()))?;
        }
        let cluster_ip = SERVICES.host(10);
        server.send(&objects::service("quiet/web", [cluster_ip], &[Port::udp(80)]))?;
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

fn slice(backend: Ipv4Addr) -> Value {
    objects::slice("quiet/web", Family::V4, &[Port::udp(80)], [endpoint(backend, None)])
}

/// It also admits half of the churning pods, so that their changes reach the maps.
fn policy(admitted: &str) -> Value {
    let pods = |key: &str, value: &str| json!({"matchLabels": {key: value}});
    let from = json!([{"podSelector": pods("app", admitted)}, {"namespaceSelector": {}, "podSelector": pods("side", "0")}]);
    let spec = json!({"podSelector": pods("app", "guarded"), "policyTypes": ["Ingress"], "ingress": [{"from": from}]});
    objects::policy("quiet/guard", spec)
}
