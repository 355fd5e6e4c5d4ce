//! ClusterNetworkPolicy, AdminNetworkPolicy and BaselineAdminNetworkPolicy. Each rule is read by itself, so
//! that a bad one fails closed and the rest still count.

use serde::Deserialize;
use serde_json::Value;
use tidegate_core::model::{
    Action, ClusterPolicy, DomainPattern, OrderedRule, Peer, PolicyKind, Rule, RulePort, Selector, Tier,
};

use super::cluster_ports;
use super::decode::{Fault, Unknown, check_fields, decode};
use super::field::{Network, choose};
use super::scope::Origin;
use super::selector::LabelSelector;

const LAST_PRIORITY: i64 = 1_000;
const POD_PEERS: &[&str] = &["namespaces", "pods"];
const EGRESS_PEERS: &[&str] = &["namespaces", "pods", "nodes", "networks", DOMAIN_NAMES];
const DOMAIN_NAMES: &str = "domainNames";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pods {
    namespace_selector: Option<LabelSelector>,
    pod_selector: LabelSelector,
}

pub(super) struct Read {
    pub policy: ClusterPolicy,
    /// The first mistake.
    pub fault: Option<Fault>,
    /// The first peer that we do not know or that cannot count there, for which the API prescribes what to do.
    pub unsupported: Option<Fault>,
}

/// Fails if the subject, the tier or the priority cannot be read.
pub(super) fn convert(kind: PolicyKind, name: &str, object: &Value, origin: Origin) -> Result<Read, Fault> {
    let unknown = origin.unknown_policy_fields();
    let mut reader = Reader { kind, tier: Tier::Admin, origin, unknown, fault: None, unsupported: None };
    let spec = &object["spec"];
    let fields: &[_] = match kind {
        PolicyKind::ClusterNetworkPolicy => &["tier", "priority", "subject", "ingress", "egress"],
        PolicyKind::AdminNetworkPolicy => &["priority", "subject", "ingress", "egress"],
        _ if name == "default" => &["subject", "ingress", "egress"],
        _ => return Err(Fault::new("metadata.name", "must be \"default\"")),
    };
    reader.fault = check_fields("", object, &["apiVersion", "kind", "metadata", "spec", "status"], unknown)
        .and_then(|()| check_fields("spec", spec, fields, unknown))
        .err();
    // An unknown field is probably the missing one, misspelt, so report that.
    let blame = |fault| reader.fault.clone().unwrap_or(fault);
    let (tier, priority) = rank(kind, spec).map_err(blame)?;
    let (namespaces, pods) = reader.subject(&spec["subject"]).map_err(blame)?;
    reader.tier = tier;
    let ingress = reader.rules("spec.ingress", "from", &spec["ingress"]);
    let egress = reader.rules("spec.egress", "to", &spec["egress"]);
    let policy = ClusterPolicy { tier, priority, namespaces, pods, ingress, egress, audited: false };
    Ok(Read { policy, fault: reader.fault, unsupported: reader.unsupported })
}

fn rank(kind: PolicyKind, spec: &Value) -> Result<(Tier, i32), Fault> {
    let tier = match kind {
        PolicyKind::BaselineAdminNetworkPolicy => return Ok((Tier::Baseline, i32::MAX)),
        PolicyKind::AdminNetworkPolicy => Tier::Admin,
        _ => required("spec.tier", &spec["tier"], &[("Admin", Tier::Admin), ("Baseline", Tier::Baseline)])?,
    };
    match decode::<Option<i64>>("spec.priority", &spec["priority"], Unknown::Ignore)? {
        Some(priority @ 0..=LAST_PRIORITY) => Ok((tier, priority as i32)),
        _ => Err(Fault::new("spec.priority", format!("needs a number from 0 to {LAST_PRIORITY}"))),
    }
}

fn required<T: Copy>(field: &str, value: &Value, choices: &[(&str, T)]) -> Result<T, Fault> {
    match decode::<String>(field, value, Unknown::Ignore)?.as_str() {
        "" => Err(Fault::new(field, "is required")),
        text => choose(text, choices).map_err(|reason| Fault::new(field, reason)),
    }
}

