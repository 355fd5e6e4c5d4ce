//! The start-up taint, with a real API server.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::{API_SERVER, Node};
use tidegate_lab::{Agent, ApiServer, Cluster, Daemon, Netns, Xdp, eventually, output_of, tidegate_binary};

const KEY: &str = "example.org/starting";
const PLAIN_PORT: u16 = 8001;

#[test]
fn the_taint_goes_once_the_node_is_programmed_and_others_stay() -> Result<()> {
    let cluster = Cluster::new(Xdp::Off)?;
    let mut api = ApiServer::new(&cluster)?;
    api.start()?;
    let taints = [(KEY, "NoSchedule"), ("earlier", "NoSchedule"), (KEY, "NoExecute")]
        .map(|(key, effect)| json!({"key": key, "effect": effect}));
    api.create(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-a"}, "spec": {"taints": taints}})])?;
    let kubectl = |line: &str| output_of(api.kubectl().args(line.split(' ')));
    let keys = || kubectl("get node node-a -o jsonpath={.spec.taints[*].key}");
    let before = keys()?;

    // In plain HTTP, a request can be recognised on its way.
    let mut proxy = api.kubectl();
    proxy.args(["--kubeconfig=agent", "proxy", "--accept-hosts=.*"]);
    proxy.args([format!("--address={API_SERVER}"), format!("--port={PLAIN_PORT}")]);
    let _proxy = Daemon::start(proxy, &cluster.folder().join("proxy.log"))?;
    let node = &cluster.node(Node::A).netns;
    eventually(|| Ok(node.run(|| TcpStream::connect((API_SERVER, PLAIN_PORT)))?))?;
    let patches = hold_patches(node)?;

    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, api.source());
    agent.flags = vec![format!("--startup-taint={KEY}"), format!("--master=http://127.0.0.1:{PLAIN_PORT}")];
    let problems = |agent: &Agent| {
        let status: Value = serde_json::from_str(&output_of(agent.command("status").args(["-o", "json"]))?)?;
        anyhow::Ok(status["problems"].to_string())
    };
    let await_problem = |agent: &Agent, part: &str| {
        eventually(|| {
            let problems = problems(agent)?;
            ensure!(problems.contains(part), "no `{part}` in {problems}");
            Ok(problems)
        })
    };

    // An agent that cannot list is not programmed, and does not even try.
    kubectl("patch clusterrolebinding tidegate --type=merge -p {\"subjects\":[]}")?;
    agent.start()?;
    assert!(!await_problem(&agent, "cannot watch")?.contains("taint"));
    kubectl("create clusterrolebinding again --clusterrole=tidegate --user=agent")?;
    agent.wait_ready()?;
    await_problem(&agent, "grant get and patch on nodes")?;
    assert_eq!((keys()?, agent.health("/readyz")?), (before.clone(), 200));

    kubectl("create clusterrole untaint --verb=get,patch --resource=nodes")?;
    kubectl("create clusterrolebinding untaint --clusterrole=untaint --user=agent")?;
    let held = patches.recv_timeout(Duration::from_secs(60))?;
    kubectl("taint node node-a meanwhile:NoSchedule")?;
    drop((held, patches));
    eventually(|| {
        let (keys, problems) = (keys()?, problems(&agent)?);
        ensure!(!keys.contains(KEY) && !problems.contains("taint"), "{keys}; {problems}");
        Ok(())
    })?;
    let mut others = before.split(' ').filter(|key| *key != KEY).chain(["meanwhile"]);
    let after = keys()?;
    assert!(others.all(|key| after.contains(key)), "{before} became {after}");
    Ok(())
}

/// Relays the node's own plain port to the API server's. A patch waits until what is received for it is dropped.
fn hold_patches(node: &Netns) -> io::Result<Receiver<Sender<()>>> {
    let (announce, patches) = mpsc::channel();
    node.run(|| {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PLAIN_PORT))?;
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let announce = announce.clone();
                thread::spawn(move || relay(client, &announce));
            }
        });
        Ok(patches)
    })
}

fn relay(mut client: TcpStream, announce: &Sender<Sender<()>>) -> io::Result<()> {
    let mut server = TcpStream::connect((API_SERVER, PLAIN_PORT))?;
    let (mut answers, mut back) = (server.try_clone()?, client.try_clone()?);
    thread::spawn(move || io::copy(&mut answers, &mut back).and_then(|_| back.shutdown(Shutdown::Both)));
    let mut buffer = [0; 4096];
    while let length @ 1.. = client.read(&mut buffer)? {
        if buffer[..length].starts_with(b"PATCH ") {
            let (hold, released) = mpsc::channel();
            drop(announce.send(hold));
            let _ = released.recv();
        }
        server.write_all(&buffer[..length])?;
    }
    server.shutdown(Shutdown::Both)
}
