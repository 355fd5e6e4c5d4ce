mod cluster_policy;

use std::net::IpAddr;

use tidegate_core::model::*;

use super::*;
use crate::manifests::{Loaded, parse};

fn object(kind: Kind, body: &str) -> Loaded {
    let metadata = if body.contains("metadata:") { "" } else { "metadata: {name: a}" };
    let text = format!("apiVersion: {}\nkind: {}\n{metadata}\n{body}", kind.api_version(), kind.name());
    parse("f.yaml", text.as_bytes(), "a")
}

fn good(kind: Kind, body: &str) -> Option<Event> {
    let mut loaded = object(kind, body);
    assert_eq!(loaded.problems, []);
    loaded.events.pop()
}

fn assert_faults(kind: Kind, cases: &[(&str, &str)], wrap: impl Fn(&str) -> String) {
    for (body, field) in cases {
        let problems = object(kind, &wrap(body)).problems;
        let start = format!("f.yaml, line 1: {} default/a: {field}: ", kind.name());
        assert!(problems.len() == 1 && problems[0].message.starts_with(&start), "{body}: {problems:?}");
    }
}

fn service(body: &str) -> Service {
    let Some(Event::Service(_, Some(service))) = good(Kind::Service, body) else { panic!("skipped: {body}") };
    service
}

