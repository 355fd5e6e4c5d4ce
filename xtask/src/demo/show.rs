//! What the demo shows. Each claim is checked before the next is made.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;

use anyhow::{Context, Result, bail, ensure};
use tidegate_lab::address::{Node, SERVICES};
use tidegate_lab::{
    Agent, Cluster, Host, Outcome, Pod, SILENCE, Source, TIMEOUT, Transport, Xdp, eventually, output_of,
};

/// The addresses in `service.yaml`.
const CLUSTER_IP: (Ipv4Addr, u16) = (SERVICES.host(10), 80);
const NODE_PORT: u16 = 30080;

/// Enough that chance never leaves a backend out.
const REQUESTS: usize = 90;

const PODS: [(&str, Node); 6] = [
    ("client", Node::A),
    ("stranger", Node::A),
    ("web-1", Node::A),
    ("web-2", Node::B),
    ("web-3", Node::B),
    ("web-4", Node::B),
];

pub struct Demo {
    agents: [Agent; 2],
    pods: BTreeMap<&'static str, Pod>,
    binary: PathBuf,
    manifests: PathBuf,
    cluster: Cluster,
}

type Scene = fn(&mut Demo) -> Result<()>;

/// Gives up between scenes once `stopped` has a message.
pub fn run(binary: &Path, stopped: &Receiver<()>) -> Result<Demo> {
    let scenes: [Scene; 6] = [
        Demo::start_agents,
        Demo::cluster_ip,
        Demo::node_port,
        Demo::policy,
        Demo::draft,
        Demo::endpoint_change,
    ];
    let mut demo = Demo::build(binary);
    for scene in scenes {
        demo = demo.and_then(|mut demo| scene(&mut demo).map(|()| demo));
        if stopped.try_recv().is_ok() {
            bail!("interrupted; nothing is left behind");
        }
    }
    demo
}

impl Demo {
    fn build(binary: &Path) -> Result<Self> {
        println!("\n==> Two nodes, six pods and an outside client, each in a network namespace");
        let cluster = Cluster::new(Xdp::Native)?;
        let manifests = cluster.folder().join("manifests");
        fs::create_dir(&manifests)?;
        let mut pods = BTreeMap::new();
        for (number, (name, node)) in (10..).zip(PODS) {
            pods.insert(name, cluster.add_pod(name, node, node.pods().host(number))?);
        }
        for node in Node::ALL {
            let names: Vec<_> = PODS.iter().filter(|pod| pod.1 == node).map(|pod| pod.0).collect();
            println!("    {} ({}): {}", node.name(), node.address(), names.join(", "));
        }
        let agents =
            Node::ALL.map(|node| Agent::new(&cluster, node, binary, Source::Manifests(manifests.clone())));
        Ok(Self { agents, pods, binary: binary.into(), manifests, cluster })
    }

    fn start_agents(&mut self) -> Result<()> {
        println!("\n==> An agent on each node, following a folder of Kubernetes manifests");
        self.save("pods.yaml", &PODS.map(|(name, node)| pod_manifest(&self.pods[name], node)).join("---\n"))?;
        self.save("service.yaml", include_str!("service.yaml"))?;
        self.save_endpoints(&["web-1", "web-2", "web-3"])?;
        self.agents.iter_mut().try_for_each(Agent::start)?;
        self.agents.iter_mut().try_for_each(Agent::wait_ready)?;
        println!("    Both are ready. The Service `web` has the endpoints web-1, web-2 and web-3.");
        Ok(())
    }

    fn cluster_ip(&mut self) -> Result<()> {
        println!("\n==> A pod asks the ClusterIP {REQUESTS} times");
        spread(&self.pods["client"], CLUSTER_IP.into(), &["web-1", "web-2", "web-3"]).map(drop)
    }

