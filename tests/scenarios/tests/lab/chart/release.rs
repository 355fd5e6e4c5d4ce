//! The chart on a real API server, where the real DaemonSet controller makes its pods.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{ApiServer, Cluster, eventually, output_of};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/tidegate");

pub struct Release {
    pub api: ApiServer,
}

impl Release {
    /// A cluster with two Nodes, and no CRD.
    pub fn on_bare_cluster(cluster: &Cluster) -> Result<Self> {
        let mut api = ApiServer::new(cluster)?;
        api.start_bare()?;
        api.start_controllers("daemonset-controller,disruption-controller")?;
        let mut nodes = tidegate_scenarios::nodes();
        nodes.iter_mut().for_each(|node| node["metadata"]["labels"]["kubernetes.io/os"] = "linux".into());
        api.create(&nodes)?;
        Ok(Self { api })
    }

    /// Installs or upgrades, with these values alone.
    pub fn deploy(&self, values: &[&str]) -> Result<()> {
        let values = values.iter().map(|value| format!("--set={value}"));
        let upgrade = ["upgrade", "--install", "--reset-values", "tidegate", CHART];
        output_of(self.api.helm().args(upgrade).args(values)).map(drop)
    }

    pub fn kubectl(&self, line: &str) -> Result<String> {
        output_of(self.api.kubectl().arg("--namespace=kube-system").args(line.split(' ')))
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&format!("get {what} --output=json"))?)?)
    }

    /// Waits for the controller's next pod for a node, and binds it as a scheduler would.
    pub fn schedule(&self, node: Node) -> Result<Value> {
        let pod = eventually(|| {
            let pods = self.get("pods --field-selector=spec.nodeName=")?;
            let is_for_node = |pod: &&Value| pod["spec"]["affinity"].to_string().contains(node.name());
            items(&pods["items"]).iter().find(is_for_node).cloned().context("the controller made no pod")
        })?;
        let (name, target) = (&pod["metadata"]["name"], json!({"kind": "Node", "name": node.name()}));
        let metadata = json!({"name": name, "namespace": "kube-system"});
        self.api.create(&[
            json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target}),
        ])?;
        Ok(pod)
    }

    pub fn report_ready(&self, pod: &Value) -> Result<()> {
        let status =
            json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        self.kubectl(&format!("patch pod {} --subresource=status --patch={status}", name(pod))).map(drop)
    }

    /// Waits until the pod is being deleted.
    pub fn await_deletion(&self, pod: &Value) -> Result<()> {
        eventually(|| {
            ensure!(self.get(&format!("pod {}", name(pod)))?["metadata"]["deletionTimestamp"].is_string());
            Ok(())
        })
    }

    /// As kubelet does once the containers have ended.
    pub fn forget(&self, pod: &Value) -> Result<()> {
        self.api.delete(std::slice::from_ref(pod))
    }

    /// The one that kubelet would mount.
    pub fn token(&self, pod: &Value) -> Result<String> {
        let account = text(&pod["spec"]["serviceAccountName"]);
        self.kubectl(&format!(
            "create token {account} --bound-object-kind=Pod --bound-object-name={}",
            name(pod)
        ))
    }
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
