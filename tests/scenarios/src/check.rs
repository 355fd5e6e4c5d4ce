//! One line under `expect`, and what it means for one family and transport.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tidegate_lab::address::in_family;
use tidegate_lab::{Family, Transport};

use crate::world::World;

/// `CLIENT[:PORT] -> TARGET:PORT[/tcp|/udp] [in 4|6] [on NAME] = RESULT`
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Check {
    text: String,
    pub client: String,
    pub client_port: Option<u16>,
    /// The arrow is `<-`: the server sends first, on a connection that is already open.
    pub server_speaks: bool,
    target: String,
    port: u16,
    transports: Vec<Transport>,
    /// Tried in this family alone: 4 or 6.
    family: Option<u8>,
    /// The name of a connection that stays open from its first mention to the end of the story.
    pub held: Option<String>,
    pub expected: Expected,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Expected {
    /// `SERVER[:PORT]... [from HOST]`: all of these answer, and no others.
    Answered { servers: Vec<(String, Option<u16>)>, from: Option<String> },
    /// `one of SERVER...`: the same one answers every time.
    Sticky(Vec<String>),
    /// By the load balancer's source ranges.
    Filtered,
    /// By a `Local` traffic policy, with every endpoint on another node.
    Stranded,
    /// The Service has no endpoints.
    Refused,
    /// By policy.
    Dropped,
    /// Tidegate does not know the address, and nobody else answers for it.
    Ignored,
}

impl Check {
    /// Whether another cluster, or another try, should show the same.
    pub fn is_repeatable(&self) -> bool {
        self.held.is_none() && self.client_port.is_none() && !matches!(self.expected, Expected::Sticky(_))
    }
}

impl Expected {
    pub fn is_silence(&self) -> bool {
        matches!(self, Self::Dropped | Self::Filtered | Self::Stranded | Self::Ignored)
    }
}

impl TryFrom<String> for Check {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let (connection, result) = text.split_once(" = ").context("` = RESULT` is missing")?;
        let (connection, held) = split_optional(connection, " on ");
        let (connection, family) = split_optional(connection, " in ");
        let family = family.map(|family| family.parse()).transpose()?;
        ensure!(matches!(family, None | Some(4 | 6)), "`in` takes 4 or 6");
        let [client, arrow @ ("->" | "<-"), target] = connection.split(' ').collect::<Vec<_>>()[..] else {
            bail!("`{connection}` is not `CLIENT -> TARGET:PORT`");
        };
        ensure!(arrow == "->" || held.is_some(), "`<-` needs an open connection: add `on NAME`");
        let (client, client_port) = split_port(client)?;
        let (target, transports) = split_transports(target)?;
        let (target, port) = split_port(target)?;
        let expected = match split_optional(result, " from ") {
            ("refused", None) => Expected::Refused,
            ("dropped", None) => Expected::Dropped,
            ("filtered", None) => Expected::Filtered,
            ("stranded", None) => Expected::Stranded,
            (result, None) if result.starts_with("one of ") => {
                Expected::Sticky(result.split(' ').skip(2).map(String::from).collect())
            }
            ("ignored", None) => Expected::Ignored,
            (servers, from) => Expected::Answered {
                servers: servers.split(' ').map(split_port).collect::<Result<_>>()?,
                from,
            },
        };
        let (port, server_speaks) = (port.context("the target has no port")?, arrow == "<-");
        Ok(Self {
            client,
            client_port,
            server_speaks,
            target,
            port,
            transports,
            family,
            held,
            expected,
            text,
        })
    }
}

fn split_optional<'a>(text: &'a str, separator: &str) -> (&'a str, Option<String>) {
    text.split_once(separator).map_or((text, None), |(head, tail)| (head, Some(tail.into())))
}

fn split_port(text: &str) -> Result<(String, Option<u16>)> {
    let (name, port) = split_optional(text, ":");
    Ok((name.into(), port.map(|port| port.parse()).transpose()?))
}

/// Takes `/tcp` or `/udp` off the end. Neither means both.
pub fn split_transports(text: &str) -> Result<(&str, Vec<Transport>)> {
    match text.rsplit_once('/') {
        Some((head, "tcp")) => Ok((head, vec![Transport::Tcp])),
        Some((head, "udp")) => Ok((head, vec![Transport::Udp])),
        _ if text.ends_with(|last: char| last.is_ascii_digit()) => {
            Ok((text, vec![Transport::Tcp, Transport::Udp]))
        }
        _ => bail!("{text} should end with a port, /tcp or /udp"),
    }
}

pub struct Probe<'a> {
    pub check: &'a Check,
    pub family: Family,
    pub transport: Transport,
    pub target: SocketAddr,
}

/// Names a held connection.
pub type HeldKey = (String, Family, Transport);

/// One server's answer, as far as stories care.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reply {
    pub server: String,
    pub port: u16,
    pub client: IpAddr,
}

impl<'a> Probe<'a> {
    pub fn all(checks: &'a [Check], world: &World) -> Result<Vec<Self>> {
        let mut probes = Vec::new();
        for check in checks {
            let target = world.target(&check.target, check.port).context(check.text.clone())?;
            for &transport in &check.transports {
                probes.extend(world.families_of(check.family).map(|family| {
                    let target = (in_family(family, *target.ip()), target.port()).into();
                    Self { check, family, transport, target }
                }));
            }
        }
        Ok(probes)
    }

    pub fn held_key(&self) -> Option<HeldKey> {
        Some((self.check.held.clone()?, self.family, self.transport))
    }

    /// Each expected server must have given exactly one of the replies, and nobody else any.
    pub fn judge(&self, replies: &[Reply], world: &World) -> Result<()> {
        if let (Expected::Sticky(servers), [reply]) = (&self.check.expected, replies) {
            ensure!(servers.contains(&reply.server), "answered: {reply:?}");
            return Ok(());
        }
        let Expected::Answered { servers, from } = &self.check.expected else {
            bail!("answered: {replies:?}");
        };
        let gave = |(server, port): &(String, Option<u16>), reply: &Reply| {
            reply.server == *server && port.is_none_or(|port| port == reply.port)
        };
        let all_answered = servers.iter().all(|server| replies.iter().any(|reply| gave(server, reply)));
        ensure!(all_answered && replies.len() == servers.len(), "answered: {replies:?}");
        if let Some(host) = from {
            let source = in_family(self.family, world.address(host)?);
            ensure!(replies.iter().all(|reply| reply.client == source), "not from {source}: {replies:?}");
        }
        Ok(())
    }
}

impl fmt::Display for Probe<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({:?} to {})", self.check.text, self.transport, self.target)
    }
}

/// Fails with every failure, not only the first.
pub fn report<'a>(results: impl Iterator<Item = (&'a Probe<'a>, Result<()>)>) -> Result<()> {
    let failures = results.filter_map(|(probe, result)| Some(format!("\n  {probe}: {:#}", result.err()?)));
    let failures: String = failures.collect();
    ensure!(failures.is_empty(), "{failures}");
    Ok(())
}
