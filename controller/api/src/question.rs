//! What `explain` is asked.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tidegate_core::model::{DomainName, Name, Protocol};
use tidegate_core::text::parse_address;
use tidegate_core::text::printable;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub from: End,
    pub to: End,
    pub port: Port,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum End {
    /// Or a workload or a Service. The name may start with a kind, as in `shop/service/web`.
    Pod(Name),
    Address(IpAddr),
    /// Only a server can be one.
    Domain(DomainName),
}

impl FromStr for End {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let pod = || {
            let (namespace, name) = text.split_once('/')?;
            let plausible = !namespace.is_empty() && !name.is_empty() && parse_address(namespace).is_none();
            plausible.then(|| Self::Pod(Name::new(namespace, name)))
        };
        // No top-level domain is a number, so a mistyped address stays a mistake.
        let domain = || {
            let name: DomainName = text.parse().ok()?;
            let is_plain =
                name.as_str().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
            let (_, top) = name.as_str().rsplit_once('.')?;
            (is_plain && !top.bytes().all(|byte| byte.is_ascii_digit())).then_some(Self::Domain(name))
        };
        (parse_address(bare).map(Self::Address).or_else(pod).or_else(domain)).with_context(|| {
            format!("{text:?} is neither NAMESPACE/POD nor an IP address, nor a domain name")
        })
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(name) => f.write_str(&printable(&name.to_string())),
            Self::Address(address) => address.fmt(f),
            Self::Domain(name) => name.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Port {
    pub number: u16,
    pub protocol: Protocol,
}

impl Port {
    pub fn new(number: &str, protocol: &str) -> anyhow::Result<Self> {
        let known = Protocol::ALL.into_iter().find(|known| known.as_str().eq_ignore_ascii_case(protocol));
        Ok(Self {
            number: (number.parse().ok().filter(|number| *number != 0))
                .with_context(|| format!("{number:?} is not a port from 1 to 65535"))?,
            protocol: known.with_context(|| format!("{protocol:?} is not one of TCP, UDP, SCTP"))?,
        })
    }
}

impl FromStr for Port {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (number, protocol) = text.split_once('/').unwrap_or((text, "TCP"));
        Self::new(number, protocol)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol)
    }
}

/// On the wire these have the syntax of the command line.
macro_rules! sent_as_text {
    ($($name:ident),+) => {$(
        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }

        impl TryFrom<String> for $name {
            type Error = anyhow::Error;

            fn try_from(text: String) -> anyhow::Result<Self> {
                text.parse()
            }
        }
    )+};
}

sent_as_text!(End, Port);
