//! Protobuf and JSON from one real server give the same changes and problems.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use tidegate::source::cluster::{ApiOptions, Servers, follow_kinds};
use tidegate::source::{Kind, Update};
use tidegate_lab::objects::Edit;
use tidegate_lab::{ApiServer, Cluster, Daemon, Xdp};
use tokio::sync::mpsc;

const PROXY_PORT: u16 = 8001;
const PROTOBUF: &str = "vnd.kubernetes.protobuf";
/// No server offers it, and it is as long as [`PROTOBUF`].
const UNHEARD_OF: &str = "vnd.kubernetes.unheard0";
const KINDS: [Kind; 6] =
    [Kind::Namespace, Kind::Node, Kind::PeerNode, Kind::Pod, Kind::EndpointSlice, Kind::Service];

/// Each field that is read has a value that is not its default, and one that is.
const OBJECTS: &str = r#"
- {apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: blue, empty: ""}}}
- apiVersion: v1
  kind: Node
  metadata: {name: here, labels: {topology.kubernetes.io/zone: north}}
  spec:
    podCIDR: 10.1.0.0/24
    podCIDRs: [10.1.0.0/24, "fd01::/64"]
    taints: [{key: other, effect: NoSchedule}, {key: ToBeDeletedByClusterAutoscaler, effect: NoSchedule}]
  status: {addresses: [{type: ExternalIP, address: 203.0.113.1}, {type: InternalIP, address: 192.0.2.1}]}
- apiVersion: v1
  kind: Pod
  metadata:
    name: full
    namespace: shop
    labels: {app: web, pod-template-hash: 5d9c}
    annotations: {note: "é\n"}
    ownerReferences:
    - {apiVersion: v1, kind: ConfigMap, name: other, uid: a, controller: false}
    - {apiVersion: apps/v1, kind: ReplicaSet, name: web-5d9c, uid: b, controller: true}
  spec:
    nodeName: here
    containers: [{name: a, image: a, ports: [{name: dns, containerPort: 53, protocol: UDP}, {containerPort: 1}]}]
    initContainers:
    - {name: b, image: b, restartPolicy: Always, ports: [{name: sidecar, containerPort: 15001}]}
    - {name: c, image: c, ports: [{name: once, containerPort: 9}]}
  status: {phase: Running, podIP: 10.1.0.2, podIPs: [{ip: 10.1.0.2}, {ip: "fd01::2"}], hostIP: 192.0.2.1}
- apiVersion: v1
  kind: Pod
  metadata: {name: starting, namespace: shop, annotations: {kubernetes.io/egress-bandwidth: 1M}}
  spec: {nodeName: here, containers: [{name: a, image: a}]}
- apiVersion: v1
  kind: Pod
  metadata: {name: on-the-host, namespace: shop}
  spec: {nodeName: here, hostNetwork: true, containers: [{name: a, image: a}]}
- apiVersion: v1
  kind: Service
  metadata: {name: full, namespace: shop, annotations: {tidegate.io/algorithm: maglev, tidegate.io/forwarding: dsr}}
  spec:
    type: LoadBalancer
    ipFamilyPolicy: RequireDualStack
    ipFamilies: [IPv6, IPv4]
    externalIPs: [203.0.113.7, 203.0.113.8]
    loadBalancerSourceRanges: [198.51.100.0/24]
    internalTrafficPolicy: Local
    externalTrafficPolicy: Local
    healthCheckNodePort: 30999
    sessionAffinity: ClientIP
    sessionAffinityConfig: {clientIP: {timeoutSeconds: 300}}
    ports: [{name: a, port: 80, nodePort: 30080}, {name: b, port: 53, protocol: SCTP}]
  status: {loadBalancer: {ingress: [{ip: 203.0.113.9}, {ip: 203.0.113.10, ipMode: Proxy}, {hostname: a.example}]}}
