//! What every installed binary must do.

use std::collections::BTreeSet;
use std::fs;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use tidegate_lab::address::{Node, SERVICES};
use tidegate_lab::objects::{self, Edit};
use tidegate_lab::{Agent, Cluster, Daemon, Outcome, SILENCE, Source, TIMEOUT, Transport, output_of};

const PODS: [(&str, &str); 4] =
    [("web-1", "web"), ("web-2", "web"), ("client", "client"), ("stranger", "stranger")];

pub fn balances_and_filters(cluster: &Cluster, binary: &Path) -> Result<()> {
    let folder = cluster.folder().join("manifests");
    fs::create_dir(&folder)?;
    fs::write(folder.join("shop.yaml"), include_str!("shop.yaml"))?;
    let mut pods = Vec::new();
    for (number, (name, app)) in (11..).zip(PODS) {
        let address = Node::A.pods().host(number);
        pods.push(cluster.add_pod(name, Node::A, address)?);
        let object = objects::pod(name, [address]).label("app", app).on_node(Node::A.name());
        fs::write(folder.join(name).with_extension("json"), object.to_string())?;
    }
    let mut agent = Agent::new(cluster, Node::A, binary, Source::Manifests(folder));
    agent.start()?;
    agent.wait_ready()?;

    let (client, stranger, web) = (&pods[2], &pods[3], (SERVICES.host(10), 80).into());
    let servers = (0..40).map(|_| Ok(client.ask(Transport::Tcp, web, TIMEOUT)?.answer()?.server));
    assert_eq!(servers.collect::<Result<BTreeSet<_>>>()?, ["web-1", "web-2"].map(String::from).into());
    assert_eq!(stranger.ask(Transport::Tcp, web, SILENCE)?, Outcome::Silence);
    stranger.ask(Transport::Tcp, (client.address, 80).into(), TIMEOUT)?.answer()?;
    Ok(())
}

/// The agent calls on an API server that only DNS knows. `etc` is its `/etc`.
pub fn resolves_names(cluster: &Cluster, binary: &Path, etc: &Path) -> Result<()> {
    const HERE: Ipv4Addr = Ipv4Addr::LOCALHOST;
    fs::create_dir_all(etc)?;
    fs::write(etc.join("resolv.conf"), format!("nameserver {HERE}\n"))?;
    let netns = &cluster.node(Node::B).netns;
    let (dns, server) =
        netns.run(|| anyhow::Ok((UdpSocket::bind((HERE, 53))?, TcpListener::bind((HERE, 6443))?)))?;
    dns.set_nonblocking(true)?;
    server.set_nonblocking(true)?;

    // The image trusts no authority, and the client starts only with one.
    let certificate = "req -x509 -newkey ed25519 -nodes -subj /CN=ca -keyout ca.key -out ca.crt";
    output_of(Command::new("openssl").args(certificate.split(' ')).current_dir(cluster.folder()))?;
    let mut agent = Agent::new(cluster, Node::B, binary, Source::Manifests(etc.into())).command("agent");
    agent.args(["--node-name", Node::B.name(), "--master=http://api.lab.test:6443"]);
    agent.env("SSL_CERT_FILE", cluster.folder().join("ca.crt"));
    Daemon::start(agent, &cluster.folder().join("resolving.log"))?.wait_until(|| {
        let mut query = [0; 512];
        while let Ok((length, asker)) = dns.recv_from(&mut query) {
            dns.send_to(&answer(&query[..length], HERE)?, asker)?;
        }
        Ok(server.accept().map(drop)?)
    })
}

/// One record to a question for an IPv4 address, and none to any other.
fn answer(query: &[u8], address: Ipv4Addr) -> Result<Vec<u8>> {
    const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];
    const NAME_OF_QUESTION: [u8; 2] = [0xc0, 12];
    ensure!(query.len() > 12, "this is no DNS query");
    let mut answer = query.to_vec();
    answer[2..4].copy_from_slice(&[0x81, 0x80]);
    if query.ends_with(&TYPE_A_CLASS_IN) {
        answer[7] = 1;
        answer.extend(
            [&NAME_OF_QUESTION[..], &TYPE_A_CLASS_IN, &[0, 0, 0, 60, 0, 4], &address.octets()].concat(),
        );
    }
    Ok(answer)
}
