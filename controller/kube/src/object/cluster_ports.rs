//! The ports of a cluster policy's rule. The two API versions spell them differently.

use serde::Deserialize;
use serde_json::Value;
use tidegate_core::model::{Protocol, RulePort};

use super::decode::{Fault, Unknown, decode};
use super::field::{Port, PortProtocol};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ProtocolEntry {
    tcp: Option<Transport>,
    udp: Option<Transport>,
    sctp: Option<Transport>,
    destination_named_port: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Transport {
    destination_port: Destination,
}

#[derive(Deserialize)]
struct Destination {
    number: Option<Port>,
    range: Option<Range>,
}

#[derive(Deserialize)]
struct Range {
    start: Port,
    end: Port,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PortEntry {
    port_number: Option<PortNumber>,
    port_range: Option<PortRange>,
    named_port: Option<String>,
}

#[derive(Deserialize)]
struct PortNumber {
    #[serde(default)]
    protocol: PortProtocol,
    port: Port,
}

#[derive(Deserialize)]
struct PortRange {
    #[serde(default)]
    protocol: PortProtocol,
    start: Port,
    end: Port,
}

/// One entry of a ClusterNetworkPolicy's `protocols`.
pub(super) fn protocol(field: &str, entry: &Value, unknown: Unknown) -> Result<Vec<RulePort>, Fault> {
    let ProtocolEntry { tcp, udp, sctp, destination_named_port } = decode(field, entry, unknown)?;
    let (protocol, transport) = match (tcp, udp, sctp, destination_named_port) {
        (Some(tcp), None, None, None) => (Protocol::Tcp, tcp),
        (None, Some(udp), None, None) => (Protocol::Udp, udp),
        (None, None, Some(sctp), None) => (Protocol::Sctp, sctp),
        (None, None, None, Some(name)) => return Ok(named(&name)),
        _ => return Err(Fault::new(field, "needs exactly one of tcp, udp, sctp, destinationNamedPort")),
    };
    let field = format!("{field}.{}.destinationPort", protocol.as_str().to_lowercase());
    match transport.destination_port {
        Destination { number: Some(port), range: None } => range(&field, protocol, port, port),
        Destination { number: None, range: Some(Range { start, end }) } => {
            range(&format!("{field}.range"), protocol, start, end)
        }
        _ => Err(Fault::new(field, "needs exactly one of number, range")),
    }
}

/// One entry of the older kinds' `ports`.
pub(super) fn port(field: &str, entry: &Value, unknown: Unknown) -> Result<Vec<RulePort>, Fault> {
    let PortEntry { port_number, port_range, named_port } = decode(field, entry, unknown)?;
    match (port_number, port_range, named_port) {
        (Some(PortNumber { protocol, port }), None, None) => range(field, protocol.0, port, port),
        (None, Some(PortRange { protocol, start, end }), None) => {
            range(&format!("{field}.portRange"), protocol.0, start, end)
        }
        (None, None, Some(name)) => Ok(named(&name)),
        _ => Err(Fault::new(field, "needs exactly one of portNumber, portRange, namedPort")),
    }
}

fn range(
    field: &str,
    protocol: Protocol,
    Port(start): Port,
    Port(end): Port,
) -> Result<Vec<RulePort>, Fault> {
    if end < start {
        return Err(Fault::new(format!("{field}.end"), format!("{end} is below the start, {start}")));
    }
    Ok(vec![RulePort::Range(protocol, start..=end)])
}

/// Unlike in a NetworkPolicy, the protocol is whichever the pod gives the name.
fn named(name: &str) -> Vec<RulePort> {
    Protocol::ALL.map(|protocol| RulePort::Named(protocol, name.into())).into()
}
