//! etcd and kube-apiserver, in a namespace of their own on the wire.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::address::{API_SERVER, SERVICES};
use crate::api_client::ApiClient;
use crate::cluster::{connect, plug_in};
use crate::relay::Relay;
use crate::{Cluster, Daemon, Netns, Source, UPLINK, output_of};

const TOKENS: &str =
    "admin,admin,1,system:masters\nagent,agent,2\naccount,system:serviceaccount:kube-system:tidegate,3\n";
const ADVICE: &str = "set TIDEGATE_PROGRAMS to a folder with etcd, kube-apiserver and kubectl, \
    or use `cargo xtask test`, which installs them";

pub struct ApiServer {
    /// etcd listens on its loopback address.
    pub netns: Arc<Netns>,
    pub programs: PathBuf,
    /// Where its programs run, and find its certificates.
    pub folder: PathBuf,
    /// Further flags of kube-apiserver, for the next start.
    pub flags: Vec<String>,
    client: Option<ApiClient>,
    server: Option<Daemon>,
    processes: Vec<Daemon>,
    relays: Vec<Relay>,
    /// Whether pods get their service account's token, for which the account must exist.
    mounts_tokens: bool,
    _files: TempDir,
}

impl ApiServer {
    /// A server that is not running yet, though agents can already be pointed at it.
    pub fn new(cluster: &Cluster) -> Result<Self> {
        Self::with_programs(cluster, std::env::var_os("TIDEGATE_PROGRAMS").context(ADVICE)?.as_ref())
    }

    pub fn with_programs(cluster: &Cluster, programs: &Path) -> Result<Self> {
        for program in ["etcd", "kube-apiserver", "kubectl"] {
            ensure!(programs.join(program).exists(), "{} has no {program}: {ADVICE}", programs.display());
        }
        let netns = plug_in(&cluster.wire, "api", API_SERVER, false)?;
        let files = TempDir::with_prefix("tidegate-api-")?;
        let folder = files.path().to_owned();
        fs::write(folder.join("tokens.csv"), TOKENS)?;
        write_certificates(&folder)?;
        for user in ["admin", "agent", "account"] {
            fs::write(folder.join(user), kubeconfig(&folder, user).to_string())?;
        }
        let mut on_loopback = kubeconfig(&folder, "admin");
        on_loopback["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:6443".into();
        on_loopback["clusters"][0]["cluster"]["tls-server-name"] = "kubernetes".into();
        fs::write(folder.join("admin-on-loopback"), on_loopback.to_string())?;
        Ok(Self {
            netns,
            programs: programs.canonicalize()?,
            folder,
            flags: Vec::new(),
            client: None,
            server: None,
            processes: Vec::new(),
            relays: Vec::new(),
            mounts_tokens: false,
            _files: files,
        })
    }

    /// Returns once the agents may read.
    pub fn start(&mut self) -> Result<()> {
        self.start_bare()?;
        self.apply(&read_only_role())
    }

    /// With no role for the agents, as the chart expects.
    pub fn start_bare(&mut self) -> Result<()> {
        self.processes.push(self.start_etcd("etcd")?);
        self.client =
            Some(ApiClient::start(self.kubectl(), self.netns.clone(), &self.folder.join("proxy.log"))?);
        self.restart()
    }

    fn start_etcd(&self, data: &str) -> Result<Daemon> {
        let mut etcd = self.program("etcd");
        etcd.args(["--data-dir", data, "--unsafe-no-fsync"]);
        Daemon::start(etcd, &self.folder.join("etcd.log"))
    }

    /// Copies etcd's data, as a disk's snapshot would.
    pub fn back_up(&self) -> Result<()> {
        let etcd = self.processes.first().context("etcd is not running")?;
        etcd.signal(Signal::SIGSTOP)?;
        let copied = output_of(Command::new("cp").args(["-a", "etcd", "backup"]).current_dir(&self.folder));
        etcd.signal(Signal::SIGCONT).and(copied.map(drop))
    }

    /// Starts etcd and kube-apiserver anew on the backup, whose resource versions are lower.
    pub fn restore(&mut self) -> Result<()> {
        self.kill();
        self.processes.remove(0);
        self.processes.insert(0, self.start_etcd("backup")?);
        self.restart()
    }

    /// All that a real kubelet needs: a bare server, every default controller, and this kube-scheduler.
    pub fn start_control_plane(&mut self, scheduler: &Path) -> Result<()> {
        self.mounts_tokens = true;
        self.start_bare()?;
        self.start_controllers("*")?;
        let mut scheduler = self.program(scheduler);
        scheduler.args(["--kubeconfig=admin", "--leader-elect=false", "--secure-port=0"]);
        self.processes.push(Daemon::start(scheduler, &self.folder.join("scheduler.log"))?);
        Ok(())
    }

    /// SIGKILL for kube-apiserver. etcd keeps the objects.
    pub fn kill(&mut self) {
        self.server = None;
    }

    /// Starts kube-apiserver anew, and returns once it is ready.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let mut server = self.program("kube-apiserver");
        server.args([
            "--etcd-servers=http://127.0.0.1:2379",
            &format!("--advertise-address={API_SERVER}"),
            &format!("--service-cluster-ip-range={}", SERVICES.dual_stack()),
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--service-account-key-file=server.crt",
            "--service-account-signing-key-file=server.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
        ]);
        server.args((!self.mounts_tokens).then_some("--disable-admission-plugins=ServiceAccount"));
        server.args(&self.flags);
        let mut server = Daemon::start(server, &self.folder.join("server.log"))?;
        let is_ready = || {
            // Each question takes a starting server's time, and fills its log.
            thread::sleep(Duration::from_millis(250));
            self.client()?.get("/readyz").map(drop)
        };
        // Beside many starting agents it may need a second wait.
        let ready = server.wait_until(is_ready).or_else(|_| server.wait_until(is_ready));
        ready.context("kube-apiserver did not get ready")?;
        self.server = Some(server);
        Ok(())
    }

