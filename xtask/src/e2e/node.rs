//! The guest as a Kubernetes node, with its control plane.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::{ApiServer, Cluster, Xdp, output_of};

use super::guest::{Guest, NAME, patiently};
use crate::dist::{Archiver, Effort, Image, Packages};
use crate::setup::NodeDisk;
use crate::shell;

pub const CONFLIST: (&str, &str) = ("/etc/cni/net.d/10-lab.conflist", include_str!("files/lab.conflist"));
pub const KUBECONFIG: &str = "/etc/kubernetes/kubeconfig";
const FILES: [(&str, &str); 4] = [
    CONFLIST,
    ("/etc/containerd/config.toml", include_str!("files/containerd.toml")),
    ("/etc/kubernetes/kubelet.yaml", include_str!("files/kubelet.yaml")),
    ("/etc/systemd/system/kubelet.service", include_str!("files/kubelet.service")),
];
/// Of every sandbox and of the test's own pods.
const BUSYBOX: &str = "localhost/busybox:lab";

pub struct Node {
    pub guest: Guest,
    pub api: ApiServer,
    pub cluster: Cluster,
}

impl Node {
    pub fn boot(disk: NodeDisk) -> Result<Self> {
        let cluster = Cluster::new(Xdp::Auto)?;
        let mut api = ApiServer::with_programs(&cluster, &disk.programs.folder()?)?;
        api.start_control_plane(&disk.programs.node_folder()?.join("kube-scheduler"))?;
        Ok(Self { guest: Guest::boot(&cluster, disk)?, api, cluster })
    }

    /// Installs the .deb and the images, and starts kubelet. There is no kube-proxy.
    pub fn join(&self, disk: NodeDisk, packages: &Packages) -> Result<()> {
        let guest = &self.guest;
        FILES.iter().try_for_each(|(file, text)| guest.write(file, text))?;
        guest.write(KUBECONFIG, &output_of(self.api.kubectl().args(["config", "view", "--flatten"]))?)?;
        guest.feed_file("cat > /tmp/tidegate.deb; dpkg --install /tmp/tidegate.deb", &packages.deb)?;
        guest.run("mkdir -p /opt/cni/bin; ln /usr/lib/cni/* /opt/cni/bin; systemctl start containerd")?;

        let busybox = self.cluster.folder().join("busybox.tar");
        Image { name: BUSYBOX, program: &disk.kernel.files()?.busybox, arguments: &["sleep", "86400"] }
            .write(&Archiver::new(Effort::Quick)?, &busybox)?;
        for image in [&busybox, &packages.image] {
            guest.feed_file("ctr --namespace=k8s.io images import -", image)?;
        }
        guest.run("systemctl enable --now kubelet")?;
        patiently(|| {
            let node = self.get(&["node", NAME])?;
            ensure!(is_ready(&node) && node["spec"]["taints"].is_null(), "the node is not ready: {node}");
            Ok(())
        })
    }

    /// Returns once the release is rolled out.
    pub fn helm(&self, verb: &str, settings: &[&str]) -> Result<()> {
        let mut helm = self.api.helm();
        helm.args([verb, "tidegate", "--wait", "--timeout=5m"]);
        if verb != "uninstall" {
            helm.arg(shell::checkout().join("deploy/helm/tidegate"));
        }
        output_of(helm.args(settings)).map(drop)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut kubectl = self.api.kubectl();
        kubectl.args(arguments);
        kubectl
    }

    pub fn get(&self, what: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&output_of(self.kubectl(&["get", "--output=json"]).args(what))?)?)
    }

    /// The chart's pods, which are all there are in their namespace.
    pub fn agents(&self) -> Result<Vec<Value>> {
        Ok(self.get(&["pods", "--namespace=kube-system"])?["items"].as_array().cloned().unwrap_or_default())
    }

    /// Its label `app` is its name up to a dash.
    pub fn add_pod(&self, name: &str, arguments: &[&str], patience: u32) -> Result<()> {
        let env = [json!({"name": "PATIENCE", "value": patience.to_string()})];
        self.api.create(&[json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": name.split('-').next()}},
            "spec": {
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 1,
                "containers": [{"name": "main", "image": BUSYBOX, "args": arguments, "env": env}],
            },
        })])
    }

    pub fn wait_for_pod(&self, name: &str) -> Result<()> {
        patiently(|| {
            let pod = self.get(&["pod", name])?;
            ensure!(is_ready(&pod), "{name} is not ready: {}", pod["status"]);
            Ok(())
        })
    }

    /// What the pod's newest container has printed.
    pub fn log(&self, pod: &str) -> Result<Vec<String>> {
        let log = self
            .guest
            .run(&format!("cat $(ls -v /var/log/pods/default_{pod}_*/main/*.log | tail -n 1) /dev/null"))?;
        // The time, the stream and a tag come first.
        log.lines().map(|line| Ok(line.splitn(4, ' ').nth(3).context("this is no log")?.into())).collect()
    }

    /// Keeps what would explain a failure, and says where.
    pub fn save_evidence(&self) -> Result<String> {
        let file = tempfile::Builder::new().prefix("tidegate-e2e-").suffix(".log").tempfile()?.keep()?.1;
        let parts = [
            output_of(&mut self.kubectl(&["get", "pods,events", "--all-namespaces", "--output=wide"])),
            self.guest.run("tail -n 60 /var/log/pods/*/*/*.log"),
            self.guest.run("tidegate status || true; tidegate services || true; tidegate flows"),
            self.guest.run("journalctl --boot --lines=300 | grep -v lab-shell"),
            Ok(self.guest.console()),
        ];
        fs::write(&file, parts.map(|part| part.unwrap_or_else(|error| format!("{error:#}"))).join("\n\n"))?;
        Ok(format!("the node's state and logs are in {}", file.display()))
    }
}

pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