fn policy_in(mut loaded: Loaded) -> Option<NetworkPolicy> {
    let Event::NetworkPolicy(_, policy) = loaded.events.pop()? else { panic!("not a policy") };
    policy
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

const SLICE: &str = "metadata: {name: a, labels: {kubernetes.io/service-name: web}}\n";
const NOTHING: Rule = Rule { peers: Some(Vec::new()), ports: Some(Vec::new()) };

#[test]
fn addresses_and_ranges_are_read_as_go_reads_them() {
    for (text, meant) in
        [("010.001.000.08", "10.1.0.8"), ("::ffff:10.0.0.01", "10.0.0.1"), ("fd00::00001", "fd00::1")]
    {
        assert_eq!(parse_address(text), Some(ip(meant)));
    }
    for (text, meant) in
        [("10.1.2.3/08", "10.0.0.0/8"), ("::ffff:10.0.0.0/104", "10.0.0.0/8"), ("::ffff:1.2.3.4/64", "::/64")]
    {
        assert_eq!(field::network(text), Ok(meant.parse().unwrap()));
    }
    for text in
        ["10.0.0.0", "10.0.0.0/33", "10.0.0/8", "10.0.0.0/+8", "10.0.0.256/32", "10..0.0/8", " 10.0.0.0/8"]
    {
        assert!(field::network(text).is_err(), "{text}");
    }
}

#[test]
fn a_service_gets_the_defaults() {
    let found = service(
        "spec: {clusterIP: 'fd00::1', externalIPs: null, sessionAffinity: ClientIP, ports: [{port: 80}]}",
    );
    let expected = Service {
        families: vec![Family::V6],
        cluster_ips: vec![ip("fd00::1")],
        ports: vec![ServicePort { name: "".into(), protocol: Protocol::Tcp, port: 80, node_port: None }],
        affinity_seconds: Some(10_800),
        ..Service::default()
    };
    assert_eq!(found, expected);
}

#[test]
fn a_bad_maglev_annotation_is_named_and_the_service_is_served() {
    for (value, expected) in
        [("'true'", Some(true)), ("'false'", Some(false)), ("yes!", None), ("true", None)]
    {
        let body = format!(
            "metadata: {{name: a, annotations: {{tidegate.io/maglev: {value}}}}}\n\
             spec: {{clusterIP: 10.96.0.1, ports: [{{port: 80}}]}}"
        );
        let Loaded { events, problems, .. } = object(Kind::Service, &body);
        assert!(matches!(&events[..], [Event::Service(_, Some(it))] if it.maglev == expected), "{events:?}");
        assert_eq!(
            format!("{problems:?}").contains("tidegate.io/maglev"),
            expected.is_none(),
            "{problems:?}"
        );
    }
}

#[test]
fn a_load_balancer_needs_no_cluster_ip_and_takes_the_legacy_ranges() {
    let found = service(
        "metadata: {name: a, annotations: {service.beta.kubernetes.io/load-balancer-source-ranges: ' 10.0.0.1/8 , 1.2.3.0/24'}}
spec: {type: LoadBalancer, ports: [{port: 80}]}
status: {loadBalancer: {ingress: [{ip: 1.1.1.1}, {ip: 2.2.2.2, ipMode: Proxy}, {hostname: lb}]}}",
    );
    assert_eq!((found.families, found.load_balancer_ips), (vec![Family::V4], vec![ip("1.1.1.1")]));
    assert_eq!(found.source_ranges, ["10.0.0.0/8".parse().unwrap(), "1.2.3.0/24".parse().unwrap()]);
}

#[test]
fn objects_that_are_not_ours_give_nothing() {
    for (kind, body) in [
        (Kind::Service, "spec: {clusterIP: None}"),
        (Kind::Service, "spec: {type: ExternalName}"),
        (Kind::Service, "metadata: {name: a, labels: {service.kubernetes.io/service-proxy-name: x}}"),
        (Kind::EndpointSlice, &format!("{SLICE}addressType: FQDN\nendpoints: [{{addresses: [a.example]}}]")),
        (Kind::Pod, "spec: {hostNetwork: yes}\nstatus: {podIP: 10.0.0.1}"),
        (Kind::Pod, "status: {podIP: 10.0.0.1, phase: Succeeded}"),
        (Kind::Pod, "spec: {}"),
    ] {
        assert_eq!(good(kind, body), None, "{body}");
    }
}

#[test]
fn a_bad_service_names_its_field() {
    let cases = [
        ("ports: [{port: 80}]", "spec.clusterIP"),
        ("ports: [{port: 80}], clusterIP: 10.0.0.300", "spec.clusterIP"),
        ("ports: [{port: 80}], clusterIP: 10.0.0.1, clusterIPs: [10.0.0.2]", "spec.clusterIPs"),
        ("ports: [{port: 80}], clusterIP: 10.0.0.1, ipFamilies: [IPv6]", "spec.ipFamilies"),
        ("ports: [{port: 80}], externalIPs: [127.0.0.1]", "spec.externalIPs[0]"),
        ("ports: [{port: 80}], loadBalancerSourceRanges: [10.0.0.0/8]", "spec.loadBalancerSourceRanges"),
        ("ports: []", "spec.ports"),
        ("ports: [{port: 65536}]", "spec.ports[0].port"),
        ("ports: [{port: '80'}]", "spec.ports[0].port"),
        ("ports: [{port: 80, protocol: tcp}]", "spec.ports[0].protocol"),
        ("ports: [{port: 80, nodePort: 30080}]", "spec.ports[0].nodePort"),
        ("ports: [{port: 80, name: a}, {port: 80, name: b}]", "spec.ports[1].port"),
    ];
    assert_faults(Kind::Service, &cases, |body| format!("spec: {{{body}}}"));
}

#[test]
fn a_slice_gets_the_defaults_and_skips_ports_without_a_number() {
    let body =
        "addressType: IPv4\nports: [{port: 80}, {name: all}]\nendpoints: [{addresses: [10.0.0.1, 10.0.0.2]}]";
    let endpoint = Endpoint {
        address: ip("10.0.0.1"),
        ready: true,
        serving: true,
        terminating: false,
        node: "".into(),
        hints: None,
    };
    let expected = EndpointSlice {
        service: "web".into(),
        ports: vec![NamedPort { name: "".into(), protocol: Protocol::Tcp, port: 80 }],
        endpoints: vec![endpoint],
        trigger: None,
    };
    let found = good(Kind::EndpointSlice, &format!("{SLICE}{body}"));
    assert_eq!(found, Some(Event::EndpointSlice(Name::new("default", "a"), Some(expected))));

    let cases = [
        ("", "addressType"),
        ("addressType: IPv6\nendpoints: [{addresses: [10.0.0.1]}]", "endpoints[0].addresses"),
    ];
    assert_faults(Kind::EndpointSlice, &cases, |body| format!("{SLICE}{body}"));
}

#[test]
fn a_pod_has_the_named_ports_of_its_containers_and_sidecars() {
    let body = "metadata: {name: a, creationTimestamp: '1970-01-01T00:01:00Z', labels: {flag: null}}
spec:
  containers: [{ports: [{containerPort: 1}, {containerPort: 2, name: http}]}]
  initContainers:
  - {ports: [{containerPort: 3, name: setup}]}
  - {restartPolicy: Always, ports: [{containerPort: 4, name: proxy}]}
status: {podIPs: [{ip: 10.0.0.1}, {ip: 'fd00::1'}]}";
    let Some(Event::Pod(_, Some(pod))) = good(Kind::Pod, body) else { panic!("no pod") };
    assert_eq!(pod.ports.iter().map(|port| port.port).collect::<Vec<_>>(), [2, 4]);
    assert_eq!((pod.created, pod.addresses), (60, vec![ip("10.0.0.1"), ip("fd00::1")]));
    assert_eq!(pod.labels, [("flag", "")].into_iter().collect());
}

#[test]
fn a_namespace_cannot_claim_another_name() {
    let found = good(Kind::Namespace, "metadata: {name: a, labels: {kubernetes.io/metadata.name: b}}");
    let labels = [(Namespace::NAME_LABEL, "a")].into_iter().collect();
    assert_eq!(found, Some(Event::Namespace("a".into(), Some(Namespace { labels }))));
}

#[test]
fn a_node_lists_internal_addresses_first() {
    let body = "spec: {podCIDR: 10.1.0.0/24, taints: [{key: ToBeDeletedByClusterAutoscaler}]}
status: {addresses: [{type: ExternalIP, address: 1.1.1.1}, {type: InternalIP, address: 10.0.0.1}]}";
    let addresses = vec![ip("10.0.0.1"), ip("1.1.1.1")];
    let node =
        Node { zone: None, addresses, pod_ranges: vec!["10.1.0.0/24".parse().unwrap()], leaving: true };
    let peer = PeerNode { labels: Labels::default(), addresses: vec![ip("1.1.1.1"), ip("10.0.0.1")] };
    let as_peer = |name: &str| Event::PeerNode(name.into(), Some(peer.clone()));
    assert_eq!(object(Kind::Node, body).events, [Event::Node(Some(node)), as_peer("a")]);
    assert_eq!(object(Kind::Node, &format!("metadata: {{name: b}}\n{body}")).events, [as_peer("b")]);
    assert_eq!(object(Kind::Node, "status: {addresses: 1}").problems.len(), 1);
}

#[test]
fn only_a_pod_on_this_node_keeps_its_uid_and_counts_without_an_address() {
    let uid = |metadata: &str, rest: &str| {
        let event = good(Kind::Pod, &format!("metadata: {{name: a, uid: u{metadata}}}\n{rest}"))?;
        let Event::Pod(_, Some(pod)) = event else { panic!("{event:?}") };
        Some(pod.uid)
    };
    assert_eq!(uid("", "spec: {nodeName: a}"), Some(Some("u".into())));
    let mirror = ", annotations: {kubernetes.io/config.mirror: static}";
    assert_eq!(uid(mirror, "spec: {nodeName: a}"), Some(Some("static".into())));
    assert_eq!(uid("", "spec: {nodeName: b}"), None);
    assert_eq!(uid("", "spec: {nodeName: b}\nstatus: {podIP: 10.0.0.1}"), Some(None));
}

#[test]
fn the_agent_makes_no_pod_of_a_workload() {
    assert_eq!(good(Kind::Deployment, "spec: {template: {spec: {nodeName: a}}}"), None);
}

#[test]
fn policy_types_default_to_what_has_rules() {
    for (spec, expected) in [
        ("{}", (Some(0), None)),
        ("{egress: [], ingress: null}", (Some(0), None)),
        ("{egress: [{}]}", (Some(0), Some(1))),
        ("{policyTypes: [Egress], ingress: [{}]}", (None, Some(0))),
    ] {
        let policy = policy_in(object(Kind::NetworkPolicy, &format!("spec: {spec}"))).unwrap();
        assert_eq!(
            (policy.ingress.map(|rules| rules.len()), policy.egress.map(|rules| rules.len())),
            expected
        );
    }
}

#[test]
fn a_bad_rule_names_its_field_and_allows_nothing() {
    let cases = [
        ("{form: [{podSelector: {}}]}", "spec.ingress[0]"),
        ("{to: []}", "spec.ingress[0]"),
        ("[]", "spec.ingress[0]"),
        ("{from: [{}]}", "spec.ingress[0].from[0]"),
        ("{from: [{podSelector: {app: web}}]}", "spec.ingress[0].from[0].podSelector"),
        (
            "{from: [{podSelector: {matchLabels: {v: 1}}}]}",
            "spec.ingress[0].from[0].podSelector.matchLabels.v",
        ),
        (
            "{from: [{podSelector: {matchExpressions: [{key: a, operator: Is}]}}]}",
            "spec.ingress[0].from[0].podSelector.matchExpressions[0].operator",
        ),
        ("{from: [{ipBlock: {cidr: 10.0.0.0/33}}]}", "spec.ingress[0].from[0].ipBlock.cidr"),
        (
            "{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [11.0.0.0/9]}}]}",
            "spec.ingress[0].from[0].ipBlock.except[0]",
        ),
        ("{ports: [{port: 0}]}", "spec.ingress[0].ports[0].port"),
        ("{ports: [{port: '80'}]}", "spec.ingress[0].ports[0].port"),
        ("{ports: [{port: http, endPort: 90}]}", "spec.ingress[0].ports[0].endPort"),
        ("{ports: [{port: 91, endPort: 90}]}", "spec.ingress[0].ports[0].endPort"),
    ];
    let wrap = |rule: &str| {
        format!("spec: {{podSelector: {{}}, ingress: [{rule}, {{ports: [{{protocol: UDP}}]}}]}}")
    };
    assert_faults(Kind::NetworkPolicy, &cases, wrap);
    let all_udp = Rule { peers: None, ports: Some(vec![RulePort::Range(Protocol::Udp, 0..=65535)]) };
    for (rule, _) in cases {
        let policy = policy_in(object(Kind::NetworkPolicy, &wrap(rule))).unwrap();
        assert_eq!(policy.ingress, Some(vec![NOTHING, all_udp.clone()]), "{rule}");
    }
}

#[test]
fn a_policy_with_an_unreadable_selector_selects_nobody() {
    for spec in ["{podSelecter: {matchLabels: {a: b}}}", "{podSelector: {a: b}}", "{podSelector: []}", "[]"] {
        let loaded = object(Kind::NetworkPolicy, &format!("spec: {spec}"));
        assert_eq!((loaded.events.len(), loaded.problems.len()), (0, 1), "{spec}");
    }
}

#[test]
fn a_peer_from_a_newer_server_matches_nothing() {
    let rules =
        serde_json::json!([{"from": [{"future": {}}]}, {"from": [{"future": {}}, {"podSelector": {}}]}]);
    let object = serde_json::json!({"spec": {"podSelector": {}, "ingress": rules}});
    let (policy, fault) = network_policy::convert(&object, Origin::Server).unwrap();
    let peers: Vec<_> = policy.ingress.unwrap().into_iter().map(|rule| rule.peers).collect();
    assert_eq!(peers, [Some(vec![]), Some(vec![Peer::Pods { namespaces: None, pods: Selector::default() }])]);
    assert!(fault.is_some());
}

#[test]
fn a_servers_object_may_hold_nulls_but_no_wrong_types() {
    let slice = r#""metadata": {"labels": {"kubernetes.io/service-name": "a"}}, "addressType": "IPv4""#;
    let service = r#""spec": {"type": "LoadBalancer", "clusterIP": "10.0.0.1", "ports": [{"port": 80}]}"#;
    for (kind, fields, is_good) in [
        (Kind::EndpointSlice, format!(r#"{slice}, "endpoints": [{{"addresses": ["10.0.0.2"]}}]"#), true),
        (Kind::EndpointSlice, format!(r#"{slice}, "endpoints": null, "ports": [{{"port": null}}]"#), true),
        (Kind::EndpointSlice, format!(r#"{slice}, "endpoints": [{{"addresses": [7]}}]"#), false),
        (Kind::Service, service.into(), true),
        (
            Kind::Service,
            format!(r#"{service}, "status": {{"loadBalancer": {{"ingress": [{{"ip": "1.1.1.1"}}]}}}}"#),
            true,
        ),
        (Kind::Service, r#""spec": {"ports": [{"port": 80}]}"#.into(), true),
        (
            Kind::Pod,
            r#""metadata": {"creationTimestamp": null}, "status": {"podIP": "10.0.0.3"}"#.into(),
            true,
        ),
        (Kind::Pod, r#""status": {"podIPs": [{"ip": "x"}]}"#.into(), false),
    ] {
        let (key, object) =
            (Key::new(kind, "", "a"), serde_json::from_str(&format!("{{{fields}}}")).unwrap());
        assert_eq!(convert(&key, &object, Origin::Server, Scope::agent("a")).is_ok(), is_good, "{object}");
    }
}