    fn node_port(&mut self) -> Result<()> {
        println!("\n==> The outside client asks node-a's NodePort {REQUESTS} times");
        let forwarded = || self.metric("tidegate_packets_total{path=\"xdp\"}");
        let before = forwarded()?;
        let target = (Node::A.address(), NODE_PORT).into();
        let answers = spread(&self.cluster.outside, target, &["web-1", "web-2", "web-3"])?;
        let (remote, packets) = (answers["web-2"] + answers["web-3"], forwarded()? - before);
        ensure!(packets >= 2 * remote, "XDP forwarded only {packets} packets for {remote} requests");
        println!(
            "    For the {remote} that went on to node-b, node-a forwarded {packets} packets in XDP, past its stack."
        );
        Ok(())
    }

    fn policy(&mut self) -> Result<()> {
        println!("\n==> A NetworkPolicy lets `client` and the outside reach the web pods, and no other pod");
        let ask = |pod: &str, wait| self.pods[pod].ask(Transport::Tcp, CLUSTER_IP.into(), wait);
        println!("    before: stranger -> answered by {}", ask("stranger", TIMEOUT)?.answer()?.server);
        self.save("policy.yaml", include_str!("policy.yaml"))?;
        for backend in ["web-1", "web-2"] {
            let backend = (self.pods[backend].address, 80).into();
            eventually(|| {
                let outcome = self.pods["stranger"].ask(Transport::Udp, backend, SILENCE)?;
                ensure!(outcome == Outcome::Silence, "the policy is not in force");
                Ok(())
            })?;
        }
        let drops = || -> Result<u64> {
            let of_node =
                |agent: &Agent| agent.metrics()?.sum("tidegate_drops_total{reason=\"policy_ingress\"}");
            self.agents.iter().map(of_node).sum()
        };
        let before = drops()?;
        let (outcome, after) = (ask("stranger", SILENCE)?, drops()?);
        ensure!(outcome == Outcome::Silence && after > before, "the stranger was not dropped: {outcome:?}");
        println!("    after:  stranger -> dropped; the policy_ingress counter went from {before} to {after}");
        println!("            client   -> answered by {}", ask("client", TIMEOUT)?.answer()?.server);
        Ok(())
    }

    fn draft(&mut self) -> Result<()> {
        println!(
            "\n==> node-a's agent has kept who talked to whom: `tidegate flows --since 15m --verdict deny`"
        );
        let run =
            |subcommand, flags: &str| output_of(self.agents[0].command(subcommand).args(flags.split(' ')));
        let denied = run("flows", "--since 15m --verdict deny")?;
        ensure!(denied.contains("default/pod/stranger"), "the history lacks the stranger:\n{denied}");
        denied.lines().for_each(|line| println!("    {line}"));

        println!("\n==> `tidegate draft` writes the policies that allow that traffic. This is the client's:");
        let draft = run("draft", "-n default")?;
        let is_clients = |policy: &&str| policy.contains("name: tidegate-pod-client");
        let policy = draft
            .split("---\n")
            .find(is_clients)
            .with_context(|| format!("no policy for the client:\n{draft}"))?;
        ensure!(
            policy.contains("app: web") && policy.contains("port: 8080"),
            "it lacks the backends:\n{policy}"
        );
        policy.lines().for_each(|line| println!("    {line}"));
        Ok(())
    }

    fn endpoint_change(&mut self) -> Result<()> {
        println!("\n==> One endpoint joins: web-4. On node-a:");
        let (total, last) = ("tidegate_map_entries", "tidegate_last_sync_written_entries");
        let (entries, operations) = (self.metric(total)?, self.metric("tidegate_map_operations_total")?);
        let sync = |what: &str, wrote: fn(u64) -> bool| {
            self.save_endpoints(&["web-1", "web-2", "web-3", "web-4"])?;
            eventually(|| {
                let (now, written) = (self.metric(total)?, self.metric(last)?);
                ensure!(now > entries && wrote(written), "{what}: {now} entries, {written} written");
                println!("    {what:<24}{now:>20}  {written:>34}");
                Ok(())
            })
        };
        println!("    {:<24}{total}  {last}", "");
        println!("    {:<24}{entries:>20}", "before");
        sync("after the change", |written| written > 0)?;
        sync("same file saved again", |written| written == 0)?;
        let cost = self.metric("tidegate_map_operations_total")? - operations;
        ensure!(cost <= 4, "one endpoint cost {cost} map operations");
        println!("    It cost {cost} map operations. The ClusterIP now spreads over four:");
        spread(&self.pods["client"], CLUSTER_IP.into(), &["web-1", "web-2", "web-3", "web-4"]).map(drop)
    }

