//! The agent's flags for network policy.

use std::net::IpAddr;
use std::time::Duration;

use clap::ArgAction;
use tidegate_common::Settings;
use tidegate_core::model::{Operator, Requirement, Selector, Text};
use tidegate_kube::{check_label, parse_address};

use super::proxy::{parse_duration, parse_switch};

const HEADING: &str = "Network policy";

#[derive(Clone, Debug, clap::Args)]
pub struct PolicyOptions {
    /// Report what policy would drop, and drop nothing
    #[arg(long = "policy-audit", value_name = "BOOL", default_value = "false", value_parser = parse_switch)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(help_heading = HEADING)]
    pub audit: bool,

    /// Let open connections live on when policy comes to deny them
    #[arg(long = "policy-keep-connections", value_name = "BOOL", default_value = "false")]
    #[arg(value_parser = parse_switch, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(help_heading = HEADING)]
    pub keep_connections: bool,

    /// Answer a denied packet with a TCP reset or an ICMP error, instead of silence
    #[arg(long = "policy-reject", value_name = "BOOL", default_value = "false", value_parser = parse_switch)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(help_heading = HEADING)]
    pub reject: bool,

    /// Let the pods of a namespace, or those of them that a label selector matches, send from any address; repeatable
    #[arg(long = "policy-any-source", value_name = "NAMESPACE[:SELECTOR]", value_parser = parse_pods)]
    #[arg(help_heading = HEADING)]
    pub any_source: Vec<(Text, Selector)>,

    /// Copy the marks into these two bits of the packet's mark, such as 0x10000,0x20000
    #[arg(long = "policy-mark-bits", value_name = "EGRESS,INGRESS", value_parser = parse_bits)]
    #[arg(help_heading = HEADING)]
    pub mark_bits: Option<[u32; 2]>,

    /// A resolver whose answers count for `domainNames`; repeatable [default: the ClusterIPs of kube-system/kube-dns]
    #[arg(long = "dns-server", value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_server)]
    #[arg(help_heading = HEADING)]
    pub dns_servers: Vec<IpAddr>,

    /// How long after its TTL an answer still allows new connections
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    #[arg(help_heading = HEADING)]
    pub dns_grace: Duration,
}

impl PolicyOptions {
    pub fn settings(&self) -> Settings {
        let flag = |is_on, flag| if is_on { flag } else { 0 };
        let flags = flag(self.keep_connections, Settings::KEEP_CONNECTIONS)
            | flag(self.reject, Settings::REJECT_DENIED);
        let [egress_mark, ingress_mark] = self.mark_bits.unwrap_or_default();
        Settings { flags, egress_mark, ingress_mark, ..Settings::DEFAULT }
    }
}

fn parse_server(text: &str) -> Result<IpAddr, &'static str> {
    parse_address(text.trim()).ok_or("expected an IP address with no port, as in a pod's resolv.conf")
}

/// Only masks in hexadecimal, so that `4,8` is not taken for bit numbers by one reader and masks by another.
fn parse_bits(text: &str) -> Result<[u32; 2], &'static str> {
    let bit = |mask: &str| {
        let mask = mask.trim().to_ascii_lowercase();
        u32::from_str_radix(mask.strip_prefix("0x")?, 16).ok().filter(|mask| mask.is_power_of_two())
    };
    let bits = text.split_once(',').and_then(|(egress, ingress)| Some([bit(egress)?, bit(ingress)?]));
    bits.filter(|[egress, ingress]| egress != ingress)
        .ok_or("expected two different masks of one bit each, in hexadecimal, such as 0x10000,0x20000")
}

/// The namespace is required: anyone who can create a pod can give it labels.
fn parse_pods(text: &str) -> Result<(Text, Selector), String> {
    let (namespace, selector) =
        text.split_once(':').map_or((text, None), |(left, right)| (left, Some(right)));
    let namespace = namespace.trim();
    if namespace.is_empty() || !namespace.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    {
        return Err(format!(
            "{namespace:?} is not a namespace; expected NAMESPACE[:SELECTOR], such as vpn:app=gateway"
        ));
    }
    let mut in_brackets = false;
    let is_separator = |character| {
        in_brackets = character == '(' || in_brackets && character != ')';
        character == ',' && !in_brackets
    };
    let requirements = selector.map(|selector| selector.split(is_separator).map(parse_requirement).collect());
    Ok((namespace.into(), Selector(requirements.unwrap_or(Ok(Vec::new()))?)))
}

/// In kubectl's syntax.
fn parse_requirement(text: &str) -> Result<Requirement, String> {
    let text = text.trim();
    let requirement = |key: &str, values: &str, operator: fn(Vec<Text>) -> Operator| {
        let values: Vec<String> = values.split(',').map(|value| value.trim().into()).collect();
        check_label(key.trim(), &values)?;
        Ok(Requirement { key: key.trim().into(), operator: operator(values.iter().map(Text::new).collect()) })
    };
    if let Some((head, values)) = text.strip_suffix(')').and_then(|text| text.split_once('(')) {
        return match head.trim().rsplit_once(' ') {
            Some((key, "in")) => requirement(key, values, Operator::In),
            Some((key, "notin")) => requirement(key, values, Operator::NotIn),
            _ => Err(format!("{text:?} is neither `KEY in (...)` nor `KEY notin (...)`")),
        };
    }
    if let Some((key, value)) = text.split_once("!=") {
        requirement(key, value, Operator::NotIn)
    } else if let Some((key, value)) = text.split_once("==").or(text.split_once('=')) {
        requirement(key, value, Operator::In)
    } else if let Some(key) = text.strip_prefix('!') {
        requirement(key, "", |_| Operator::DoesNotExist)
    } else {
        requirement(text, "", |_| Operator::Exists)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_are_read_as_kubectl_reads_them() {
        let (namespace, selector) =
            parse_pods("vpn:a=1, b!=2,x.io/c in (3, 4),d notin (5),e,!f,g==").unwrap();
        let values = |values: &[&str]| values.iter().map(Text::new).collect();
        let wanted = [
            ("a", Operator::In(values(&["1"]))),
            ("b", Operator::NotIn(values(&["2"]))),
            ("x.io/c", Operator::In(values(&["3", "4"]))),
            ("d", Operator::NotIn(values(&["5"]))),
            ("e", Operator::Exists),
            ("f", Operator::DoesNotExist),
            ("g", Operator::In(values(&[""]))),
        ];
        assert_eq!(namespace, "vpn");
        assert_eq!(selector.0, wanted.map(|(key, operator)| Requirement { key: key.into(), operator }));
        assert_eq!(parse_pods("vpn"), Ok(("vpn".into(), Selector::default())));
    }

    #[test]
    fn a_mistyped_selector_exempts_no_pod() {
        for text in [
            "",
            "*",
            "app=vpn",
            ":app=vpn",
            "vpn:",
            "vpn/app=a",
            "a,b",
            "vpn:a=b c",
            "vpn:a in (b",
            "vpn:a,,b",
        ] {
            assert!(parse_pods(text).is_err(), "{text}");
        }
    }

    #[test]
    fn marks_take_two_single_bits() {
        assert_eq!(parse_bits("0x1, 0X80000000"), Ok([1, 1 << 31]));
        for text in ["", "0x1", "4,8", "0x3,0x4", "0x0,0x1", "0x1,0x1", "0x1,0x100000000", "0x1,0x2,0x4"] {
            assert!(parse_bits(text).is_err(), "{text}");
        }
    }
}
