//! Values that several kinds share. Each checks itself as it is read.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use tidegate_core::model::{Family, Protocol, Text, Timestamp};
pub use tidegate_core::text::parse_address;
use tidegate_core::text::parse_address_as_written;

pub(super) fn address(text: &str) -> Result<IpAddr, String> {
    parse_address(text).ok_or_else(|| format!("{text:?} is not an IP address"))
}

/// An address that means the same on every node.
pub(super) fn routable_address(text: &str) -> Result<IpAddr, String> {
    let address = address(text)?;
    let link_local = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.octets()[..3] == [224, 0, 0],
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.segments()[0] & 0xff0f == 0xff02,
    };
    if link_local || address.is_unspecified() || address.is_loopback() {
        return Err(format!("{address} may not be an unspecified, loopback or link-local address"));
    }
    Ok(address)
}

/// Host bits are dropped, and a range within `::ffff:0:0/96` is IPv4.
pub fn network(text: &str) -> Result<IpNet, String> {
    let parse = || {
        let (address, length) = text.split_once('/').filter(|(_, length)| !length.starts_with('+'))?;
        let written = IpNet::new(parse_address_as_written(address)?, length.parse().ok()?).ok()?.trunc();
        let address = written.addr().to_canonical();
        let dropped_bits = if address == written.addr() { 0 } else { 96 };
        IpNet::new(address, written.prefix_len() - dropped_bits).ok()
    };
    parse().ok_or_else(|| format!("{text:?} is not a CIDR such as 10.0.0.0/8 or fd00::/64"))
}

pub(super) fn one_of_each_family(addresses: &[IpAddr]) -> Result<(), &'static str> {
    match addresses {
        [] | [_] => Ok(()),
        [first, second] if Family::of(*first) != Family::of(*second) => Ok(()),
        _ => Err("may hold at most one address of each family"),
    }
}

pub(super) fn port(number: i64) -> Result<u16, String> {
    (u16::try_from(number).ok().filter(|port| *port != 0))
        .ok_or_else(|| format!("{number} is not a port from 1 to 65535"))
}

/// The first choice is the default.
pub(super) fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| text.is_empty() || *name == text);
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

pub(super) fn is_dns_name(text: &str) -> bool {
    let is_label = |label: &str| {
        label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && !label.is_empty()
            && label.trim_matches('-') == label
    };
    text.len() <= 253 && text.split('.').all(is_label)
}

/// A string that takes no allocation if it is short.
#[derive(Default)]
pub(super) struct Word(pub Text);

impl<'a> Deserialize<'a> for Word {
    fn deserialize<D: serde::Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_string(Self::default())
    }
}

impl serde::de::Visitor<'_> for Word {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self(text.into()))
    }
}

/// Declares a wrapper that serde fills through a checking function.
macro_rules! checked {
    ($(#[$attribute:meta])? $name:ident($inner:ty) from $raw:ty, $check:expr) => {
        #[derive(Clone, Copy)]
        $(#[$attribute])?
        pub(super) struct $name(pub $inner);

        impl<'a> Deserialize<'a> for $name {
            fn deserialize<D: serde::Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
                let check: fn($raw) -> Result<$inner, String> = $check;
                check(<$raw>::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
            }
        }
    };
}

checked!(Address(IpAddr) from Word, |Word(text)| address(&text));
checked!(RoutableAddress(IpAddr) from Word, |Word(text)| routable_address(&text));
checked!(#[derive(Default)] OptionalAddress(Option<IpAddr>) from Word, |Word(text)| {
    (!text.is_empty()).then(|| address(&text)).transpose()
});
checked!(Network(IpNet) from Word, |Word(text)| network(&text));
checked!(Port(u16) from i64, port);
checked!(#[derive(Default)] OptionalPort(Option<u16>) from i64, |number| {
    (number != 0).then(|| port(number)).transpose()
});
checked!(PortProtocol(Protocol) from Word, |Word(text)| {
    choose(&text, &Protocol::ALL.map(|protocol| (protocol.as_str(), protocol)))
});
checked!(#[derive(Default)] Time(Timestamp) from Word, |Word(text)| {
    let time = text.parse::<k8s_openapi::jiff::Timestamp>();
    Ok(time.map_err(|_| format!("{text:?} is not a time such as 2025-01-31T12:00:00Z"))?.as_second())
});

impl Default for PortProtocol {
    fn default() -> Self {
        Self(Protocol::Tcp)
    }
}
