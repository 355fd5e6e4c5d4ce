//! Values in the spellings that kube-proxy takes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use jiff::SignedDuration;
use tidegate_kube::{parse_address, parse_network};

/// Go's spellings, and those of YAML 1.1.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "y" | "on" => Ok(true),
        "false" | "f" | "0" | "no" | "n" | "off" => Ok(false),
        _ => Err(format!("{text:?} is not true or false")),
    }
}

pub fn number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("{text:?} is not a whole number in range"))
}

/// The first choice is the default.
pub fn choice<T: Copy>(text: &str, choices: &[T], name: fn(T) -> &'static str) -> Result<T, String> {
    choices.iter().copied().find(|&choice| text.is_empty() || name(choice) == text).ok_or_else(|| {
        let names: Vec<_> = choices.iter().copied().map(name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

pub fn ranges(text: &str) -> Result<Vec<IpNet>, String> {
    list(text).map(parse_network).collect()
}

pub fn address(text: &str) -> Result<IpAddr, String> {
    parse_address(text).ok_or_else(|| format!("{text:?} is not an IP address"))
}

/// Go's durations are at most this long, which also keeps sums of times from overflowing.
const LONGEST: Duration = Duration::from_nanos(i64::MAX as u64);

pub fn duration(text: &str) -> Result<Duration, String> {
    let signed = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok() };
    (signed.and_then(|signed| signed.try_into().ok()).filter(|duration| *duration <= LONGEST))
        .ok_or_else(|| format!("{text:?} is not a duration such as 30s or 1m30s"))
}

pub fn show_duration(duration: Duration) -> String {
    format!("{}s", duration.as_secs_f64())
}

/// Without a port, the one in `listener` stays. Empty text disables it, as port 0 may have done already.
pub fn set_address(listener: &mut Option<SocketAddr>, text: &str) -> Result<(), String> {
    let Some(old) = listener.take().filter(|_| !text.is_empty()) else { return Ok(()) };
    let without_port = || Some((parse_address(text.trim_matches(['[', ']']))?, old.port()).into());
    let without_host = || Some((Ipv4Addr::UNSPECIFIED, text.strip_prefix(':')?.parse().ok()?).into());
    let address = text.parse().ok().or_else(without_port).or_else(without_host);
    *listener = Some(address.ok_or_else(|| format!("{text:?} is not an address such as {old} or [::1]"))?);
    Ok(())
}

pub fn set_port(listener: &mut Option<SocketAddr>, text: &str) -> Result<(), String> {
    let port = number(text)?;
    *listener = listener.filter(|_| port != 0).map(|old| (old.ip(), port).into());
    Ok(())
}
