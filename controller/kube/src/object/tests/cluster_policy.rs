use super::*;

const CLUSTER: Kind = Kind::ClusterNetworkPolicy;
const ADMIN: Kind = Kind::AdminNetworkPolicy;
const BASELINE: Kind = Kind::BaselineAdminNetworkPolicy;
const EVERYWHERE: &str = "subject: {namespaces: {}}";

fn read(kind: Kind, spec: &str) -> (Option<ClusterPolicy>, Vec<String>) {
    let mut loaded = object(kind, &format!("metadata: {{name: default}}\nspec: {{{spec}}}"));
    let policy = loaded.events.pop().map(|event| match event {
        Event::ClusterPolicy(found, _, Some(policy)) if Some(found) == kind.cluster_policy() => policy,
        other => panic!("{other:?}"),
    });
    (policy, loaded.problems.into_iter().map(|problem| problem.message).collect())
}

fn egress(kind: Kind, rules: &str) -> (Vec<(Action, Rule)>, Vec<String>) {
    let rank = match kind {
        CLUSTER => "tier: Admin, priority: 1,",
        ADMIN => "priority: 1,",
        _ => "",
    };
    let (policy, problems) = read(kind, &format!("{rank} {EVERYWHERE}, egress: [{rules}]"));
    (policy.unwrap().egress.into_iter().map(|ordered| (ordered.action, ordered.rule)).collect(), problems)
}

fn label(key: &str) -> Selector {
    Selector(vec![Requirement { key: key.into(), operator: Operator::In(vec!["x".into()]) }])
}

#[test]
fn each_kind_has_its_tier_and_priority() {
    for (kind, rank, expected) in [
        (CLUSTER, "tier: Baseline, priority: 1000,", (Tier::Baseline, 1000)),
        (CLUSTER, "tier: Admin, priority: 0,", (Tier::Admin, 0)),
        (ADMIN, "priority: 7,", (Tier::Admin, 7)),
        (BASELINE, "", (Tier::Baseline, i32::MAX)),
    ] {
        let subject = "{namespaceSelector: {matchLabels: {a: x}}, podSelector: {matchLabels: {b: x}}}";
        let (policy, problems) = read(kind, &format!("{rank} subject: {{pods: {subject}}}"));
        let policy = policy.unwrap();
        assert_eq!(((policy.tier, policy.priority), problems), (expected, vec![]));
        assert_eq!((policy.namespaces, policy.pods), (label("a"), label("b")));
    }
}

#[test]
fn both_versions_spell_the_same_rules() {
    let peers =
        "[{namespaces: {matchLabels: {a: x}}}, {nodes: {matchLabels: {b: x}}}, {networks: [10.0.0.1/8]}]";
    let numbered = Rule {
        peers: Some(vec![
            Peer::Pods { namespaces: Some(label("a")), pods: Selector::default() },
            Peer::Nodes(label("b")),
            Peer::Block { network: "10.0.0.0/8".parse().unwrap(), except: vec![] },
        ]),
        ports: Some(vec![RulePort::Range(Protocol::Tcp, 80..=80), RulePort::Range(Protocol::Sctp, 1..=9)]),
    };
    let named = Rule {
        peers: Some(vec![Peer::Pods { namespaces: Some(Selector::default()), pods: label("c") }]),
        ports: Some(Protocol::ALL.map(|protocol| RulePort::Named(protocol, "dns".into())).into()),
    };
    let expected = (vec![(Action::Allow, numbered), (Action::Pass, named)], vec![]);
    let newer = format!(
        "{{action: Accept, to: {peers}, protocols: [{{tcp: {{destinationPort: {{number: 80}}}}}},
           {{sctp: {{destinationPort: {{range: {{start: 1, end: 9}}}}}}}}]}},
         {{action: Pass, to: [pods: {{podSelector: {{matchLabels: {{c: x}}}}}}], protocols: [destinationNamedPort: dns]}}"
    );
    assert_eq!(egress(CLUSTER, &newer), expected);
    let older = format!(
        "{{action: Allow, to: {peers}, ports: [portNumber: {{port: 80}}, portRange: {{protocol: SCTP, start: 1, end: 9}}]}},
         {{action: Pass, to: [pods: {{namespaceSelector: {{}}, podSelector: {{matchLabels: {{c: x}}}}}}], ports: [namedPort: dns]}}"
    );
    assert_eq!(egress(ADMIN, &older), expected);
}