    /// Those of etcd, kube-apiserver and whatever else it runs.
    pub fn process_ids(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().chain(&self.server).map(Daemon::id)
    }

    /// Has etcd forget all that happened before now.
    pub fn compact(&self) -> Result<()> {
        let list: Value = serde_json::from_str(&self.client()?.get("/api/v1/namespaces?limit=1")?)?;
        let body = json!({"revision": list["metadata"]["resourceVersion"], "physical": true}).to_string();
        let mut etcd = self.netns.run(|| TcpStream::connect((Ipv4Addr::LOCALHOST, 2379)))?;
        write!(etcd, "POST /v3/kv/compaction HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
        let mut answer = String::new();
        etcd.read_to_string(&mut answer)?;
        ensure!(answer.starts_with("HTTP/1.0 200"), "etcd did not compact: {answer}");
        Ok(())
    }

    /// A further port of the server, which can fail while kubectl goes on working.
    pub fn open_port(&self, port: u16) -> Result<Relay> {
        let (from, to) = ((API_SERVER, port).into(), (API_SERVER, 6443).into());
        Ok(Relay::start(self.netns.clone(), from, self.netns.clone(), to)?)
    }

    /// Leaves every wire, and goes on running.
    pub fn unplug(&mut self) -> Result<()> {
        self.relays.clear();
        self.netns.ip(&format!("link delete {UPLINK}")).map(drop)
    }

    /// After [`Self::unplug`].
    pub fn plug_into(&self, cluster: &Cluster) -> Result<()> {
        connect(&cluster.wire, "api", &self.netns, API_SERVER)
    }

    /// Also answers, at the same address, on the wire of a second cluster.
    pub fn extend_to(&mut self, cluster: &Cluster) -> Result<()> {
        let entrance = plug_in(&cluster.wire, "api", API_SERVER, false)?;
        let address = (API_SERVER, 6443).into();
        self.relays.push(Relay::start(entrance, address, self.netns.clone(), address)?);
        Ok(())
    }

    /// Also answers on a namespace's loopback address. Returns the administrator's kubeconfig for that.
    pub(crate) fn extend_to_loopback(&self, netns: Arc<Netns>) -> Result<(Relay, PathBuf)> {
        let (from, to) = ((Ipv4Addr::LOCALHOST, 6443).into(), (API_SERVER, 6443).into());
        Ok((Relay::start(netns, from, self.netns.clone(), to)?, self.folder.join("admin-on-loopback")))
    }

    /// From here on, Services with a selector get their slices from the real controller manager.
    pub fn start_slice_controller(&mut self) -> Result<()> {
        self.start_controllers("endpointslice-controller")
    }

    /// Those of the real controller manager that `names` lists, with commas.
    pub fn start_controllers(&mut self, names: &str) -> Result<()> {
        let mut manager = self.program("kube-controller-manager");
        manager.args(["--kubeconfig=admin", &format!("--controllers={names}")]);
        manager.args(["--leader-elect=false", "--secure-port=0", "--root-ca-file=ca.crt"]);
        self.processes.push(Daemon::start(manager, &self.folder.join("manager.log"))?);
        Ok(())
    }

    /// It carries a token that can only list and watch.
    pub fn source(&self) -> Source {
        Source::Kubeconfig(self.folder.join("agent"))
    }

    /// The same rights, for the service account `kube-system/tidegate`.
    pub fn account_kubeconfig(&self) -> PathBuf {
        self.folder.join("account")
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.folder.join("admin")
    }

    /// kubectl, as the administrator.
    pub fn kubectl(&self) -> Command {
        let mut command = self.program("kubectl");
        command.args(["--kubeconfig=admin", "--cache-dir=cache", "--request-timeout=60s"]);
        command
    }

    /// helm, as the administrator, in `kube-system`.
    pub fn helm(&self) -> Command {
        let mut command = self.program("helm");
        command.args(["--kubeconfig=admin", "--namespace=kube-system"]).env("HOME", &self.folder);
        command
    }

    /// The certificate of the server's authority.
    pub fn authority(&self) -> PathBuf {
        self.folder.join("ca.crt")
    }

    /// Applies the objects in order, and then the status of those that have one.
    pub fn apply(&self, objects: &[Value]) -> Result<()> {
        objects.iter().try_for_each(|object| self.client()?.apply(object, ""))?;
        let mut with_status = objects.iter().filter(|object| object.get("status").is_some());
        with_status.try_for_each(|object| self.client()?.apply(object, "/status"))
    }

    /// For Nodes: `create` keeps their status, and server-side apply refuses two addresses of one type.
    pub fn create(&self, objects: &[Value]) -> Result<()> {
        objects.iter().try_for_each(|object| self.client()?.create(object))
    }

    /// With no kubelet to wait for, pods go at once.
    pub fn delete(&self, objects: &[Value]) -> Result<()> {
        objects.iter().try_for_each(|object| self.client()?.delete(object, Some(0)))
    }

    /// With no kubelet to finish the job, pods stay, marked as being deleted.
    pub fn begin_deleting(&self, objects: &[Value]) -> Result<()> {
        objects.iter().try_for_each(|object| self.client()?.delete(object, None))
    }

    fn client(&self) -> Result<&ApiClient> {
        self.client.as_ref().context("the API server was not started")
    }

    fn program(&self, name: impl AsRef<Path>) -> Command {
        let mut command = self.netns.command(self.programs.join(name));
        command.current_dir(&self.folder);
        command
    }
}

fn write_certificates(folder: &Path) -> Result<()> {
    let names = format!("IP:{API_SERVER},IP:{},DNS:kubernetes", SERVICES.host(1));
    let server =
        format!("-CA ca.crt -CAkey ca.key -addext subjectAltName={names} -addext basicConstraints=CA:FALSE");
    for (name, options) in [("ca", ""), ("server", &server)] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
             -keyout {name}.key -out {name}.crt {options}"
        );
        output_of(Command::new("openssl").args(arguments.split_whitespace()).current_dir(folder))?;
    }
    Ok(())
}

fn kubeconfig(folder: &Path, user: &str) -> Value {
    let server = format!("https://{API_SERVER}:6443");
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": folder.join("ca.crt")}}],
        "users": [{"name": user, "user": {"token": user}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
        "current-context": "lab",
    })
}

fn read_only_role() -> [Value; 2] {
    let read = |group: &str, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": "tidegate"},
        "rules": [
            read("", &["services", "pods", "namespaces", "nodes"]),
            read("discovery.k8s.io", &["endpointslices"]),
            read("networking.k8s.io", &["networkpolicies"]),
            read(
                "policy.networking.k8s.io",
                &["clusternetworkpolicies", "adminnetworkpolicies", "baselineadminnetworkpolicies"],
            ),
        ],
    });
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "tidegate"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "tidegate"},
        "subjects": [
            {"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "agent"},
            {"kind": "ServiceAccount", "namespace": "kube-system", "name": "tidegate"},
        ],
    });
    [role, binding]
}
