//! The kubeconfigs, proxies and lists that client-go copes with. kubectl judges each, and `doctor` must agree.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::{API_SERVER, Node};
use tidegate_lab::{Agent, ApiServer, Cluster, Daemon, Source, Xdp, eventually, output_of, tidegate_binary};
use tidegate_scenarios::on_small_node;

/// An address of the server that only a proxy beside it can reach.
const HIDDEN: &str = "https://192.0.2.7:6443";

const KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

struct Site {
    api: ApiServer,
    cluster: Cluster,
}

#[test]
fn what_kubectl_can_use_the_agent_can() -> Result<()> {
    let cluster = Cluster::new(Xdp::Off)?;
    let mut site = Site { api: ApiServer::new(&cluster)?, cluster };
    site.openssl(&format!(
        "req -x509 {KEY} -subj /CN=own -addext subjectAltName=DNS:own -keyout own.key -out own.crt"
    ))?;
    // Without its cache, the server forgets old lists as soon as etcd does.
    let flags = ["--client-ca-file=ca.crt", "--tls-sni-cert-key=own.crt,own.key:own", "--watch-cache=false"];
    site.api.flags = flags.map(String::from).into();
    site.api.start()?;
    site.kubeconfigs().context("kubeconfigs")?;
    site.proxies().context("proxies")?;
    site.rotation().context("rotation")?;
    site.renewal_by_plugin().context("plugin")?;
    site.expiring_pages().context("paging")
}

impl Site {
    fn file(&self, name: &str) -> PathBuf {
        self.api.folder.join(name)
    }

    fn openssl(&self, line: &str) -> Result<String> {
        output_of(Command::new("openssl").args(line.split(' ')).current_dir(&self.api.folder))
    }

    /// With no extensions, and so of version 1, as many guides make them.
    fn issue(&self, user: &str) -> Result<()> {
        self.openssl(&format!("req -new {KEY} -subj /CN={user} -keyout {user}.key -out {user}.csr"))?;
        let sign = format!("x509 -req -in {user}.csr -CA ca.crt -CAkey ca.key -out {user}.crt");
        // OpenSSL 3.2 has to be told.
        self.openssl(&format!("{sign} -x509v1")).or_else(|_| self.openssl(&sign))?;
        ensure!(self.openssl(&format!("x509 -in {user}.crt -text"))?.contains("Version: 1"));
        Ok(())
    }

    /// `cluster` is laid over the usual one. Paths are relative to the file.
    fn write_kubeconfig(&self, cluster: Value, user: Value) -> Result<PathBuf> {
        let mut whole =
            json!({"server": format!("https://{API_SERVER}:6443"), "certificate-authority": "ca.crt"});
        cluster.as_object().into_iter().flatten().for_each(|(key, value)| whole[key] = value.clone());
        let file = json!({
            "clusters": [{"name": "c", "cluster": whole}], "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}], "current-context": "x",
        });
        fs::write(self.file("trial"), file.to_string())?;
        Ok(self.file("trial"))
    }