#[test]
fn an_unreadable_rule_matches_nothing_if_it_allows_and_else_denies_everything() {
    for (rest, field) in [
        ("to: [namespaces: {}, domainNames: []], ports: [portNumber: {port: 1}]", ".to[1].domainNames: "),
        ("to: [domainNames: [a.test]], ports: [namedPort: a]", ".to[0].domainNames: may not be combined"),
        ("to: [{}]", ".to[0]: needs exactly one"),
        ("to: [future: {}]", ".to[0]: `future`"),
        ("to: [{namespaces: {}, nodes: {}}]", ".to[0]: needs exactly one"),
        ("to: []", ".to: needs a list"),
        ("to: [networks: []]", ".to[0].networks: needs a list"),
        ("to: [networks: [10.0.0.0]]", ".to[0].networks[0]: "),
        ("to: [namespaces: {a: b}]", ".to[0].namespaces: unknown field `a`"),
        ("to: [pods: {podSelector: {}}]", ".to[0].pods: missing field"),
        ("to: [nodes: {}], ports: [namedPort: a]", ".to[0].nodes: may not be combined"),
        ("to: [nodes: {}], ports: []", ".ports: needs a list"),
        ("to: [nodes: {}], ports: [{}]", ".ports[0]: needs exactly one"),
        ("to: [nodes: {}], ports: [portRange: {start: 2, end: 1}]", ".ports[0].portRange.end: "),
        ("to: [nodes: {}], protocols: []", ": unknown field `protocols`"),
    ] {
        let nothing = (Action::Allow, Rule { peers: Some(vec![]), ports: None });
        let deny_all = (Action::Deny, Rule::default());
        for (action, closed) in [("Allow", &nothing), ("Deny", &deny_all), ("Pass", &deny_all)] {
            let (rules, problems) =
                egress(ADMIN, &format!("{{action: {action}, {rest}}}, {{action: Pass, to: [nodes: {{}}]}}"));
            assert_eq!((&rules[0], rules[1].0), (closed, Action::Pass), "{rest}");
            let start = format!("f.yaml, line 1: AdminNetworkPolicy default: spec.egress[0]{field}");
            assert!(problems.len() == 1 && problems[0].starts_with(&start), "{problems:?}");
        }
    }
}

#[test]
fn domain_names_count_in_an_admin_rule_that_allows_and_fail_closed_elsewhere() {
    let rule = |action| {
        format!("{{action: {action}, to: [domainNames: [API.Example.com., '*.a_b.test'], nodes: {{}}]}}")
    };
    let names = Peer::of_domain_names(["api.example.com", "*.a_b.test"].map(|it| it.parse().unwrap()));
    let (nodes, allowing) = (Peer::Nodes(Selector::default()), |peers| {
        vec![(Action::Allow, Rule { peers: Some(peers), ports: None })]
    });
    for (kind, action) in [(CLUSTER, "Accept"), (ADMIN, "Allow")] {
        assert_eq!(egress(kind, &rule(action)), (allowing(vec![names.clone(), nodes.clone()]), Vec::new()));
    }
    for action in ["Deny", "Pass"] {
        let (rules, problems) = egress(ADMIN, &rule(action));
        assert_eq!(rules, [(Action::Deny, Rule::default())]);
        assert!(
            problems[0]
                .ends_with("to[0].domainNames: is only for rules that allow; the rule denies all traffic"),
            "{problems:?}"
        );
    }
    let (rules, problems) = egress(BASELINE, &rule("Allow"));
    assert_eq!(rules, allowing(vec![nodes]));
    assert!(problems[0].contains("to[0].domainNames: is only for the Admin tier"), "{problems:?}");
}

