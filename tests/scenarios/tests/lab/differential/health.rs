//! What load balancers and probes are told.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::address::{Node, in_family};
use tidegate_lab::{Family, Host, TIMEOUT, Xdp, eventually, output_of};
use tidegate_scenarios::Twins;

#[derive(Debug, PartialEq)]
struct Page {
    status: u16,
    headers: BTreeMap<String, String>,
    body: Value,
}

#[test]
fn node_health_reads_alike() -> Result<()> {
    let mut twins = Twins::new(Xdp::Off)?;
    twins.play("{pods: {web: {node: a}}, services: {web: {type: LoadBalancer, backends: [web], spec: {externalTrafficPolicy: Local}}}}")?;
    let compare_all = |twins: &Twins, healthz: u16| {
        for family in Family::ALL {
            let address = (in_family(family, Node::A.address()), 10256).into();
            for (path, status) in [("/healthz", healthz), ("/livez", 200), ("/other", 404)] {
                let page = same_page(twins, "outside", address, path)?;
                ensure!(page.as_ref().is_some_and(|page| page.status == status), "{path}: {page:?}");
            }
        }
        compare_service(twins, "web")
    };
    eventually(|| compare_all(&twins, 200))?;

    let metrics = (Ipv4Addr::LOCALHOST, 10249).into();
    same_page(&twins, "node-a", metrics, "/healthz")?;
    same_page(&twins, "node-a", metrics, "/proxyMode")?.context("/proxyMode is refused")?;

    let taint = ["taint", "node", "node-a", "ToBeDeletedByClusterAutoscaler=1:NoSchedule"];
    output_of(twins.lab.api()?.kubectl().args(taint))?;
    eventually(|| compare_all(&twins, 503))
}

/// The Service's `healthCheckNodePort`, on both nodes and in both families.
pub fn compare_service(twins: &Twins, service: &str) -> Result<()> {
    for (node, family) in Node::ALL.into_iter().flat_map(|node| Family::ALL.map(|family| (node, family))) {
        let address = (in_family(family, node.address()), twins.health_port(service)).into();
        same_page(twins, "outside", address, "/any/path")?;
    }
    Ok(())
}

fn same_page(twins: &Twins, client: &str, address: SocketAddr, path: &str) -> Result<Option<Page>> {
    let [proxy, ours] = twins.sides().map(|hosts| get(hosts.get(client)?, address, path));
    let (proxy, ours) = (proxy.context("with kube-proxy")?, ours.context("with Tidegate")?);
    ensure!(proxy == ours, "{address}{path} differs\n  kube-proxy: {proxy:?}\n  Tidegate:   {ours:?}");
    Ok(ours)
}

/// Nothing if the connection is refused.
fn get(client: &Host, address: SocketAddr, path: &str) -> Result<Option<Page>> {
    let mut stream = match client.netns.run(|| TcpStream::connect_timeout(&address, TIMEOUT)) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok(None),
        connected => connected?,
    };
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;

    let (head, body) = response.split_once("\r\n\r\n").context("the response has no body")?;
    let headers = head.lines().filter_map(|line| line.split_once(": "));
    let headers = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    // These follow from the clock, and from the spacing of JSON.
    let headers = headers.filter(|(name, _)| name != "date" && name != "content-length").collect();
    let mut body = serde_json::from_str(body).unwrap_or_else(|_| body.into());
    blank_times(&mut body);
    let status = head.split(' ').nth(1).context("the response has no status")?.parse()?;
    Ok(Some(Page { status, headers, body }))
}

fn blank_times(value: &mut Value) {
    for (key, field) in value.as_object_mut().into_iter().flatten() {
        if field.is_string() && ["lastUpdated", "currentTime"].contains(&key.as_str()) {
            *field = "a time".into();
        }
        blank_times(field);
    }
}