    pub fn suggest_commands(&self) {
        let agent = &self.agents[0];
        let enter = |host: &Host| format!("nsenter --net={}", host.netns.path().display());
        let node = enter(self.cluster.node(Node::A));
        let tidegate = |subcommand| {
            let (binary, pins, state) =
                (self.binary.display(), agent.pin_dir.display(), agent.state_dir.display());
            format!("{node} {binary} {subcommand} --pin-dir {pins} --state-dir {state}")
        };
        let curl = "curl --silent --show-error --noproxy '*' --max-time 5";
        let sudo = if std::env::var_os("SUDO_USER").is_some() { "sudo " } else { "" };
        println!("\n==> The demo is still running");
        for (purpose, command) in [
            ("node-a's agent", tidegate("status")),
            ("its Services", tidegate("services")),
            ("one of its maps", format!("bpftool map dump pinned {}/backend_sets", agent.pin_dir.display())),
            ("its metrics", format!("{node} {curl} http://127.0.0.1:10249/metrics")),
            (
                "a request from a pod",
                format!("{} {curl} http://{}", enter(&self.pods["client"]), CLUSTER_IP.0),
            ),
            ("the manifests: edit them, and the agents follow", format!("ls {}", self.manifests.display())),
        ] {
            println!("\n    # {purpose}\n    {sudo}{command}");
        }
        println!("\n    # remove it all\n    cargo xtask demo --clean");
    }

    fn metric(&self, selector: &str) -> Result<u64> {
        self.agents[0].metrics()?.sum(selector)
    }

    fn save_endpoints(&self, pods: &[&str]) -> Result<()> {
        let endpoints: String =
            pods.iter().map(|pod| format!("  - addresses: [{}]\n", self.pods[pod].address)).collect();
        let slice = format!(
            "apiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\n\
             metadata: {{name: web, labels: {{kubernetes.io/service-name: web}}}}\n\
             addressType: IPv4\nports: [{{port: 8080}}]\nendpoints:\n{endpoints}"
        );
        self.save("endpoints.yaml", &slice)
    }

    /// In one move, so that it causes one sync.
    fn save(&self, name: &str, text: &str) -> Result<()> {
        let draft = self.cluster.folder().join(name);
        fs::write(&draft, text)?;
        Ok(fs::rename(draft, self.manifests.join(name))?)
    }
}

fn pod_manifest(pod: &Pod, node: Node) -> String {
    let (name, address, node) = (&pod.name, pod.address, node.name());
    let app = name.split_once('-').map_or(name.as_str(), |(app, _)| app);
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: {name}, labels: {{app: {app}}}}}\n\
         spec: {{nodeName: {node}, containers: [{{name: {app}, image: {app}}}]}}\nstatus: {{podIP: {address}}}\n"
    )
}

/// Draws who answered, and fails unless it was exactly `backends`.
fn spread(client: &Host, target: SocketAddr, backends: &[&str]) -> Result<BTreeMap<String, u64>> {
    let mut answers = BTreeMap::new();
    for _ in 0..REQUESTS {
        let answer = client.ask(Transport::Tcp, target, TIMEOUT)?.answer();
        *answers
            .entry(answer.with_context(|| format!("{} -> {target}", client.name))?.server)
            .or_default() += 1;
    }
    for (server, &count) in &answers {
        println!("    {} -> {target} -> {server}  {count:>2} {}", client.name, "#".repeat(count as usize));
    }
    ensure!(answers.keys().eq(backends), "the answers should have come from {}", backends.join(", "));
    Ok(answers)
}