/// The one field that a subject or a peer sets.
fn only_field<'a>(field: &str, value: &'a Value, known: &[&str]) -> Result<(&'a str, &'a Value), Fault> {
    let set: Vec<_> = value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()).collect();
    match set[..] {
        [(name, value)] if known.contains(&name.as_str()) => Ok((name, value)),
        [(name, _)] => Err(Fault::new(field, format!("`{name}` is not one of {}", known.join(", ")))),
        _ => Err(Fault::new(field, format!("needs exactly one of {}", known.join(", ")))),
    }
}

struct Reader {
    kind: PolicyKind,
    tier: Tier,
    origin: Origin,
    unknown: Unknown,
    fault: Option<Fault>,
    unsupported: Option<Fault>,
}

enum Unreadable {
    Mistake(Fault),
    UnknownPeer(Fault),
}

impl From<Fault> for Unreadable {
    fn from(fault: Fault) -> Self {
        Self::Mistake(fault)
    }
}

impl Reader {
    fn subject(&self, subject: &Value) -> Result<(Selector, Selector), Fault> {
        let (name, value) = only_field("spec.subject", subject, POD_PEERS)?;
        self.pods(&format!("spec.subject.{name}"), name, value)
    }

    /// The selectors for namespaces and for pods, from a field that is one of [`POD_PEERS`].
    fn pods(&self, field: &str, name: &str, value: &Value) -> Result<(Selector, Selector), Fault> {
        if name == "namespaces" {
            return Ok((self.selector(field, value)?, Selector::default()));
        }
        let Pods { namespace_selector, pod_selector } = decode(field, value, self.unknown)?;
        if namespace_selector.is_none() && self.kind != PolicyKind::ClusterNetworkPolicy {
            return Err(Fault::new(field, "missing field `namespaceSelector`"));
        }
        Ok((
            namespace_selector
                .unwrap_or_default()
                .convert(&format!("{field}.namespaceSelector"), self.origin)?,
            pod_selector.convert(&format!("{field}.podSelector"), self.origin)?,
        ))
    }

    fn selector(&self, field: &str, value: &Value) -> Result<Selector, Fault> {
        decode::<LabelSelector>(field, value, self.unknown)?.convert(field, self.origin)
    }

    fn rules(&mut self, field: &str, side: &str, rules: &Value) -> Vec<OrderedRule> {
        if !rules.is_array() && !rules.is_null() {
            self.fault.get_or_insert(Fault::new(field, "expected a list; all such traffic is denied"));
            return vec![OrderedRule { name: "".into(), action: Action::Deny, rule: Rule::default() }];
        }
        let rules = rules.as_array().into_iter().flatten().enumerate();
        rules.map(|(index, rule)| self.rule(&format!("{field}[{index}]"), side, rule)).collect()
    }

    /// The API says how to fail closed: a rule that allows matches nothing, and any other denies everything.
    fn rule(&mut self, field: &str, side: &str, rule: &Value) -> OrderedRule {
        let name = rule["name"].as_str().unwrap_or_default().into();
        let actions: &[_] = match self.kind {
            PolicyKind::ClusterNetworkPolicy => {
                &[("Accept", Action::Allow), ("Deny", Action::Deny), ("Pass", Action::Pass)]
            }
            PolicyKind::AdminNetworkPolicy => {
                &[("Allow", Action::Allow), ("Deny", Action::Deny), ("Pass", Action::Pass)]
            }
            _ => &[("Allow", Action::Allow), ("Deny", Action::Deny)],
        };
        let action = required(&format!("{field}.action"), &rule["action"], actions);
        let unreadable = match (self.traffic(field, side, rule, matches!(action, Ok(Action::Allow))), &action)
        {
            (Ok(rule), Ok(action)) => return OrderedRule { name, action: *action, rule },
            (Ok(rule), Err(fault)) => {
                self.fault.get_or_insert(fault.clone().with_effect("the rule counts as Deny"));
                return OrderedRule { name, action: Action::Deny, rule };
            }
            (Err(Unreadable::UnknownPeer(_)), Err(fault)) => Unreadable::Mistake(fault.clone()),
            (Err(unreadable), _) => unreadable,
        };
        let (action, rule, effect) = match action {
            Ok(Action::Allow) => {
                (Action::Allow, Rule { peers: Some(Vec::new()), ports: None }, "the rule matches no traffic")
            }
            _ => (Action::Deny, Rule::default(), "the rule denies all traffic"),
        };
        match unreadable {
            Unreadable::Mistake(fault) => self.fault.get_or_insert(fault.with_effect(effect)),
            Unreadable::UnknownPeer(fault) => self.unsupported.get_or_insert(fault.with_effect(effect)),
        };
        OrderedRule { name, action, rule }
    }

