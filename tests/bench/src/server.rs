//! A real API server, with a fast way to fill it and a client that starts no process.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::{Method, Request};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::{Value, json};
use tidegate_lab::objects::Edit;
use tidegate_lab::{ApiServer, Cluster, Metrics, eventually};
use tokio::runtime::{self, Runtime};

/// etcd's limit for a transaction.
const OBJECTS_IN_A_BATCH: usize = 128;
/// The server deletes an IPAddress that has had no Service for a minute.
const SERVICES_AT_A_TIME: usize = 2500;

pub struct Server {
    client: Client,
    runtime: Runtime,
    pub api: ApiServer,
}

impl Server {
    pub fn start(cluster: &Cluster) -> Result<Self> {
        let mut api = ApiServer::new(cluster)?;
        api.start()?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(async {
            let file = Kubeconfig::read_from(api.admin_kubeconfig())?;
            let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
            anyhow::Ok(Client::try_from(config)?)
        })?;
        Ok(Self { client, runtime, api })
    }

    /// Returns when the request was sent, and when the answer came.
    pub fn replace(&self, object: &Value) -> Result<[Instant; 2]> {
        let path = format!("{}/{}", collection(object), text(&object["metadata"]["name"]));
        Ok(self.request(Method::PUT, &path, object.to_string())?.1)
    }

    /// Those of all users but the administrator: here, the agents'.
    pub fn requests(&self) -> Result<u64> {
        const SERIES: &str = "apiserver_flowcontrol_dispatched_requests_total";
        let page = self.get("/metrics")?;
        let lines = Vec::from_iter(page.lines().filter(|line| line.starts_with(SERIES)));
        let by_schema = Metrics::parse(&lines.join("\n"))?.by("flow_schema", SERIES)?;
        Ok(by_schema.get("global-default").copied().unwrap_or_default())
    }

    /// [`Self::store`] for Services, with the record and the fields that allocating a ClusterIP leaves.
    pub fn store_services(&self, services: impl Iterator<Item = Value>) -> Result<()> {
        let allocated = |service: Value| {
            let address = text(&service["spec"]["clusterIP"]).parse().expect("a Service has an address");
            service.allocated(&[address])
        };
        let mut services = services.map(allocated).peekable();
        while services.peek().is_some() {
            let some = Vec::from_iter(services.by_ref().take(SERVICES_AT_A_TIME));
            self.store(some.iter().map(address_of))?;
            self.store(some.into_iter())?;
        }
        Ok(())
    }

    /// Puts objects of one kind straight into etcd, which is many times faster than asking the server, and
    /// returns once the server has them in its cache. They get the metadata that the server would add.
    pub fn store(&self, objects: impl Iterator<Item = Value>) -> Result<()> {
        let mut objects = objects.peekable();
        let Some(first) = objects.peek() else { return Ok(()) };
        let rehearsal = format!("{}?dryRun=All&fieldManager=bench", collection(first));
        let mut first = first.clone();
        if first["kind"] == "Service" {
            // Its own address is taken by now.
            (first["spec"]["clusterIP"], first["spec"]["clusterIPs"]) = (Value::Null, Value::Null);
        }
        // The server may not have seen the namespace yet.
        let (model, _) = eventually(|| self.request(Method::POST, &rehearsal, first.to_string()))?;
        let model: Value = serde_json::from_str(&model)?;

        let mut last = String::new();
        while objects.peek().is_some() {
            let mut writes = Vec::new();
            for mut object in objects.by_ref().take(OBJECTS_IN_A_BATCH) {
                let name = text(&object["metadata"]["name"]);
                last =
                    format!("{}?resourceVersion=0&fieldSelector=metadata.name={name}", collection(&object));
                for field in ["creationTimestamp", "generation", "managedFields"] {
                    object["metadata"][field] = model["metadata"][field].clone();
                }
                writes.push(etcd_write(object));
            }
            self.transact(&format!(r#"{{"success": [{}]}}"#, writes.join(",")))?;
        }
        eventually(|| {
            let list: Value = serde_json::from_str(&self.get(&last)?)?;
            ensure!(list["items"][0].is_object(), "the server has nothing at {last}");
            Ok(())
        })
    }

    fn transact(&self, body: &str) -> Result<()> {
        let mut etcd = self.api.netns.run(|| TcpStream::connect((Ipv4Addr::LOCALHOST, 2379)))?;
        write!(etcd, "POST /v3/kv/txn HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
        let mut answer = String::new();
        etcd.read_to_string(&mut answer)?;
        ensure!(answer.starts_with("HTTP/1.0 200"), "etcd refused the objects: {answer}");
        Ok(())
    }

    fn get(&self, path: &str) -> Result<String> {
        Ok(self.request(Method::GET, path, String::new())?.0)
    }

    fn request(&self, method: Method, path: &str, body: String) -> Result<(String, [Instant; 2])> {
        let request = Request::builder().method(method).uri(path).header("Content-Type", "application/json");
        let request = request.body(body.into_bytes())?;
        self.api.netns.run(|| {
            let sent = Instant::now();
            let answer = self.runtime.block_on(self.client.request_text(request));
            Ok((answer.with_context(|| format!("the server refused {path}"))?, [sent, Instant::now()]))
        })
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn resource(object: &Value) -> String {
    match text(&object["kind"]) {
        "NetworkPolicy" => "networkpolicies".into(),
        "IPAddress" => "ipaddresses".into(),
        kind => kind.to_lowercase() + "s",
    }
}

fn collection(object: &Value) -> String {
    let version = text(&object["apiVersion"]);
    let root = if version.contains('/') { "apis" } else { "api" };
    let namespace = object["metadata"]["namespace"].as_str().map(|name| format!("namespaces/{name}/"));
    format!("/{root}/{version}/{}{}", namespace.unwrap_or_default(), resource(object))
}

fn address_of(service: &Value) -> Value {
    let (address, metadata) = (&service["spec"]["clusterIP"], &service["metadata"]);
    let labels = json!({
        "ipaddress.kubernetes.io/ip-family": "IPv4",
        "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
    });
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "IPAddress",
        "metadata": {"name": address, "labels": labels},
        "spec": {"parentRef": {"resource": "services", "namespace": metadata["namespace"], "name": metadata["name"]}},
    })
}

fn etcd_write(mut object: Value) -> String {
    object["metadata"]["uid"] = format!("00000000-0000-4000-9000-{:012x}", fastrand::u64(..1 << 48)).into();
    let folder = if object["kind"] == "Service" { "services/specs".into() } else { resource(&object) };
    let name = [&object["metadata"]["namespace"], &object["metadata"]["name"]].map(Value::as_str);
    let key = format!("/registry/{folder}/{}", Vec::from_iter(name.into_iter().flatten()).join("/"));
    let [key, value] = [key, object.to_string()].map(|text| BASE64_STANDARD.encode(text));
    format!(r#"{{"request_put": {{"key": "{key}", "value": "{value}"}}}}"#)
}
