//! EndpointSlice.

use std::collections::HashSet;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use tidegate_core::model::{Endpoint, EndpointSlice, Family, Hints, NamedPort, Trigger};

use super::decode::Fault;
use super::field::{self, PortProtocol, Word, choose};
use super::metadata::{HEADLESS_LABEL, Metadata, PROXY_NAME_LABEL};
use super::scope::Origin;
use super::tree::Tree;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Slice {
    address_type: Word,
    ports: Vec<SlicePort>,
    endpoints: Vec<SliceEndpoint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SlicePort {
    name: Word,
    protocol: PortProtocol,
    port: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SliceEndpoint {
    addresses: Vec<Word>,
    conditions: Conditions,
    node_name: Word,
    hints: Option<SliceHints>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SliceHints {
    for_zones: Vec<Named>,
    for_nodes: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: Word,
}

pub(super) fn convert(
    metadata: &Metadata,
    object: Tree,
    origin: Origin,
) -> Result<Option<EndpointSlice>, Fault> {
    let labels = &metadata.labels;
    let ours = !labels.contains_key(PROXY_NAME_LABEL) && !labels.contains_key(HEADLESS_LABEL);
    let Some(service) = labels.get(SERVICE_LABEL).filter(|service| ours && !service.is_empty()) else {
        return Ok(None);
    };
    let slice: Slice = object.whole()?;
    if slice.address_type.0.is_empty() {
        return Err(Fault::new("addressType", "is required: IPv4, IPv6 or FQDN"));
    }
    let types = [("IPv4", Some(Family::V4)), ("IPv6", Some(Family::V6)), ("FQDN", None)];
    let Some(family) =
        choose(&slice.address_type.0, &types).map_err(|reason| Fault::new("addressType", reason))?
    else {
        return Ok(None);
    };
    let mut endpoints = Vec::with_capacity(slice.endpoints.len());
    for (index, entry) in slice.endpoints.iter().enumerate() {
        let fault = |reason| Fault::new(format!("endpoints[{index}].addresses"), reason);
        endpoints.push(endpoint(entry, family).map_err(fault)?);
    }
    // The server does not check the annotation, and a bad one loses only one latency sample.
    let time = metadata.annotations.trigger_time.parse::<Timestamp>().ok();
    let trigger = time.map(|time| Trigger { family, time: time.into() });
    Ok(Some(EndpointSlice {
        service: service.into(),
        ports: ports(&slice.ports, origin)?,
        endpoints,
        trigger,
    }))
}

fn ports(entries: &[SlicePort], origin: Origin) -> Result<Vec<NamedPort>, Fault> {
    let mut names = HashSet::new();
    let mut ports = Vec::with_capacity(entries.len());
    for (index, entry) in entries.iter().enumerate() {
        if !names.insert(&entry.name.0) {
            return Err(Fault::new(format!("ports[{index}].name"), "another port has this name"));
        }
        match field::port(entry.port) {
            Ok(port) => {
                ports.push(NamedPort { name: entry.name.0.clone(), protocol: entry.protocol.0, port })
            }
            // The server stores any number here, or none. The slice's other ports must go on working.
            Err(_) if entry.port == 0 || origin == Origin::Server => {}
            Err(reason) => return Err(Fault::new(format!("ports[{index}].port"), reason)),
        }
    }
    Ok(ports)
}

fn endpoint(entry: &SliceEndpoint, family: Family) -> Result<Endpoint, String> {
    let address =
        field::routable_address(&entry.addresses.first().ok_or("at least one address is required")?.0)?;
    if Family::of(address) != family {
        return Err(format!("{address} is not of the slice's addressType"));
    }
    let names = |hints: &[Named]| hints.iter().map(|hint| hint.name.0.clone()).collect();
    Ok(Endpoint {
        address,
        ready: entry.conditions.ready.unwrap_or(true),
        serving: entry.conditions.serving.unwrap_or(true),
        terminating: entry.conditions.terminating,
        node: entry.node_name.0.clone(),
        hints: (entry.hints.as_ref())
            .map(|hints| Box::new(Hints { zones: names(&hints.for_zones), nodes: names(&hints.for_nodes) })),
    })
}