#[test]
fn a_bad_domain_name_is_named_and_the_others_count() {
    let (long, deep) = (format!("{}.test", "a".repeat(64)), format!("*{}", ".a".repeat(11)));
    for (name, reason) in [
        ("*.com", "needs at least two labels"),
        ("localhost", "needs at least two labels"),
        ("a*.example.com", "only as its whole first label"),
        ("a.*.example.com", "only as its whole first label"),
        ("https://example.com", "has the label \"https://example\""),
        ("-a.test", "has the label"),
        ("a..test", "is no domain name"),
        ("bücher.test", "is no domain name"),
        (&long, "is no domain name"),
        (&deep, "more than 10 labels"),
    ] {
        let (rules, problems) =
            egress(ADMIN, &format!("{{action: Allow, to: [domainNames: [a.test, '{name}']]}}"));
        assert_eq!(rules[0].1.peers, Some(vec![Peer::of_domain_names(["a.test".parse().unwrap()])]));
        assert!(problems[0].contains(".domainNames[1]: ") && problems[0].contains(reason), "{problems:?}");
    }
}

#[test]
fn an_action_of_another_kind_denies_what_the_rule_matches() {
    for (kind, action) in [(CLUSTER, "Allow"), (ADMIN, "Accept"), (BASELINE, "Pass"), (ADMIN, "null")] {
        let (rules, problems) = egress(kind, &format!("{{action: {action}, to: [nodes: {{}}]}}"));
        let to_nodes = Rule { peers: Some(vec![Peer::Nodes(Selector::default())]), ports: None };
        assert_eq!(rules, [(Action::Deny, to_nodes)]);
        assert!(problems[0].contains("spec.egress[0].action: "), "{problems:?}");
    }
}

#[test]
fn a_policy_without_a_subject_or_a_rank_has_no_effect() {
    for (spec, reason) in [
        ("tier: Admin, priority: 1", "spec.subject: needs exactly one"),
        ("tier: Admin, priority: 1, subjects: {namespaces: {}}", "spec: unknown field `subjects`"),
        ("priority: 1, subject: {namespaces: {}}", "spec.tier: is required"),
        ("tier: Admin, priority: 1001, subject: {namespaces: {}}", "spec.priority: "),
    ] {
        let (policy, problems) = read(CLUSTER, spec);
        assert!(policy.is_none() && problems[0].contains(reason), "{problems:?}");
    }
    let misnamed = object(BASELINE, &format!("spec: {{{EVERYWHERE}}}"));
    assert!(misnamed.events.is_empty() && misnamed.problems[0].message.contains("metadata.name"));
    let misspelt =
        parse("f.yaml", b"{apiVersion: policy.networking.k8s.io/v1alpha1, kind: AdminPolicy}", "a");
    assert!(misspelt.problems[0].message.contains("has no AdminPolicy"));
}

#[test]
fn only_the_word_true_audits_a_policy() {
    for (kind, spec) in [
        (Kind::NetworkPolicy, "podSelector: {}".into()),
        (CLUSTER, format!("tier: Admin, priority: 1, {EVERYWHERE}")),
        (ADMIN, format!("priority: 1, {EVERYWHERE}")),
        (BASELINE, EVERYWHERE.into()),
    ] {
        for (value, expected) in
            [("'true'", (true, 0)), ("'false'", (false, 0)), ("'True'", (false, 1)), ("true", (false, 1))]
        {
            let metadata = format!("{{name: default, annotations: {{tidegate.io/audit: {value}}}}}");
            let loaded = object(kind, &format!("metadata: {metadata}\nspec: {{{spec}}}"));
            let audited = match &loaded.events[..] {
                [Event::NetworkPolicy(_, Some(policy))] => policy.audited,
                [Event::ClusterPolicy(_, _, Some(policy))] => policy.audited,
                other => panic!("{other:?}"),
            };
            assert_eq!((audited, loaded.problems.len()), expected, "{kind:?} {value}");
        }
    }
}
