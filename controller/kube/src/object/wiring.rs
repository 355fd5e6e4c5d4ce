//! What `explain` needs of a Service that no cluster has made slices for.

use std::collections::BTreeMap;

use serde_json::Value;
use tidegate_core::model::Text;

use super::decode::{Fault, Unknown, decode};
use super::field::OptionalPort;

/// What a cluster would make the Service's slices and allocations from.
#[derive(Clone, Debug, PartialEq)]
pub struct Wiring {
    pub selector: BTreeMap<String, String>,
    /// One for each port. `None` is the port's own number.
    pub targets: Vec<Option<Target>>,
    pub has_node_ports: bool,
    pub is_balanced: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Number(u16),
    Name(Text),
}

pub(super) fn convert(object: &Value) -> Result<Wiring, Fault> {
    let spec = &object["spec"];
    let target = |(index, port): (usize, &Value)| match &port["targetPort"] {
        Value::Null => Ok(None),
        Value::String(name) => Ok((!name.is_empty()).then(|| Target::Name(name.into()))),
        number => decode(&format!("spec.ports[{index}].targetPort"), number, Unknown::Ignore)
            .map(|OptionalPort(number)| number.map(Target::Number)),
    };
    let ports = spec["ports"].as_array().into_iter().flatten();
    Ok(Wiring {
        has_node_ports: spec["type"] == "NodePort" || spec["type"] == "LoadBalancer",
        is_balanced: spec["type"] == "LoadBalancer",
        selector: decode("spec.selector", &spec["selector"], Unknown::Ignore)?,
        targets: ports.enumerate().map(target).collect::<Result<_, _>>()?,
    })
}
