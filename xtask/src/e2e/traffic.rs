//! The pods of `files/shop.yaml`, and what they and a host outside must see.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_lab::{Outcome, TIMEOUT, Transport};

use super::guest::{Place, patiently};
use super::site::Site;

const WEB: &str = "10.96.0.10:80";
/// Each request begins with a lookup, which CoreDNS answers from the other node.
const WEB_BY_NAME: &str = "web:80";
pub const FAR: &str = "10.96.0.11:80";
pub const FAR_BACKEND: &str = "node-b";
pub const WEB_PORT: u16 = 30080;
pub const FAR_PORT: u16 = 30081;
pub const ROLLING_PORT: u16 = 30082;
/// One on each node.
const SERVERS: [&str; 2] = ["web-1", "web-2"];
/// As `ask.sh` logs silence.
const NOBODY: &str = "nobody";

/// Each client, its node, the seconds that it waits for a connection, and who must answer it at each address.
const CLIENTS: [(&str, Place, u32, &[Expected]); 3] = [
    ("client", Place::FIRST, 10, &[(WEB_BY_NAME, &SERVERS)]),
    ("stranger", Place::SECOND, 3, &[(WEB, &[NOBODY]), (FAR, &[FAR_BACKEND])]),
    // Its first request leaves before kubelet reports its address, so only the gate can stop that one.
    ("confined", Place::FIRST, 3, &[(FAR, &[NOBODY])]),
];

type Expected = (&'static str, &'static [&'static str]);

pub fn deploy(site: &Site) -> Result<()> {
    ["shop.yaml", "dns.yaml"].into_iter().try_for_each(|file| site.apply(file))?;
    for (name, place) in SERVERS.into_iter().zip(Place::BOTH) {
        // In the form of the lab's servers.
        let serve = format!("while read -r line; do echo {name} 8080 0.0.0.0:0; done");
        site.add_pod(name, place, &["nc", "-ll", "-p", "8080", "-e", "busybox", "sh", "-c", &serve], 0)?;
    }
    wait_for_servers(site)?;
    site.await_rollout("default", "deployment/coredns")?;
    for (name, place, timeout, expected) in CLIENTS {
        let mut arguments = vec!["sh", "-c", include_str!("ask.sh"), "ask"];
        arguments.extend(expected.iter().map(|(target, _)| target));
        site.add_pod(name, place, &arguments, timeout)?;
    }
    CLIENTS.into_iter().try_for_each(|(name, ..)| site.wait_for_pod(name))
}

/// Until both answer at each node's NodePort.
pub fn wait_for_servers(site: &Site) -> Result<()> {
    Place::BOTH.into_iter().try_for_each(|place| {
        patiently(|| {
            let seen = (0..20).map(|_| ask(site, place, WEB_PORT)).collect::<Result<BTreeSet<_>>>()?;
            ensure!(seen.iter().eq(SERVERS), "only {seen:?} answer");
            Ok(())
        })
    })
}

/// Who answers the host outside.
pub fn ask(site: &Site, place: Place, port: u16) -> Result<String> {
    Ok(site.cluster.outside.ask(Transport::Tcp, (place.address(), port).into(), TIMEOUT)?.answer()?.server)
}

/// How many lines each client has logged.
#[derive(Clone, Copy, Default)]
pub struct Mark([usize; CLIENTS.len()]);

impl Mark {
    pub fn now(site: &Site) -> Result<Self> {
        let [client, stranger, confined] =
            CLIENTS.map(|(name, place, ..)| site.log(name, place).map(|log| log.len()));
        Ok(Self([client?, stranger?, confined?]))
    }

    /// Leaves out the requests that are under way.
    pub fn next(site: &Site) -> Result<Self> {
        Ok(Self(Self::now(site)?.0.map(|lines| lines + 1)))
    }

    pub fn requests_since(self, earlier: Self) -> usize {
        self.0.iter().sum::<usize>() - earlier.0.iter().sum::<usize>()
    }
}

/// Since the mark, each client has had every answer that it should, and no other.
pub fn check_pods(site: &Site, since: Mark) -> Result<()> {
    for ((name, place, _, expected), seen_before) in CLIENTS.into_iter().zip(since.0) {
        let each =
            |&(target, servers): &Expected| servers.iter().map(move |server| format!("{target}={server}"));
        let expected: BTreeSet<_> = expected.iter().flat_map(each).collect();
        let seen = patiently(|| {
            let seen: BTreeSet<_> = site.log(name, place)?.into_iter().skip(seen_before).collect();
            ensure!(!seen.is_subset(&expected) || seen == expected, "{name} has only seen {seen:?}");
            Ok(seen)
        })?;
        ensure!(seen == expected, "{name} has seen {seen:?}, and should have seen {expected:?}");
    }
    Ok(())
}

/// No client's present container has ever had an answer that a policy denies it.
pub fn check_denied_from_the_start(site: &Site) -> Result<()> {
    for (name, place, _, expected) in CLIENTS {
        for (target, _) in expected.iter().filter(|(_, servers)| *servers == [NOBODY]) {
            let leak = site
                .log(name, place)?
                .into_iter()
                .find(|line| line.starts_with(target) && !line.ends_with(NOBODY));
            ensure!(leak.is_none(), "{name} has seen {leak:?}");
        }
    }
    Ok(())
}

/// Does `work` while the host outside asks these NodePorts of both nodes on new connections, and the `lasting` ones on
/// one connection each. Returns who answered each request, or fails if one was lost.
pub fn asking_from_outside(
    site: &Site,
    [new, lasting]: [&[u16]; 2],
    work: impl FnOnce() -> Result<()>,
) -> Result<Vec<String>> {
    const PAUSE: Duration = Duration::from_millis(200);
    let outside = site.cluster.outside.as_client();
    let on_both = |ports: &[u16]| {
        Vec::from_iter(
            ports.iter().flat_map(|&port| Place::BOTH.map(|it| SocketAddr::from((it.address(), port)))),
        )
    };
    let open = |target| anyhow::Ok((target, outside.open(Transport::Tcp, None, target)?));
    let (new, lasting) = (on_both(new), on_both(lasting).into_iter().map(open).collect::<Result<Vec<_>>>()?);
    let round = move || {
        let again =
            lasting.iter().map(|(target, connection)| ("a lasting", *target, connection.ask(TIMEOUT)));
        let anew = new.iter().map(|&target| ("a new", target, outside.ask(Transport::Tcp, target, TIMEOUT)));
        let server = |(kind, target, outcome): (_, _, Result<Outcome>)| {
            Ok(outcome?.answer().with_context(|| format!("{kind} connection to {target}"))?.server)
        };
        again.chain(anew).map(server).collect::<Result<Vec<_>>>()
    };
    let mut servers = round()?;
    let (working, done) = mpsc::channel::<()>();
    let asker = thread::spawn(move || {
        while done.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
            servers.extend(round()?);
        }
        anyhow::Ok([servers, round()?].concat())
    });
    work()?;
    drop(working);
    asker.join().expect("asking does not panic").context("a request from outside was lost")
}
