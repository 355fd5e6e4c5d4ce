//! What a draft makes of each kind of path and workload.

use std::collections::BTreeSet;

use tidegate_api::history::{History, Party};
use tidegate_core::connection::Verdict;
use tidegate_core::model::Direction;
use tidegate_explain::draft::{Draft, Settings};

use crate::histories::*;
use crate::simulated::{CLOSED, Cluster, OPEN, policies};

const EXACT: Settings =
    Settings { namespaces: &[], audit: false, include_denied: false, no_dns: true, domain_names: false };

fn draft(history: &History, settings: Settings) -> Draft {
    Draft::new(history, settings).unwrap()
}

fn enforce(history: &History, settings: Settings, more: &[Party]) -> Cluster {
    let mut cluster = Cluster::of(history, more);
    cluster.apply(policies(&draft(history, settings).yaml));
    cluster
}

fn names(draft: &Draft) -> Vec<String> {
    policies(&draft.yaml).iter().map(|(name, _)| name.to_string()).collect()
}

#[test]
fn the_example_in_the_docs_is_what_it_writes() {
    let web = labelled("shop", "web", &[("app", "web"), ("version", "v2"), ("team", "red")]);
    let history = history([
        allowed(&app("edge", "gateway"), &web, "8080/TCP"),
        allowed(&web, &block("198.51.100.7/32"), "443/TCP"),
    ]);
    let Draft { yaml, warnings } =
        draft(&history, Settings { namespaces: &["shop".into()], ..Settings::default() });
    assert!(include_str!("../../../../docs/draft.md").contains(&format!("```yaml\n{yaml}```")), "{yaml}");
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn audit_annotates_every_policy() {
    for audit in [false, true] {
        let policies = policies(&draft(&shop(), Settings { audit, ..EXACT }).yaml);
        assert_eq!(Vec::from_iter(policies.iter().map(|(_, policy)| policy.audited)), [audit; 13]);
    }
}

#[test]
fn what_the_server_denied_stays_denied_though_the_client_allowed_it() {
    let (client, server) = (app("shop", "recommend"), app("shop", "redis"));
    assert_eq!(enforce(&shop(), EXACT, &[]).ends(&client, &server, "6379"), CLOSED);
    assert!(draft(&shop(), EXACT).warnings.iter().any(|it| it.starts_with("1 denied path gets no rule")));
    let settings = Settings { include_denied: true, ..EXACT };
    assert_eq!(enforce(&shop(), settings, &[]).ends(&client, &server, "6379"), OPEN);
}

#[test]
fn exempt_paths_and_drops_that_are_not_policys_get_no_rule() {
    let (web, outside) = (app("shop", "web"), block("192.0.2.1/32"));
    let mut probe = record(&outside, &web, "80/TCP", Direction::Ingress, Verdict::Allow);
    probe.path.exempt = true;
    let mut refused = record(&web, &outside, "80/TCP", Direction::Egress, Verdict::Deny);
    refused.path.reason = Some("no_backend".into());
    let draft = draft(&history([vec![probe, refused]]), Settings { include_denied: true, ..EXACT });
    assert_eq!(names(&draft), ["shop/tidegate-deployment-web", "shop/tidegate-default-deny"]);
    assert!(!draft.yaml.contains("192.0.2.1"), "{}", draft.yaml);
}

#[test]
fn a_selector_survives_a_release_and_a_new_replica() {
    let db = |version, pod, index| {
        let labels = [
            ("role", "db"),
            ("app.kubernetes.io/version", version),
            ("helm.sh/chart", version),
            ("statefulset.kubernetes.io/pod-name", pod),
            ("apps.kubernetes.io/pod-index", index),
        ];
        labelled("shop", "db", &labels)
    };
    let (web, next) = (app("shop", "web"), db("2", "db-1", "1"));
    let history = history([allowed(&web, &db("1", "db-0", "0"), "5432/TCP")]);
    assert_eq!(enforce(&history, EXACT, std::slice::from_ref(&next)).ends(&web, &next, "5432"), OPEN);
}

#[test]
fn a_run_of_a_job_by_hand_cuts_off_no_later_run() {
    let run = |name| labelled("shop", name, &[("app", "report"), ("batch.kubernetes.io/job-name", name)]);
    let (db, next) = (app("shop", "db"), run("report-3"));
    let history = history([app("shop", "report"), run("by-hand")].map(|it| allowed(&it, &db, "5432/TCP")));
    assert_eq!(enforce(&history, EXACT, std::slice::from_ref(&next)).ends(&next, &db, "5432"), OPEN);
}

#[test]
fn a_pod_that_called_itself_may_call_its_replicas() {
    let web = app("shop", "web");
    let mut hairpin = allowed(&web, &web, "80/TCP");
    hairpin.iter_mut().for_each(|it| it.path.exempt = true);
    assert_eq!(draft(&history([hairpin]), EXACT).yaml.matches("port: 80").count(), 2);
}

#[test]
fn a_scan_an_unclear_server_and_a_nameless_pod_are_warnings() {
    let (web, db) = (app("shop", "web"), app("shop", "db"));
    let scan = (1..=100).map(|port| allowed(&block("192.0.2.7/32"), &db, &format!("{port}/TCP")));
    let mut older = [allowed(&web, &db, "50051/TCP"), allowed(&db, &web, "40000/TCP")];
    older.iter_mut().flatten().for_each(|it| it.usage.count = 0);
    let mut nameless = allowed(&block("10.244.1.99/32"), &db, "5432/TCP");
    nameless[0].usage.server_address = "10.244.1.2".parse().unwrap();
    let warnings = draft(&history(scan.chain(older).chain([nameless])), EXACT).warnings;
    let expected =
        ["either may be its server", "192.0.2.7 tried 100 ports", "10.244.1.99 is among the pods'"];
    assert_eq!(warnings.len(), expected.len(), "{warnings:?}");
    assert!(warnings.iter().zip(expected).all(|(warning, part)| warning.contains(part)), "{warnings:?}");
}

#[test]
fn a_tenants_port_53_is_not_taken_for_the_clusters_dns() {
    let (db, other) = (app("shop", "db"), app("team2", "y"));
    let history = history([
        allowed(&app("team1", "x"), &other, "53/TCP"),
        allowed(&block("192.0.2.1/32"), &db, "80/TCP"),
    ]);
    let mut cluster = enforce(&history, Settings::default(), &[coredns()]);
    assert_eq!(
        [cluster.ends(&db, &coredns(), "53/UDP"), cluster.ends(&db, &other, "53/UDP")],
        [OPEN, CLOSED]
    );
}

#[test]
fn workloads_that_differ_only_in_version_share_a_policy() {
    let [old, new] = ["v1", "v2"].map(|it| labelled("shop", it, &[("app", "web"), ("version", it)]));
    let draft = draft(&history([allowed(&old, &new, "80/TCP")]), EXACT);
    assert_eq!(names(&draft), ["shop/tidegate-deployment-v1", "shop/tidegate-default-deny"]);
    assert!(
        draft.warnings[0].starts_with("no stable label tells shop/deployment/v1 from shop/deployment/v2")
    );
}

#[test]
fn a_pod_without_labels_opens_nothing() {
    let (bare, db, other) = (labelled("shop", "bare", &[]), app("shop", "db"), app("shop", "other"));
    let history = history([allowed(&bare, &db, "5432/TCP")]);
    assert!(draft(&history, EXACT).warnings[0].starts_with("shop/deployment/bare has no stable label"));
    assert_eq!(enforce(&history, EXACT, std::slice::from_ref(&other)).ends(&other, &db, "5432"), CLOSED);
}

#[test]
fn what_no_rule_can_say_is_a_warning_and_a_comment() {
    let (web, db) = (app("shop", "web"), app("shop", "db"));
    let paths = [allowed(&web, &db, "0/ICMP"), allowed(&Party::UnknownPod, &db, "5432/TCP")];
    let history = History { gaps: vec![gap("the agent was stopped")], ..history(paths) };
    let Draft { yaml, warnings } =
        draft(&history, Settings { namespaces: &["shop".into(), "typo".into()], ..EXACT });
    let expected =
        ["no workload of namespace typo", "db ICMP will be denied", "unknown pod -> shop/deployment/db"];
    assert_eq!(warnings.len(), expected.len());
    for (warning, expected) in warnings.iter().zip(expected) {
        assert!(warning.contains(expected) && yaml.contains(&format!("# Warning: {warning}\n")), "{warning}");
    }
    assert!(
        yaml.contains("the agent was stopped")
            && !yaml.contains("namespace: typo")
            && !yaml.contains("ports:")
    );
}

#[test]
fn adjacent_addresses_are_joined_exactly_and_a_widened_block_is_a_warning() {
    let web = app("shop", "web");
    let blocks = ["192.0.2.0/32", "192.0.2.1/32", "192.0.2.2/32", "2001:db8::/64", "2001:db8::1/128"];
    let Draft { yaml, warnings } =
        draft(&history(blocks.map(|it| allowed(&web, &block(it), "443/TCP"))), EXACT);
    let written: Vec<_> = yaml.lines().filter_map(|line| line.trim().strip_prefix("cidr: ")).collect();
    assert_eq!(written, [r#""192.0.2.0/31""#, r#""192.0.2.2/32""#, r#""2001:db8::/64""#]);
    assert!(matches!(&warnings[..], [only] if only.contains("allows all of 2001:db8::/64")), "{warnings:?}");
}

#[test]
fn every_workload_gets_the_clusters_dns_over_udp_and_tcp() {
    let (web, db, mail) = (app("shop", "web"), app("shop", "db"), app("shop", "mail"));
    let (dns, public) = (app("openshift-dns", "dns"), block("192.0.2.53/32"));
    let mut lookup = allowed(&web, &dns, "5353/UDP");
    lookup[0].path.service = Some("openshift-dns/dns-default".into());
    let history = history([lookup, allowed(&web, &db, "5432/TCP"), allowed(&mail, &public, "53/UDP")]);
    let mut cluster = enforce(&history, Settings::default(), &[]);
    for protocol in ["UDP", "TCP"] {
        assert_eq!(cluster.ends(&web, &dns, &format!("5353/{protocol}")), OPEN);
        assert_eq!(cluster.ends(&db, &dns, &format!("5353/{protocol}")), OPEN);
        assert_eq!(cluster.ends(&mail, &public, &format!("53/{protocol}")), OPEN);
        assert_eq!(cluster.ends(&db, &public, &format!("53/{protocol}")), [false, true]);
    }
    let mut cluster = enforce(&history, EXACT, &[]);
    assert_eq!([cluster.ends(&web, &dns, "5353/TCP"), cluster.ends(&db, &dns, "5353/UDP")], [CLOSED; 2]);
}

#[test]
fn a_dns_server_that_was_never_seen_is_not_cut_off_by_its_own_namespace() {
    let web = app("shop", "web");
    let history = history([allowed(&web, &app("kube-system", "metrics"), "443/TCP")]);
    assert_eq!(enforce(&history, Settings::default(), &[coredns()]).ends(&web, &coredns(), "53/UDP"), OPEN);
}

#[test]
fn names_are_valid_and_unique_and_do_not_depend_on_other_workloads() {
    let long = "x".repeat(250);
    let odd = ["a.b", "a-b", "A_b", "a-", "é", &format!("{long}1"), &format!("{long}2")];
    let paths = odd.iter().enumerate().map(|(index, name)| {
        allowed(&labelled("shop", name, &[("app", &index.to_string())]), &block("192.0.2.1/32"), "80/TCP")
    });
    let all = BTreeSet::from_iter(names(&draft(&history(paths.clone()), EXACT)));
    assert_eq!(all.len(), odd.len() + 1);
    for name in all.iter().map(|name| name.strip_prefix("shop/").unwrap()) {
        let is_valid = name.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        assert!(is_valid && name.len() <= 63 && !name.ends_with('-'), "{name}");
    }
    assert_eq!(BTreeSet::from_iter(paths.flat_map(|alone| names(&draft(&history([alone]), EXACT)))), all);
}

#[test]
fn text_that_looks_like_another_type_is_quoted() {
    for text in ["true", "123", "1e3", "null", "y", "No", "0x1f", "0o7", "1_000", "2026-01-01"] {
        let pod = labelled(text, "web", &[(text, text)]);
        let yaml = draft(&history([allowed(&pod, &pod, "80/TCP")]), EXACT).yaml;
        assert!(yaml.contains(&format!("namespace: \"{text}\"\n")), "{yaml}");
        assert_eq!(yaml.matches(&format!(" \"{text}\": \"{text}\"\n")).count(), 3, "{yaml}");
    }
}

#[test]
fn nothing_breaks_out_of_a_comment_or_a_string() {
    let value = HOSTILE.replace('\u{ffff}', "");
    let pod = labelled("shop", HOSTILE, &[("app", &value)]);
    let history = History { gaps: vec![gap(HOSTILE)], ..history([allowed(&pod, &pod, "0/ICMP")]) };
    let Draft { yaml, warnings } = draft(&history, EXACT);
    assert!(!(yaml.clone() + &warnings[0]).contains(['\r', '\0', '\u{85}', '\u{2028}']), "{yaml:?}");
    let documents: Vec<serde_json::Value> = serde_saphyr::from_multiple(&yaml).unwrap();
    assert_eq!(documents.len(), 2);
    assert_eq!(documents[0]["spec"]["podSelector"]["matchLabels"]["app"], value);
}

#[test]
fn twenty_thousand_paths_give_a_policy_for_each_workload() {
    let history = cluster(1, 2_500, 4);
    assert!(history.paths.len() > 20_000);
    assert_eq!(draft(&history, Settings::default()).yaml.matches("kind: NetworkPolicy").count(), 2_502 + 3);
}
