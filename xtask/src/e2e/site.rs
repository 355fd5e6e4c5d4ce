//! Two guests as Kubernetes nodes, with their control plane.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::objects::{self, Edit, NO_ADDRESS};
use tidegate_lab::{ApiServer, Cluster, Xdp, output_of};

use super::guest::{Guest, Place, patiently};
use crate::arch::Arch;
use crate::dist::{Archiver, Effort, Image, Packages, REPOSITORY};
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
/// The nodes' names resolve nowhere, and their kubelets trust the server's authority.
const TO_KUBELETS: [&str; 3] = [
    "--kubelet-preferred-address-types=InternalIP",
    "--kubelet-client-certificate=server.crt",
    "--kubelet-client-key=server.key",
];
/// Of every sandbox and of the test's own pods.
const BUSYBOX: &str = "localhost/busybox:lab";

/// The tag of the last release's image.
pub const RELEASED: &str = "released";

pub struct Site {
    pub guests: [Guest; 2],
    pub api: ApiServer,
    pub cluster: Cluster,
}

impl Site {
    pub fn boot(disk: NodeDisk) -> Result<Self> {
        let cluster = Cluster::new(Xdp::Auto)?;
        let mut api = ApiServer::with_programs(&cluster, &disk.programs.folder()?)?;
        api.flags.extend(TO_KUBELETS.map(String::from));
        api.start_control_plane(&disk.programs.node_folder()?.join("kube-scheduler"))?;
        let [first, second] = Place::BOTH.map(|place| Guest::start(&cluster, disk, place));
        let site = Self { guests: [first?, second?], api, cluster };
        on_both(&site.guests, |guest| patiently(|| guest.run("true")).with_context(|| guest.console()))?;
        Ok(site)
    }

    pub fn guest(&self, place: Place) -> &Guest {
        &self.guests[place.index()]
    }

    /// Runs a line of shell on each node.
    pub fn run(&self, line: &str) -> Result<Vec<String>> {
        on_both(&self.guests, |guest| guest.run(line))
    }

    /// Installs the .deb and the images, and starts kubelet. There is no kube-proxy.
    pub fn join(&self, disk: NodeDisk, packages: &Packages, released: &Path) -> Result<()> {
        let images = [
            self.pack(BUSYBOX, disk.kernel.files()?.busybox, &["sleep", "86400"])?,
            self.pack(&format!("{REPOSITORY}:{RELEASED}"), released.into(), &[])?,
            packages.image.clone(),
        ];
        let coredns =
            self.pack("localhost/coredns:lab", disk.programs.node_folder()?.join("coredns"), &[])?;
        let kubeconfig = output_of(self.api.kubectl().args(["config", "view", "--flatten"]))?;
        on_both(&self.guests, |guest| {
            let pods = guest.place.pods();
            FILES.iter().try_for_each(|(file, text)| guest.write(file, &text.replace("POD_RANGE", &pods)))?;
            guest.write(KUBECONFIG, &kubeconfig)?;
            guest.write("/etc/kubernetes/ca.crt", &fs::read_to_string(self.api.authority())?)?;
            guest.feed_file("cat > /tmp/tidegate.deb; dpkg --install /tmp/tidegate.deb", &packages.deb)?;
            guest.run("mkdir -p /opt/cni/bin; ln /usr/lib/cni/* /opt/cni/bin; systemctl start containerd")?;
            for image in images.iter().chain((guest.place.index() == 1).then_some(&coredns)) {
                guest.feed_file("ctr --namespace=k8s.io images import -", image)?;
            }
            guest.run("systemctl enable --now kubelet")
        })?;
        Place::BOTH.into_iter().try_for_each(|place| {
            patiently(|| {
                let node = self.get(&["node", &place.name()])?;
                ensure!(is_ready(&node) && node["spec"]["taints"].is_null(), "the node is not ready: {node}");
                Ok(())
            })
        })
    }

    fn pack(&self, name: &str, program: PathBuf, arguments: &[&str]) -> Result<PathBuf> {
        let file = self.cluster.folder().join(name.replace(['/', ':'], "-"));
        Image { name, programs: &[(Arch::NATIVE, program)], arguments }
            .write(&Archiver::new(Effort::Quick)?, &file)?;
        Ok(file)
    }