    fn traffic(&mut self, field: &str, side: &str, rule: &Value, allows: bool) -> Result<Rule, Unreadable> {
        let is_newer = self.kind == PolicyKind::ClusterNetworkPolicy;
        let port_list = if is_newer { "protocols" } else { "ports" };
        let read_port = if is_newer { cluster_ports::protocol } else { cluster_ports::port };
        check_fields(field, rule, &["name", "action", side, port_list], self.unknown)?;
        let entries = |list: &str| match rule[list].as_array() {
            Some(entries) if !entries.is_empty() => Ok((entries.iter().enumerate())
                .map(|(index, entry)| (format!("{field}.{list}[{index}]"), entry))
                .collect::<Vec<_>>()),
            _ => Err(Fault::new(format!("{field}.{list}"), "needs a list with at least one item")),
        };

        let mut ports = Vec::new();
        if !rule[port_list].is_null() {
            for (field, entry) in entries(port_list)? {
                ports.extend(read_port(&field, entry, self.unknown)?);
            }
        }
        let mut peers = Vec::new();
        for (field, entry) in entries(side)? {
            let known = if side == "to" { EGRESS_PEERS } else { POD_PEERS };
            let (name, value) = only_field(&field, entry, known).map_err(Unreadable::UnknownPeer)?;
            let field = format!("{field}.{name}");
            if !POD_PEERS.contains(&name) && ports.iter().any(|port| matches!(port, RulePort::Named(..))) {
                return Err(Fault::new(field, "may not be combined with a named port").into());
            }
            if name == DOMAIN_NAMES {
                peers.extend(self.domain_names(&field, value, allows)?);
            } else {
                peers.extend(self.peers(&field, name, value)?);
            }
        }
        Ok(Rule { peers: Some(peers), ports: (!ports.is_empty()).then_some(ports) })
    }

    /// In a rule that allows, what cannot count is left out, which fails closed and keeps the other peers.
    fn domain_names(&mut self, field: &str, value: &Value, allows: bool) -> Result<Option<Peer>, Unreadable> {
        if !allows {
            return Err(Unreadable::UnknownPeer(Fault::new(field, "is only for rules that allow")));
        }
        if self.tier != Tier::Admin {
            let fault = Fault::new(field, "is only for the Admin tier");
            self.unsupported.get_or_insert(fault.with_effect("the peer matches no traffic"));
            return Ok(None);
        }
        let names: Vec<String> = decode(field, value, self.unknown)?;
        if names.is_empty() {
            return Err(Fault::new(field, "needs a list with at least one item").into());
        }
        let mut patterns = Vec::new();
        for (index, name) in names.iter().enumerate() {
            match name.parse::<DomainPattern>() {
                Ok(pattern) => patterns.push(pattern),
                Err(error) => {
                    let fault = Fault::new(format!("{field}[{index}]"), error.to_string());
                    self.unsupported.get_or_insert(fault.with_effect("the name matches no traffic"));
                }
            }
        }
        Ok((!patterns.is_empty()).then(|| Peer::of_domain_names(patterns)))
    }

    fn peers(&self, field: &str, name: &str, value: &Value) -> Result<Vec<Peer>, Fault> {
        match name {
            "nodes" => Ok(vec![Peer::Nodes(self.selector(field, value)?)]),
            "networks" => {
                let networks: Vec<Network> = decode(field, value, self.unknown)?;
                if networks.is_empty() {
                    return Err(Fault::new(field, "needs a list with at least one item"));
                }
                Ok(networks
                    .iter()
                    .map(|network| Peer::Block { network: network.0, except: Vec::new() })
                    .collect())
            }
            _ => {
                let (namespaces, pods) = self.pods(field, name, value)?;
                Ok(vec![Peer::Pods { namespaces: Some(namespaces), pods }])
            }
        }
    }
}
