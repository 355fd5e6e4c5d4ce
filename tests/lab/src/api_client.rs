//! Writes objects to the API server through one `kubectl proxy`, which costs far less than a kubectl for each change.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::http::Request;
use crate::process::DEADLINE;
use crate::{Daemon, Netns};

/// Not the usual one, which a test may want for a proxy of its own.
const PORT: u16 = 6444;
const JSON: &str = "application/json";
const NOT_FOUND: u16 = 404;

pub(crate) struct ApiClient {
    netns: Arc<Netns>,
    /// What each API version has, as far as that was asked.
    resources: Mutex<BTreeMap<String, Vec<Value>>>,
    _proxy: Daemon,
}

impl ApiClient {
    /// `kubectl` runs in `netns`. The server need not be there yet.
    pub fn start(mut kubectl: Command, netns: Arc<Netns>, log: &Path) -> Result<Self> {
        kubectl.args(["proxy", &format!("--port={PORT}")]);
        let mut proxy = Daemon::start(kubectl, log)?;
        proxy.wait_until(|| Ok(netns.run(|| TcpStream::connect((Ipv4Addr::LOCALHOST, PORT)).map(drop))?))?;
        Ok(Self { netns, resources: Mutex::default(), _proxy: proxy })
    }

    pub fn get(&self, path: &str) -> Result<String> {
        self.send(Request::get(path), None)
    }

    pub fn create(&self, object: &Value) -> Result<()> {
        let path = self.collection(object)? + "?fieldManager=kubectl-create";
        self.send(Request { method: "POST", path: &path, media_type: JSON, body: &object.to_string() }, None)
            .map(drop)
    }

    /// Server-side, by force. `subresource` is empty or `/status`.
    pub fn apply(&self, object: &Value, subresource: &str) -> Result<()> {
        let path = format!("{}{subresource}?fieldManager=kubectl&force=true", self.path(object)?);
        let media_type = "application/apply-patch+yaml";
        self.send(Request { method: "PATCH", path: &path, media_type, body: &object.to_string() }, None)
            .map(drop)
    }

    /// Without `grace_seconds` a pod gets its own, and the object must exist.
    pub fn delete(&self, object: &Value, grace_seconds: Option<u32>) -> Result<()> {
        let body =
            &json!({"gracePeriodSeconds": grace_seconds, "propagationPolicy": "Background"}).to_string();
        let request = Request { method: "DELETE", path: &self.path(object)?, media_type: JSON, body };
        self.send(request, grace_seconds.and(Some(NOT_FOUND))).map(drop)
    }

    fn send(&self, request: Request, tolerated: Option<u16>) -> Result<String> {
        let (status, body) = request.send(&self.netns, PORT, DEADLINE)?;
        let Request { method, path, .. } = request;
        ensure!(status < 300 || Some(status) == tolerated, "{method} {path} answers {status}: {body}");
        Ok(body)
    }

    fn path(&self, object: &Value) -> Result<String> {
        let name = object["metadata"]["name"].as_str().context("an object has no name")?;
        Ok(format!("{}/{name}", self.collection(object)?))
    }

    fn collection(&self, object: &Value) -> Result<String> {
        let version = object["apiVersion"].as_str().context("an object has no apiVersion")?;
        let root = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
        let resource = self.resource(&root, &object["kind"])?;
        let plural = resource["name"].as_str().context("a resource has no name")?;
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        Ok(match resource["namespaced"] == true {
            true => format!("{root}/namespaces/{namespace}/{plural}"),
            false => format!("{root}/{plural}"),
        })
    }

    fn resource(&self, root: &str, kind: &Value) -> Result<Value> {
        let mut resources = self.resources.lock().expect("no holder panics");
        let known = resources.entry(root.into()).or_default();
        let is_it = |it: &Value| it["kind"] == *kind && !it["name"].to_string().contains('/');
        // A CRD may have come since.
        if !known.iter().any(is_it) {
            *known =
                serde_json::from_value(serde_json::from_str::<Value>(&self.get(root)?)?["resources"].take())?;
        }
        known.iter().find(|it| is_it(it)).cloned().with_context(|| format!("{root} has no {kind}"))
    }
}
