//! Stands in for kubelet and its runtime on node `a`. A container gets the arguments, mounts, capabilities and
//! token that its Pod asks for, and nothing else. `cargo xtask e2e` has the real ones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::address::{API_SERVER, Node};
use tidegate_lab::{Cluster, Daemon, Netns, output_of, tidegate_binary};

use super::release::{Release, items, text};

/// The node's files are a tmpfs that only its own mount namespace has.
const BOOT: &str = r#"mount -t tmpfs node "$0" && mount --make-shared "$0" && mkdir -p "$0/sys/fs/bpf" && exec sleep infinity"#;

pub struct Kubelet {
    netns: Arc<Netns>,
    folder: PathBuf,
    mounts: Daemon,
}

pub struct Running {
    pub pod: Value,
    pub containers: Vec<Daemon>,
}

impl Kubelet {
    /// The node has no bpffs yet.
    pub fn boot(cluster: &Cluster) -> Result<Self> {
        let (netns, folder) = (cluster.node(Node::A).netns.clone(), cluster.folder().join("kubelet"));
        ["node", "container"].iter().try_for_each(|name| fs::create_dir_all(folder.join(name)))?;
        let mut boot = netns.command("unshare");
        boot.args(["--mount", "--propagation=private", "sh", "-c", BOOT]).arg(folder.join("node"));
        let mut mounts = Daemon::start(boot, &folder.join("log"))?;
        let bpf = format!("/proc/{}/root{}/node/sys/fs/bpf", mounts.id(), folder.display());
        mounts.wait_until(|| Ok(fs::metadata(&bpf).map(drop)?))?;
        Ok(Self { netns, folder, mounts })
    }

    /// Where this process finds one of the node's files.
    pub fn file(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{}/node{path}", self.mounts.id(), self.folder.display()).into()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }

    pub fn mount_token(&self, release: &Release, pod: &Value, token: &str) -> Result<()> {
        let secrets = self.file(&format!("/pods/{}/secrets", text(&pod["metadata"]["name"])));
        fs::create_dir_all(&secrets)?;
        fs::write(secrets.join("token"), token)?;
        fs::write(secrets.join("namespace"), "kube-system")?;
        Ok(fs::copy(release.api.authority(), secrets.join("ca.crt")).map(drop)?)
    }

    /// Returns once each probe passes.
    pub fn run(&self, release: &Release, pod: Value) -> Result<Running> {
        self.mount_token(release, &pod, &release.token(&pod)?)?;
        for container in items(&pod["spec"]["initContainers"]) {
            output_of(&mut self.command(&pod, container, &container["args"])?)?;
        }
        let start =
            |it: &Value| Daemon::start(self.command(&pod, it, &it["args"])?, &self.folder.join("log"));
        let mut containers =
            items(&pod["spec"]["containers"]).iter().map(start).collect::<Result<Vec<_>>>()?;
        for (container, process) in items(&pod["spec"]["containers"]).iter().zip(&mut containers) {
            for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
                if container[probe].is_object() {
                    process.wait_until(|| self.probe(&pod, probe))?;
                }
            }
        }
        Ok(Running { pod, containers })
    }

    pub fn probe(&self, pod: &Value, probe: &str) -> Result<()> {
        let command = items(&pod["spec"]["containers"][0][probe]["exec"]["command"]);
        ensure!(command[0] == "/usr/bin/tidegate", "the image has no {}", command[0]);
        self.exec(pod, &command[1..].into()).map(drop)
    }

    /// Runs `tidegate` in the first container.
    pub fn exec(&self, pod: &Value, arguments: &Value) -> Result<String> {
        output_of(&mut self.command(pod, &pod["spec"]["containers"][0], arguments)?)
    }

    pub fn command(&self, pod: &Value, container: &Value, arguments: &Value) -> Result<Command> {
        let mut command = self.netns.command("nsenter");
        command.arg(format!("--mount=/proc/{}/ns/mnt", self.mounts.id()));
        command.args(["unshare", "--mount", "--propagation=unchanged", "sh"]);
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/lab/chart/container.sh"));
        command.arg(self.folder.join("container")).arg(tidegate_binary()?);

        let mut arguments: Vec<String> = items(arguments).iter().map(|it| text(it).into()).collect();
        for variable in items(&container["env"]) {
            let value = match text(&variable["valueFrom"]["fieldRef"]["fieldPath"]) {
                "" => text(&variable["value"]).into(),
                "spec.nodeName" => Node::A.name().into(),
                "status.hostIP" => Node::A.address().to_string(),
                other => anyhow::bail!("{other} is not known here"),
            };
            command.env(text(&variable["name"]), &value);
            let reference = format!("$({})", text(&variable["name"]));
            arguments.iter_mut().for_each(|argument| *argument = argument.replace(&reference, &value));
        }
        command.args(arguments).env("VOLUMES", self.volumes(pod, container)?);
        // As if kube-proxy served the ClusterIP.
        command.env("KUBERNETES_SERVICE_HOST", API_SERVER.to_string()).env("KUBERNETES_SERVICE_PORT", "6443");

        let security = &container["securityContext"];
        ensure!(security["readOnlyRootFilesystem"] == true);
        let capabilities = if security["privileged"] == true {
            String::new()
        } else {
            ensure!(security["capabilities"]["drop"][0] == "ALL");
            let added = items(&security["capabilities"]["add"]).iter();
            added.fold("-all".into(), |list, name| format!("{list},+{}", text(name).to_lowercase()))
        };
        command.env("CAPABILITIES", capabilities).env("STATUS", "");
        Ok(command)
    }

    fn volumes(&self, pod: &Value, container: &Value) -> Result<String> {
        let node = self.folder.join("node").display().to_string();
        let own = format!("{node}/pods/{}", text(&pod["metadata"]["name"]));
        let mut lines = format!("rprivate {own}/secrets /var/run/secrets/kubernetes.io/serviceaccount");
        for mount in items(&container["volumeMounts"]) {
            let volume = items(&pod["spec"]["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
            let volume = volume.context("no such volume")?;
            for item in items(&volume["downwardAPI"]["items"]) {
                let key = text(&item["fieldRef"]["fieldPath"]).split('\'').nth(1).unwrap_or_default();
                let folder =
                    self.file(&format!("/pods/{}/{}", text(&pod["metadata"]["name"]), text(&mount["name"])));
                fs::create_dir_all(&folder)?;
                fs::write(folder.join(text(&item["path"])), text(&pod["metadata"]["annotations"][key]))?;
            }
            let source = match volume["hostPath"]["path"].as_str() {
                Some(path) => format!("{node}{path}"),
                None => format!("{own}/{}", text(&mount["name"])),
            };
            let propagation = match mount["mountPropagation"].as_str() {
                Some("Bidirectional") => "rshared",
                Some("HostToContainer") => "rslave",
                _ => "rprivate",
            };
            lines += &format!("\n{propagation} {source} {}", text(&mount["mountPath"]));
        }
        Ok(lines)
    }
}

impl Running {
    pub fn stop(self) -> Result<()> {
        for container in self.containers {
            let status = container.stop()?;
            ensure!(status.success(), "a container ended with {status}");
        }
        Ok(())
    }
}
