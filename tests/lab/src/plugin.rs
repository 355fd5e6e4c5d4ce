//! `kubectl tidegate` in the lab, for a user who has the rights in docs/kubectl.md and no other.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::exec_server::{Exec, ExecServer, Reaction};
use crate::objects::{self, Edit, NO_ADDRESS};
use crate::process::output_for;
use crate::{Agent, ApiServer, Cluster, Netns, eventually, output_of, tidegate_binary};

const PAGE: &str = include_str!("../../../docs/kubectl.md");
/// `operator` is in the group that the page binds. `outsider` has no rights.
const TOKENS: &str = "operator,operator,10,tidegate-operators\noutsider,outsider,11\n";

pub struct Plugin {
    netns: Arc<Netns>,
    kubectl: PathBuf,
    certificates: PathBuf,
    /// It holds the link that kubectl finds, and the kubeconfig.
    folder: PathBuf,
    kubelets: Vec<ExecServer>,
}

impl Plugin {
    /// Restarts the server. The kubeconfig has a context for each user, and the current one is `operator`.
    pub fn install(api: &mut ApiServer) -> Result<Self> {
        let tokens = api.folder.join("tokens.csv");
        fs::write(&tokens, fs::read_to_string(&tokens)? + TOKENS)?;
        // Else it would speak SPDY to the kubelets.
        api.flags.push("--feature-gates=TranslateStreamCloseWebsocketRequests=false".into());
        api.restart()?;
        let (_, section) = PAGE.split_once("\n## Rights\n").context("the page has no section on rights")?;
        let rights = section.split("```").nth(1).and_then(|block| block.strip_prefix("yaml"));
        output_for(
            api.kubectl().args(["create", "--validate=false", "--filename=-"]),
            rights.context("no YAML")?,
        )?;

        let folder = api.folder.join("plugin");
        fs::create_dir(&folder)?;
        std::os::unix::fs::symlink(tidegate_binary()?, folder.join("kubectl-tidegate"))?;
        let mut config: Value = serde_json::from_slice(&fs::read(api.admin_kubeconfig())?)?;
        let users = ["operator", "outsider"];
        config["users"] = users.map(|user| json!({"name": user, "user": {"token": user}})).into();
        config["contexts"] =
            users.map(|it| json!({"name": it, "context": {"cluster": "lab", "user": it}})).into();
        config["current-context"] = users[0].into();
        fs::write(folder.join("kubeconfig"), config.to_string())?;

        let plugin = Self {
            netns: api.netns.clone(),
            kubectl: api.programs.join("kubectl"),
            certificates: api.folder.clone(),
            folder,
            kubelets: Vec::new(),
        };
        eventually(|| {
            output_of(
                plugin.kubectl().args("auth can-i get pods --subresource=exec -n kube-system".split(' ')),
            )
        })?;
        Ok(plugin)
    }

    /// Starts a kubelet for each agent, which runs commands on its node. Returns their pods, to be applied.
    pub fn serve(&mut self, cluster: &Cluster, agents: &[Agent]) -> Result<Vec<Value>> {
        for agent in agents {
            let (netns, binary) = (cluster.node(agent.node).netns.clone(), agent.binary.clone());
            let (pin_dir, state_dir) = (agent.pin_dir.clone(), agent.state_dir.clone());
            let run = move |exec: Exec| {
                let mut command = netns.command(&binary);
                command
                    .args(&exec.command[1..])
                    .arg("--pin-dir")
                    .arg(&pin_dir)
                    .arg("--state-dir")
                    .arg(&state_dir);
                Reaction::Run(command)
            };
            self.kubelets.push(ExecServer::start(
                &self.certificates,
                &cluster.node(agent.node).netns,
                agent.node.address(),
                run,
            )?);
        }
        let nodes = agents.iter().map(|agent| agent.node.name());
        Ok(nodes.map(|node| Self::agent_pod(&format!("tidegate-{node}"), node)).collect())
    }

    /// A running pod with the marks of the chart's.
    pub fn agent_pod(name: &str, node: &str) -> Value {
        objects::pod(&format!("kube-system/{name}"), NO_ADDRESS)
            .on_node(node)
            .with("metadata.labels", json!({"app.kubernetes.io/name": "tidegate"}))
            .with("spec.hostNetwork", true)
            .with("spec.containers", [json!({"name": "agent", "image": "tidegate"})])
            .with("status", json!({"phase": "Running"}))
    }

    /// `kubectl tidegate`, with these space-separated arguments.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.kubectl();
        command.arg("tidegate").args(arguments.split_whitespace());
        command
    }

    /// The exit status, the standard output and the standard error.
    pub fn run(&self, arguments: &str) -> Result<(i32, String, String)> {
        let output = self.command(arguments).output()?;
        let status = output.status.code().context("a signal ended it")?;
        Ok((status, String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
    }

    /// The answer as JSON. Any other exit status is an error.
    pub fn json(&self, arguments: &str, expected: i32) -> Result<Value> {
        let (status, stdout, stderr) = self.run(&format!("{arguments} -o json"))?;
        ensure!(status == expected, "`{arguments}` ended with {status}:\n{stdout}{stderr}");
        serde_json::from_str(&stdout).with_context(|| format!("`{arguments}` printed:\n{stdout}{stderr}"))
    }

    /// How many of its programs run in the agents' pods.
    pub fn running(&self) -> usize {
        self.kubelets.iter().map(ExecServer::running).sum()
    }

    fn kubectl(&self) -> Command {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path = [self.folder.as_os_str(), &inherited].join(":".as_ref());
        let mut command = self.netns.command(&self.kubectl);
        command.env("PATH", path).env("HOME", &self.folder).env("KUBECONFIG", self.folder.join("kubeconfig"));
        // The lab has no way to this machine's proxy.
        command.env("NO_PROXY", "*");
        command
    }
}
