//! The pods of `files/shop.yaml`, and what they and a host outside must see.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use tidegate_lab::{PATIENCE, Transport, output_of};

use super::guest::{ADDRESS, patiently};
use super::node::Node;

const WEB: &str = "10.96.0.10:80";
pub const FAR: &str = "10.96.0.11:80";
pub const FAR_BACKEND: &str = "node-b";
const WEB_PORT: (Ipv4Addr, u16) = (ADDRESS, 30080);
pub const FAR_PORT: (Ipv4Addr, u16) = (ADDRESS, 30081);
const SERVERS: [&str; 2] = ["web-1", "web-2"];
/// As `ask.sh` logs silence.
const NOBODY: &str = "nobody";

/// Each client, the seconds that it waits for a connection, and who must answer it at each address.
const CLIENTS: [(&str, u32, &[Expected]); 3] = [
    ("client", 10, &[(WEB, &SERVERS)]),
    ("stranger", 3, &[(WEB, &[NOBODY]), (FAR, &[FAR_BACKEND])]),
    // Its first request leaves before kubelet reports its address, so only the gate can stop that one.
    ("confined", 3, &[(FAR, &[NOBODY])]),
];

type Expected = (&'static str, &'static [&'static str]);

pub fn deploy(node: &Node) -> Result<()> {
    let shop = crate::shell::checkout().join("xtask/src/e2e/files/shop.yaml");
    output_of(node.kubectl(&["apply", "--validate=false", "--filename"]).arg(shop))?;
    for name in SERVERS {
        // In the form of the lab's servers.
        let serve = format!("while read -r line; do echo {name} 8080 0.0.0.0:0; done");
        node.add_pod(name, &["nc", "-ll", "-p", "8080", "-e", "busybox", "sh", "-c", &serve], 0)?;
    }
    wait_for_servers(node)?;
    for (name, patience, expected) in CLIENTS {
        let mut arguments = vec!["sh", "-c", include_str!("ask.sh"), "ask"];
        arguments.extend(expected.iter().map(|(target, _)| target));
        node.add_pod(name, &arguments, patience)?;
    }
    clients().into_iter().try_for_each(|name| node.wait_for_pod(name))
}

pub fn clients() -> [&'static str; CLIENTS.len()] {
    CLIENTS.map(|(name, ..)| name)
}

/// Until both answer at the NodePort.
pub fn wait_for_servers(node: &Node) -> Result<()> {
    patiently(|| {
        let seen = (0..20).map(|_| ask(node, WEB_PORT)).collect::<Result<BTreeSet<_>>>()?;
        ensure!(seen.iter().eq(SERVERS), "only {seen:?} answer");
        Ok(())
    })
}

/// Who answers the host outside.
pub fn ask(node: &Node, target: impl Into<SocketAddr>) -> Result<String> {
    Ok(node.cluster.outside.ask(Transport::Tcp, target.into(), PATIENCE)?.answer()?.server)
}

/// How many lines each client has logged.
#[derive(Clone, Copy, Default)]
pub struct Mark([usize; CLIENTS.len()]);

impl Mark {
    pub fn now(node: &Node) -> Result<Self> {
        let [client, stranger, confined] = clients().map(|name| node.log(name).map(|log| log.len()));
        Ok(Self([client?, stranger?, confined?]))
    }

    /// Leaves out the requests that are under way.
    pub fn next(node: &Node) -> Result<Self> {
        Ok(Self(Self::now(node)?.0.map(|lines| lines + 1)))
    }

    pub fn requests_since(self, earlier: Self) -> usize {
        self.0.iter().sum::<usize>() - earlier.0.iter().sum::<usize>()
    }
}

/// Since the mark, each client has had every answer that it should, and no other.
pub fn check_pods(node: &Node, since: Mark) -> Result<()> {
    for ((name, _, expected), seen_before) in CLIENTS.into_iter().zip(since.0) {
        let each =
            |&(target, servers): &Expected| servers.iter().map(move |server| format!("{target}={server}"));
        let expected: BTreeSet<_> = expected.iter().flat_map(each).collect();
        let seen = patiently(|| {
            let seen: BTreeSet<_> = node.log(name)?.into_iter().skip(seen_before).collect();
            ensure!(!seen.is_subset(&expected) || seen == expected, "{name} has only seen {seen:?}");
            Ok(seen)
        })?;
        ensure!(seen == expected, "{name} has seen {seen:?}, and should have seen {expected:?}");
    }
    Ok(())
}

/// No client's present container has ever had an answer that a policy denies it.
pub fn check_denied_from_the_start(node: &Node) -> Result<()> {
    for (name, _, expected) in CLIENTS {
        for (target, _) in expected.iter().filter(|(_, servers)| *servers == [NOBODY]) {
            let leak =
                node.log(name)?.into_iter().find(|line| line.starts_with(target) && !line.ends_with(NOBODY));
            ensure!(leak.is_none(), "{name} has seen {leak:?}");
        }
    }
    Ok(())
}

/// Does `work` while the host outside asks both NodePorts, on lasting connections and new ones. Returns the
/// number of requests, or fails if one was lost.
pub fn asking_from_outside(node: &Node, work: impl FnOnce() -> Result<()>) -> Result<usize> {
    const PAUSE: Duration = Duration::from_millis(200);
    let (outside, targets) = (node.cluster.outside.as_client(), [WEB_PORT, FAR_PORT].map(SocketAddr::from));
    let lasting = targets.iter().map(|&target| outside.open(Transport::Tcp, None, target));
    let lasting = lasting.collect::<Result<Vec<_>>>()?;
    let round = move || {
        for (connection, target) in lasting.iter().zip(targets) {
            connection.ask(PATIENCE)?.answer()?;
            outside.ask(Transport::Tcp, target, PATIENCE)?.answer()?;
        }
        anyhow::Ok(2 * targets.len())
    };
    let mut requests = round()?;
    let (working, done) = mpsc::channel::<()>();
    let asker = thread::spawn(move || {
        while done.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
            requests += round()?;
        }
        anyhow::Ok(requests + round()?)
    });
    work()?;
    drop(working);
    asker
        .join()
        .expect("asking does not panic")
        .map_err(|error| error.context("a request from outside was lost"))
}
