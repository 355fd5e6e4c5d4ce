//! NetworkPolicy. Each rule is read by itself, so that a bad one allows nothing and the rest still count.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tidegate_core::model::{Direction, NetworkPolicy, Peer, Rule, RulePort};

use super::decode::{Fault, Unknown, decode};
use super::field::{self, Network, Port, PortProtocol, is_dns_name};
use super::scope::Origin;
use super::selector::LabelSelector;

/// Only the names of the fields: one that is misspelt or wrongly indented would widen the policy.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Outline {
    api_version: IgnoredAny,
    kind: IgnoredAny,
    metadata: IgnoredAny,
    spec: SpecOutline,
    /// Servers from 1.24 to 1.27 wrote it.
    status: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SpecOutline {
    pod_selector: IgnoredAny,
    policy_types: IgnoredAny,
    ingress: Vec<IgnoredAny>,
    egress: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IngressRule {
    from: Vec<PolicyPeer>,
    ports: Vec<PolicyPort>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EgressRule {
    to: Vec<PolicyPeer>,
    ports: Vec<PolicyPort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PolicyPeer {
    pod_selector: Option<LabelSelector>,
    namespace_selector: Option<LabelSelector>,
    ip_block: Option<Block>,
}

#[derive(Deserialize)]
struct Block {
    cidr: Network,
    #[serde(default)]
    except: Vec<Network>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PolicyPort {
    protocol: PortProtocol,
    port: Value,
    end_port: Option<Port>,
}

/// Gives the policy and its first fault, or fails if its pod selector cannot be read.
pub(super) fn convert(object: &Value, origin: Origin) -> Result<(NetworkPolicy, Option<Fault>), Fault> {
    let unknown = origin.unknown_policy_fields();
    let spec = &object["spec"];
    let mut reader = Reader { origin, unknown, fault: decode::<Outline>("", object, unknown).err() };
    // An absent selector selects every pod, but beside a stray field it is more likely misspelt.
    if spec.get("podSelector").is_none()
        && let Some(fault) = reader.fault
    {
        return Err(fault);
    }
    let selector: LabelSelector = decode("spec.podSelector", &spec["podSelector"], unknown)?;
    let pods = selector.convert("spec.podSelector", origin)?;

    let (isolates_ingress, isolates_egress) = reader.recover(policy_types(spec), (true, true));
    let ingress = reader.rules(Direction::Ingress, "spec.ingress", &spec["ingress"]);
    let egress = reader.rules(Direction::Egress, "spec.egress", &spec["egress"]);
    let policy = NetworkPolicy {
        audited: false,
        pods,
        ingress: isolates_ingress.then_some(ingress),
        egress: isolates_egress.then_some(egress),
    };
    Ok((policy, reader.fault))
}

/// Whether the policy isolates for ingress, and for egress.
fn policy_types(spec: &Value) -> Result<(bool, bool), Fault> {
    let types: Vec<String> = decode("spec.policyTypes", &spec["policyTypes"], Unknown::Ignore)?;
    if let Some(other) = types.iter().find(|name| !matches!(name.as_str(), "Ingress" | "Egress")) {
        return Err(Fault::new("spec.policyTypes", format!("{other:?} is not one of Ingress, Egress")));
    }
    if types.is_empty() {
        let egress = &spec["egress"];
        return Ok((true, !egress.is_null() && egress.as_array().is_none_or(|rules| !rules.is_empty())));
    }
    let has = |wanted| types.iter().any(|name| name == wanted);
    Ok((has("Ingress"), has("Egress")))
}

struct Reader {
    origin: Origin,
    unknown: Unknown,
    fault: Option<Fault>,
}

impl Reader {
    fn recover<T>(&mut self, result: Result<T, Fault>, closed: T) -> T {
        result.unwrap_or_else(|fault| {
            self.fault.get_or_insert(fault);
            closed
        })
    }

    fn rules(&mut self, direction: Direction, field: &str, rules: &Value) -> Vec<Rule> {
        let read = |(index, rule)| {
            let rule = self.rule(direction, &format!("{field}[{index}]"), rule);
            self.recover(rule, Rule { peers: Some(Vec::new()), ports: Some(Vec::new()) })
        };
        rules.as_array().into_iter().flatten().enumerate().map(read).collect()
    }

    fn rule(&mut self, direction: Direction, field: &str, rule: &Value) -> Result<Rule, Fault> {
        let (side, listed_peers, listed_ports) = match direction {
            Direction::Ingress => {
                decode(field, rule, self.unknown).map(|IngressRule { from, ports }| ("from", from, ports))?
            }
            Direction::Egress => {
                decode(field, rule, self.unknown).map(|EgressRule { to, ports }| ("to", to, ports))?
            }
        };
        let mut peers = Vec::with_capacity(listed_peers.len());
        for (index, entry) in listed_peers.iter().enumerate() {
            match peer(&format!("{field}.{side}[{index}]"), entry, self.origin) {
                // A newer server may know a kind of peer that we do not. The other peers still count.
                result if self.origin == Origin::Server => peers.extend(self.recover(result.map(Some), None)),
                result => peers.push(result?),
            }
        }
        let mut ports = Vec::with_capacity(listed_ports.len());
        for (index, entry) in listed_ports.iter().enumerate() {
            ports.push(port(&format!("{field}.ports[{index}]"), entry)?);
        }
        Ok(Rule {
            peers: (!listed_peers.is_empty()).then_some(peers),
            ports: (!ports.is_empty()).then_some(ports),
        })
    }
}

fn peer(field: &str, peer: &PolicyPeer, origin: Origin) -> Result<Peer, Fault> {
    let selector = |name, selector: &Option<LabelSelector>| {
        selector.as_ref().map(|selector| selector.convert(&format!("{field}.{name}"), origin)).transpose()
    };
    let namespaces = selector("namespaceSelector", &peer.namespace_selector)?;
    let pods = selector("podSelector", &peer.pod_selector)?;
    match (&peer.ip_block, namespaces.is_some() || pods.is_some()) {
        (None, true) => Ok(Peer::Pods { namespaces, pods: pods.unwrap_or_default() }),
        (None, false) => Err(Fault::new(field, "needs a podSelector, a namespaceSelector or an ipBlock")),
        (Some(_), true) => Err(Fault::new(field, "an ipBlock may not be combined with a selector")),
        (Some(block), false) => {
            let network = block.cidr.0;
            let except: Vec<_> = block.except.iter().map(|hole| hole.0).collect();
            match except.iter().position(|hole| !network.contains(hole) || *hole == network) {
                None => Ok(Peer::Block { network, except }),
                Some(index) => Err(Fault::new(
                    format!("{field}.ipBlock.except[{index}]"),
                    format!("{} is not a smaller range within {network}", except[index]),
                )),
            }
        }
    }
}

fn port(field: &str, entry: &PolicyPort) -> Result<RulePort, Fault> {
    let fault = |part, reason: &str| Fault::new(format!("{field}.{part}"), reason);
    let protocol = entry.protocol.0;
    match (&entry.port, entry.end_port) {
        (Value::Null, None) => Ok(RulePort::Range(protocol, 0..=u16::MAX)),
        (Value::String(name), None) if is_port_name(name) => Ok(RulePort::Named(protocol, name.into())),
        (Value::String(name), None) => {
            Err(fault("port", &format!("{name:?} is not a port name; write a number without quotes")))
        }
        (Value::Null | Value::String(_), Some(_)) => Err(fault("endPort", "needs a port that is a number")),
        (number, end) => {
            let number = decode(&format!("{field}.port"), number, Unknown::Ignore)?;
            let first = field::port(number).map_err(|reason| fault("port", &reason))?;
            match end.map_or(first, |end| end.0) {
                last if last < first => Err(fault("endPort", &format!("{last} is below the port, {first}"))),
                last => Ok(RulePort::Range(protocol, first..=last)),
            }
        }
    }
}

fn is_port_name(name: &str) -> bool {
    is_dns_name(name)
        && name.len() <= 15
        && name.contains(|character: char| character.is_ascii_lowercase())
        && !name.contains('.')
        && !name.contains("--")
}
