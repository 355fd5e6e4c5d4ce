//! Objects that any API server accepts, and that ask for more than a node has.

use std::net::Ipv4Addr;

use serde_json::{Value, json};
use tidegate_common::Family;

use crate::objects::{self, Edit, Port, endpoint};

/// A Service at `cluster_ip` and its slices. With 1,000 ports and 1,100 endpoints it would fill the maps.
pub fn service(namespace: &str, name: &str, cluster_ip: Ipv4Addr, ports: u16, endpoints: u32) -> Vec<Value> {
    let (id, ports) = (format!("{namespace}/{name}"), Port::numbered(1..=ports));
    let endpoints =
        Vec::from_iter((1..=endpoints).map(|host| endpoint(Ipv4Addr::from_bits(0x0a4d_0000 + host), None)));
    let slices = endpoints.chunks(1000).enumerate().map(|(number, endpoints)| {
        objects::slice(&id, Family::V4, &ports, endpoints.to_vec())
            .with("metadata.name", format!("{name}-{number}"))
    });
    [objects::service(&id, [cluster_ip], &ports)].into_iter().chain(slices).collect()
}

/// So many `times` over: a policy of 1,000 rules with a /24 each, and five that allow the /8 around
/// them on 500 ports each. They select every pod of the namespace.
pub fn policies(namespace: &str, times: u32) -> Vec<Value> {
    let policy = |name: String, rules: Value| {
        objects::policy(&format!("{namespace}/{name}"), json!({"policyTypes": ["Ingress"], "ingress": rules}))
    };
    let rule = |cidr: String, ports: Value| json!({"from": [{"ipBlock": {"cidr": cidr}}], "ports": ports});
    let narrow = (0..times).map(|round| {
        let network = |number: u32| Ipv4Addr::from_bits(0x0a80_0000 + ((round * 1000 + number) << 8));
        let rules = (0..1000).map(|number| rule(format!("{}/24", network(number)), json!([{"port": 443}])));
        policy(format!("narrow-{round}"), rules.collect())
    });
    let wide = (0..5 * times).map(|number| {
        let ports = (1..=500).map(|port| json!({"port": 1000 * number + 2 * port})).collect();
        policy(format!("wide-{number}"), json!([rule("10.0.0.0/8".into(), ports)]))
    });
    narrow.chain(wide).collect()
}