    /// `words` are variables, or the one that stands for `--master`. With a `complaint`, both must fail.
    fn judge(
        &self,
        cluster: Value,
        user: Value,
        words: &[(&str, &str)],
        complaint: Option<&str>,
    ) -> Result<()> {
        let kubeconfig = self.write_kubeconfig(cluster, user)?;
        let command = |program: PathBuf, line: &str, server_flag: &str| {
            let mut command = self.cluster.node(Node::A).netns.command(program);
            command.args(line.split(' ')).arg("--kubeconfig").arg(&kubeconfig);
            command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
            for &(name, value) in words {
                if name == "master" {
                    command.args([server_flag, value])
                } else {
                    command.env(name, value)
                };
            }
            command.output()
        };
        let theirs = command(self.api.programs.join("kubectl"), "get --raw=/api/v1/services", "--server")?;
        let report = command(tidegate_binary()?, "doctor -o json", "--master")?;
        let report: Value = serde_json::from_slice(&report.stdout).with_context(|| format!("{report:?}"))?;
        let ours = report["checks"].as_array().into_iter().flatten().find(|it| it["check"] == "api-server");
        let ours = ours.context("no such check")?.to_string();
        let case = format!("{} with {words:?}", fs::read_to_string(&kubeconfig)?);
        ensure!(theirs.status.success() == complaint.is_none(), "kubectl differs on {case}: {theirs:?}");
        ensure!(
            ours.contains(complaint.unwrap_or(r#""result":"ok""#)) && !ours.contains("secret"),
            "{case}: {ours}"
        );
        Ok(())
    }

    fn kubeconfigs(&self) -> Result<()> {
        self.issue("agent")?;
        fs::write(self.file("token"), "agent\r\n")?;
        fs::write(
            self.file("both.pem"),
            [fs::read(self.file("agent.crt"))?, fs::read(self.file("agent.key"))?].concat(),
        )?;
        let data = |file| self.openssl(&format!("base64 -A -in {file}"));
        let (usual, token, server) = (json!({}), json!({"token": "agent"}), format!("{API_SERVER}:6443"));
        let credential = r#"{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "agent"}}"#;
        let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never", "command": "echo", "args": [credential]});
        for (user, complaint) in [
            (json!({"tokenFile": "token"}), None),
            (json!({"tokenFile": "token", "token": "older"}), None),
            (
                json!({"token": "agent", "tokenFile": "", "client-certificate": "", "client-key-data": ""}),
                None,
            ),
            (json!({"client-certificate": "agent.crt", "client-key": "agent.key"}), None),
            (json!({"client-certificate": "both.pem", "client-key": "both.pem"}), None),
            (
                json!({"client-certificate-data": data("agent.crt")?, "client-key-data": data("agent.key")?}),
                None,
            ),
            (json!({"exec": plugin}), None),
            (json!({"tokenFile": "absent"}), Some("tokenFile: cannot read")),
            (
                json!({"client-certificate": "agent.crt", "client-key": "own.key"}),
                Some("it is not the key of"),
            ),
            (json!({"token": "wrong"}), Some("refused the credentials")),
        ] {
            self.judge(usual.clone(), user, &[], complaint)?;
        }
        for (cluster, complaint) in [
            (json!({"certificate-authority": "own.crt", "tls-server-name": "own"}), None),
            (json!({"certificate-authority": "", "certificate-authority-data": data("server.crt")?}), None),
            (json!({"certificate-authority": null, "insecure-skip-tls-verify": true}), None),
            (json!({"tls-server-name": "own"}), Some("is not one of the authorities")),
            (json!({"certificate-authority": "own.crt"}), Some("UnknownIssuer")),
            (
                json!({"certificate-authority": "server.crt", "tls-server-name": "other"}),
                Some("--api-tls-name"),
            ),
            (json!({"server": null}), Some("pass --master")),
        ] {
            self.judge(cluster, token.clone(), &[], complaint)?;
        }
        self.judge(json!({"server": null}), token, &[("master", &format!("https://{server}"))], None)
    }

    fn proxies(&self) -> Result<()> {
        self.api.netns.ip("address add 192.0.2.7/32 dev lo")?;
        fs::write(self.file("proxy.conf"), "Port 3128\nBasicAuth user secret\n")?;
        let mut proxy = self.api.netns.command("tinyproxy");
        proxy.args(["-d", "-c"]).arg(self.file("proxy.conf"));
        let mut proxy = Daemon::start(proxy, &self.file("proxy.log"))?;
        proxy
            .wait_until(|| Ok(self.api.netns.run(|| TcpStream::connect((API_SERVER, 3128))).map(drop)?))?;

        let [live, dead] = [3128, 1].map(|port| format!("http://user:secret@{API_SERVER}:{port}"));
        let hidden = json!({"server": HIDDEN, "tls-server-name": "kubernetes"});
        let own = json!({"server": HIDDEN, "tls-server-name": "kubernetes", "proxy-url": live});
        for (cluster, words, complaint) in [
            (&hidden, &[("HTTPS_PROXY", &*live), ("NO_PROXY", "localhost,.svc,,10.0.0.0/8")][..], None),
            (&json!({}), &[("https_proxy", &dead), ("no_proxy", "a, 192.168.0.0/16")], None),
            (&json!({}), &[("HTTPS_PROXY", "http://no url"), ("NO_PROXY", "*")], None),
            (&json!({}), &[("HTTP_PROXY", &dead), ("ALL_PROXY", &dead)], None),
            (
                &json!({}),
                &[("HTTPS_PROXY", &dead), ("NO_PROXY", "192.168.100.200:443")],
                Some("through the proxy"),
            ),
            (
                &json!({}),
                &[
                    ("HTTPS_PROXY", &live),
                    ("NO_PROXY", "192.168.100.200"),
                    ("master", "https://192.168.100.200:6443"),
                ],
                None,
            ),
            (&own, &[("HTTPS_PROXY", &dead), ("NO_PROXY", "*")], None),
        ] {
            self.judge(cluster.clone(), json!({"token": "agent"}), words, complaint)?;
        }
        Ok(())
    }

    fn agent(&self, kubeconfig: PathBuf) -> Result<Agent> {
        let mut agent = on_small_node(Agent::new(
            &self.cluster,
            Node::A,
            &tidegate_binary()?,
            Source::Kubeconfig(kubeconfig),
        ));
        agent.start().map(|()| agent)
    }

    /// The first certificate has no rights, and its connections stay open.
    fn rotation(&self) -> Result<()> {
        self.issue("nobody")?;
        let user = json!({"client-certificate": "nobody.crt", "client-key": "nobody.key"});
        let mut agent = self.agent(self.write_kubeconfig(json!({}), user)?)?;
        eventually(|| agent.log()?.find(r#"User "nobody" cannot"#).context("it has not been refused"))?;
        for part in ["crt", "key"] {
            fs::copy(self.file(&format!("agent.{part}")), self.file(&format!("nobody.{part}")))?;
        }
        agent.wait_ready()
    }

    /// Its first answer is refused, its second run fails, and its third has a certificate.
    fn renewal_by_plugin(&self) -> Result<()> {
        let version = "client.authentication.k8s.io/v1";
        let pem = |file| fs::read_to_string(self.file(file));
        let certificate =
            json!({"clientCertificateData": pem("agent.crt")?, "clientKeyData": pem("agent.key")?});
        for (run, status) in [(1, json!({"token": "wrong\n"})), (3, certificate)] {
            let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
            fs::write(self.file(&format!("answer-{run}")), answer.to_string())?;
        }
        let script =
            r#"cd "$FOLDER"; echo >> runs; runs=$(wc -l < runs); cat answer-$((runs > 3 ? 3 : runs))"#;
        let folder = json!({"name": "FOLDER", "value": self.api.folder});
        let plugin = json!({"apiVersion": version, "command": "sh", "args": ["-c", script], "env": [folder]});
        self.agent(self.write_kubeconfig(json!({}), json!({"exec": plugin}))?)?.wait_ready()
    }

    /// etcd forgets its history between any two pages.
    fn expiring_pages(&self) -> Result<()> {
        let namespace = |number| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": format!("n{number}")}});
        self.api.create(&Vec::from_iter((0..260).map(namespace)))?;
        let mut plain = self.api.kubectl();
        plain.args(["proxy", "--port=8001", "--accept-hosts=.*"]);
        let mut plain = Daemon::start(plain, &self.file("plain.log"))?;
        let connect = || self.api.netns.run(|| TcpStream::connect("127.0.0.1:8001"));
        plain.wait_until(|| Ok(connect().map(drop)?))?;
        let pass_on = |client: TcpStream| {
            let head =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = Vec::from_iter(head).join("\r\n");
            if head.contains("continue=") {
                self.api.create(&[namespace(fastrand::u32(1000..))])?;
                self.api.compact()?;
            }
            let mut server = connect()?;
            write!(server, "{head}\r\nConnection: close\r\n\r\n")?;
            anyhow::Ok(io::copy(&mut server, &mut &client)?)
        };

        let listener = self.api.netns.run(|| TcpListener::bind((API_SERVER, 8080)))?;
        let kubeconfig =
            self.write_kubeconfig(json!({"server": format!("http://{API_SERVER}:8080")}), json!({}))?;
        thread::scope(|scope| {
            scope.spawn(|| {
                listener.incoming().map_while(Result::ok).for_each(|it| drop(scope.spawn(|| pass_on(it))))
            });
            let expired = self.agent(kubeconfig).and_then(|mut agent| {
                agent.wait_ready()?;
                agent.metrics()?.sum(r#"tidegate_api_failures_total{reason="expired"}"#)
            });
            // These two end the threads.
            drop(plain);
            socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both)?;
            ensure!(expired? >= 1, "no page has expired");
            Ok(())
        })
    }
}