- apiVersion: v1
  kind: Service
  metadata: {name: misspelt, namespace: shop, annotations: {tidegate.io/algorithm: fastest}}
  spec: {ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata:
    name: full
    namespace: shop
    labels: {kubernetes.io/service-name: full}
    annotations: {endpoints.kubernetes.io/last-change-trigger-time: "2025-01-31T12:00:00Z"}
  addressType: IPv6
  ports: [{name: a, port: 8080}, {name: b, port: 53, protocol: UDP}, {name: c}, {name: d, port: -1}]
  endpoints:
  - {addresses: ["fd01::2", "fd01::9"], nodeName: here, hints: {forZones: [{name: north}], forNodes: [{name: here}]}}
  - {addresses: ["fd01::3"], conditions: {ready: false, serving: true, terminating: true}}
  - {addresses: ["fd01::4"], conditions: {ready: true, serving: false}, hints: {}}
"#;

/// Follows the server through a relay that names `media_type` in the place of protobuf.
struct Follower {
    updates: mpsc::Receiver<Update>,
    answers: Arc<Mutex<String>>,
}

impl Follower {
    async fn start(api: &ApiServer, media_type: &'static str) -> Result<Self> {
        let (listener, answers) =
            (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, Arc::<Mutex<String>>::default());
        let (url, netns, seen) =
            (format!("http://{}", listener.local_addr()?), api.netns.clone(), answers.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = netns.run(|| TcpStream::connect((Ipv4Addr::LOCALHOST, PROXY_PORT))).unwrap();
                pour(&client, &server, move |bytes| {
                    String::from_utf8_lossy(bytes).replace(PROTOBUF, media_type).into()
                });
                let seen = seen.clone();
                pour(&server, &client, move |bytes| {
                    seen.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
                    bytes.into()
                });
            }
        });
        let servers =
            Servers::new(None, Some(&url), &ApiOptions { api_timeout: 50, api_tls_name: None }).await?;
        servers.follow_all_nodes();
        let (sender, updates) = mpsc::channel(1000);
        let kinds = Vec::from_iter(KINDS.into_iter().filter(|kind| *kind != Kind::PeerNode));
        tokio::spawn(async move { follow_kinds(servers, "here".into(), &kinds, sender).await });
        Ok(Self { updates, answers })
    }

    /// The sorted changes and problems, up to the point where each of `awaited` has come.
    async fn until(&mut self, awaited: &[&str]) -> Result<Vec<String>> {
        let mut found = Vec::<String>::new();
        while !awaited.iter().all(|text| found.iter().any(|it| it.contains(text))) {
            let update = tokio::time::timeout(Duration::from_secs(60), self.updates.recv()).await;
            match update.ok().flatten().with_context(|| format!("{awaited:?} are not all in {found:#?}"))? {
                Update::Changes(events) => found.extend(events.iter().map(|event| format!("{event:?}"))),
                other => found.push(format!("{other:?}")),
            }
        }
        found.retain(|it| !it.contains("default") && !it.contains("kube-"));
        found.sort();
        Ok(found)
    }

    fn has_had_json(&self, kind: Kind) -> bool {
        self.answers.lock().unwrap().contains(&format!(r#""kind":"{}"#, kind.name()))
    }
}

fn pour(from: &TcpStream, to: &TcpStream, change: impl Fn(&[u8]) -> Vec<u8> + Send + 'static) {
    let (mut from, mut to, mut buffer) = (from.try_clone().unwrap(), to.try_clone().unwrap(), [0; 1 << 14]);
    thread::spawn(move || {
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && to.write_all(&change(&buffer[..length])).is_ok()
        {}
    });
}

#[test]
fn protobuf_and_json_give_the_same_objects() -> Result<()> {
    let cluster = Cluster::new(Xdp::Off)?;
    let mut api = ApiServer::new(&cluster)?;
    api.start()?;
    let mut proxy = api.kubectl();
    proxy.args(["proxy", &format!("--port={PROXY_PORT}")]);
    let mut proxy = Daemon::start(proxy, &cluster.folder().join("plain.log"))?;
    proxy.wait_until(|| {
        Ok(api.netns.run(|| TcpStream::connect((Ipv4Addr::LOCALHOST, PROXY_PORT)).map(drop))?)
    })?;
    let objects: Vec<Value> = serde_saphyr::from_str(OBJECTS)?;
    api.apply(&objects)?;

    let compare = async {
        let [mut protobuf, mut json] =
            [Follower::start(&api, PROTOBUF).await?, Follower::start(&api, UNHEARD_OF).await?];
        let mut expect_the_same = async |awaited: &[&str]| {
            assert_eq!(protobuf.until(awaited).await?, json.until(awaited).await?);
            anyhow::Ok(())
        };
        expect_the_same(&["Listed", "PeerNode(", "fastest", "Deployment/web"]).await?;

        let [namespace, node, pod, .., service, _, slice] = &objects[..] else { unreachable!() };
        let relabelled = [namespace, node, service, slice].map(|it| it.clone().label("changed", "yes"));
        api.apply(&relabelled)?;
        api.begin_deleting(std::slice::from_ref(pod))?;
        api.delete(&[service.clone(), slice.clone()])?;
        let gone = |kind| format!(r#"{kind}(Name {{ namespace: "shop", name: "full" }}, None)"#);
        let [service, slice] = ["Service", "EndpointSlice"].map(gone);
        expect_the_same(&[
            "Namespace(\"shop",
            "Node(Some",
            "PeerNode(",
            "terminating: true, labels",
            &service,
            &slice,
        ])
        .await?;

        for kind in KINDS {
            assert!(json.has_had_json(kind) && !protobuf.has_had_json(kind), "{kind:?}");
        }
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    api.netns.run(|| runtime.block_on(compare))
}