    /// Installs or upgrades, and returns once every DaemonSet is rolled out.
    pub fn deploy(&self, chart: &Path, settings: &[&str]) -> Result<()> {
        output_of(self.api.helm().args(["upgrade", "--install", "tidegate"]).arg(chart).args(settings))?;
        let sets =
            output_of(&mut self.kubectl(&["get", "daemonsets", "--namespace=kube-system", "--output=name"]))?;
        sets.lines().try_for_each(|set| self.await_rollout("kube-system", set))
    }

    pub fn helm(&self, verb: &str, flags: &[&str]) -> Result<String> {
        output_of(self.api.helm().args([verb, "tidegate", "--timeout=5m"]).args(flags))
    }

    pub fn await_rollout(&self, namespace: &str, object: &str) -> Result<()> {
        let status = ["rollout", "status", "--watch=false", "--namespace", namespace, object];
        patiently(|| {
            let said = output_of(&mut self.kubectl(&status))?;
            ensure!(said.contains("successfully rolled out"), "{said}");
            Ok(())
        })
    }

    /// Applies one of `files/`.
    pub fn apply(&self, file: &str) -> Result<()> {
        let file = shell::checkout().join("xtask/src/e2e/files").join(file);
        output_of(self.kubectl(&["apply", "--validate=false", "--filename"]).arg(file)).map(drop)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut kubectl = self.api.kubectl();
        kubectl.args(arguments);
        kubectl
    }

    pub fn get(&self, what: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&output_of(self.kubectl(&["get", "--output=json"]).args(what))?)?)
    }

    /// Without the test's.
    pub fn agents(&self) -> Result<Vec<Value>> {
        Ok(self.get(&["pods", "--namespace=kube-system", "--selector=app.kubernetes.io/name=tidegate"])?["items"].as_array().cloned().unwrap_or_default())
    }

    /// Its label `app` is its name up to a dash.
    pub fn add_pod(&self, name: &str, place: Place, arguments: &[&str], timeout: u32) -> Result<()> {
        let env = [json!({"name": "TIMEOUT", "value": timeout.to_string()})];
        let container = json!({"name": "main", "image": BUSYBOX, "args": arguments, "env": env});
        let pod = objects::pod(name, NO_ADDRESS)
            .label("app", name.split('-').next().unwrap_or(name))
            .on_node(&place.name())
            .with("spec.automountServiceAccountToken", false)
            .with("spec.terminationGracePeriodSeconds", 1)
            .with("spec.containers", [container]);
        self.api.create(&[pod])
    }

    pub fn wait_for_pod(&self, name: &str) -> Result<()> {
        patiently(|| {
            let pod = self.get(&["pod", name])?;
            ensure!(is_ready(&pod), "{name} is not ready: {}", pod["status"]);
            Ok(())
        })
    }

    /// What the pod's newest container has printed.
    pub fn log(&self, pod: &str, place: Place) -> Result<Vec<String>> {
        let log = self
            .guest(place)
            .run(&format!("cat $(ls -v /var/log/pods/default_{pod}_*/main/*.log | tail -n 1) /dev/null"))?;
        // The time, the stream and a tag come first.
        log.lines().map(|line| Ok(line.splitn(4, ' ').nth(3).context("this is no log")?.into())).collect()
    }

    /// Keeps what would explain a failure, and says where.
    pub fn save_evidence(&self) -> Result<String> {
        let file = tempfile::Builder::new().prefix("tidegate-e2e-").suffix(".log").tempfile()?.keep()?.1;
        let mut parts =
            vec![output_of(&mut self.kubectl(&["get", "pods,events", "--all-namespaces", "--output=wide"]))];
        for guest in &self.guests {
            parts.extend([
                guest.run("hostname; tail -n 60 /var/log/pods/*/*/*.log"),
                guest.run("tidegate status || true; tidegate services || true; tidegate flows"),
                guest.run("journalctl --boot --lines=300 | grep -v lab-shell"),
                Ok(guest.console()),
            ]);
        }
        let texts = parts.into_iter().map(|part| part.unwrap_or_else(|error| format!("{error:#}")));
        fs::write(&file, Vec::from_iter(texts).join("\n\n"))?;
        Ok(format!("the nodes' state and logs are in {}", file.display()))
    }
}

/// At once: each guest has a core.
fn on_both<T: Send>(guests: &[Guest; 2], work: impl Fn(&Guest) -> Result<T> + Sync) -> Result<Vec<T>> {
    let work = &work;
    thread::scope(|scope| {
        let jobs =
            guests.each_ref().map(|guest| scope.spawn(move || work(guest).context(guest.place.name())));
        jobs.into_iter().map(|job| job.join().expect("it does not panic")).collect()
    })
}

pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
