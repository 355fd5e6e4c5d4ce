//! `tidegate explain`, as a user runs it.

use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};

const SHOP: &str = include_str!("../shop.yaml");
const DRAFTS: &str = include_str!("../drafts.yaml");
const QUESTION: &str = "--from shop/client --to shop/web-1 --port 8080/TCP";

fn explain_with(manifests: &str, probes: &str, arguments: &str, prepare: impl Fn(&mut Command)) -> Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("shop.yaml"), manifests).unwrap();
    fs::write(folder.path().join("probes.tsv"), probes).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
    command.current_dir(&folder).args(["explain", "--manifests", "shop.yaml"]).args(arguments.split(' '));
    prepare(&mut command);
    command.output().unwrap()
}

/// Whether it succeeded, and its standard output and error.
fn explain(manifests: &str, probes: &str, arguments: &str) -> (bool, String, String) {
    let Output { status, stdout, stderr } = explain_with(manifests, probes, arguments, |_| {});
    (status.success(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

fn ask(manifests: &str, from: &str, to: &str, port: &str) -> Value {
    let (succeeded, stdout, stderr) =
        explain(manifests, "", &format!("--from {from} --to {to} --port {port} -o json"));
    assert!(succeeded, "{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

#[test]
fn the_table_names_the_deciding_rules() {
    let expected = "\
allow: shop/client -> shop/web-1 on 8080/TCP

DESTINATION      DIRECTION  AT           VERDICT  REASON
10.244.1.2:8080  egress     shop/client  allow    NetworkPolicy shop/client, spec.egress[0]
10.244.1.2:8080  ingress    shop/web-1   allow    NetworkPolicy shop/web, spec.ingress[1]
";
    assert_eq!(explain(SHOP, "", QUESTION), (true, expected.into(), String::new()));
}

#[test]
fn a_denial_names_the_isolating_policies() {
    let answer = ask(SHOP, "shop/stranger", "shop/web-1", "8080");
    assert_eq!(answer["verdict"], "deny");
    assert_eq!(answer["connections"][0]["egress"]["verdict"], "allow");
    assert_eq!(answer["connections"][0]["ingress"]["isolated_by"], json!(["shop/web"]));
}

#[test]
fn the_nearest_miss_comes_first() {
    let deny_all = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: all, namespace: shop}, spec: {}}";
    let (_, table, _) =
        explain(&format!("{DRAFTS}---\n{deny_all}"), "", "--from shop/report --to shop/deploy/web --port 81");
    let lines: Vec<_> = table.lines().rev().take(3).map(str::trim).collect();
    assert!(lines[2].ends_with("deny     isolated by shop/all, shop/web, and no rule matches"), "{table}");
    assert_eq!(lines[1], "shop/web, spec.ingress[0]: peer matches, port 81 is not listed");
    assert_eq!(lines[0], "shop/all: it has no rules for this direction");
}

#[test]
fn a_cluster_policy_is_named_with_its_kind_and_tier() {
    let egress = &ask(DRAFTS, "shop/report", "203.0.113.7", "25")["connections"][0]["egress"];
    let found = ["verdict", "kind", "tier", "policy", "rule", "rule_name"].map(|field| &egress[field]);
    assert_eq!(json!(found), json!(["deny", "ClusterNetworkPolicy", "Admin", "guard", 1, "no-mail"]));

    let passed = &ask(DRAFTS, "shop/web", "shop/report", "25")["connections"][0];
    assert_eq!(passed["verdict"], "allow");
    let pass = r#"ClusterNetworkPolicy guard (Admin tier, priority 10), spec.egress[0] "own-pods""#;
    assert_eq!(passed["egress"]["passed_by"], json!([pass]));
}

#[test]
fn an_audited_policy_would_drop() {
    let annotated = SHOP.replace(
        "NetworkPolicy\nmetadata: {name: web,",
        "NetworkPolicy\nmetadata: {annotations: {tidegate.io/audit: 'true'}, name: web,",
    );
    for (manifests, flag) in [(annotated.as_str(), ""), (SHOP, " --policy-audit")] {
        let answer = ask(manifests, "shop/stranger", "shop/web-1", &format!("8080{flag}"));
        assert_eq!((&answer["verdict"], &answer["would_drop"]), (&json!("allow"), &json!(true)));
        let ingress = &answer["connections"][0]["ingress"];
        assert_eq!(ingress["would_drop"], "isolated by shop/web, and no rule matches");
        assert_eq!(ingress["misses"][0]["audited"], true);
        assert_eq!(ask(manifests, "shop/client", "shop/web-1", &format!("8080{flag}"))["would_drop"], false);
    }
}

#[test]
fn every_kind_of_workload_stands_for_its_pods() {
    let pod = "metadata: {name: job, namespace: shop, labels: {app: LABEL}}";
    let workload =
        "metadata: {name: job, namespace: shop}, spec: {template: {metadata: {labels: {app: LABEL}}}}";
    for (version, kind, body) in [
        ("v1", "Pod", pod),
        ("v1", "ReplicationController", workload),
        ("apps/v1", "Deployment", workload),
        ("apps/v1", "StatefulSet", workload),
        ("apps/v1", "DaemonSet", workload),
        ("apps/v1", "ReplicaSet", workload),
        ("batch/v1", "Job", workload),
    ] {
        for (label, verdict) in [("report", "allow"), ("other", "deny")] {
            let manifests = format!(
                "{DRAFTS}---\n{{apiVersion: {version}, kind: {kind}, {}}}",
                body.replace("LABEL", label)
            );
            assert_eq!(ask(&manifests, "shop/job", "shop/web", "8080")["verdict"], verdict, "{kind}");
        }
    }
}

#[test]
fn a_service_without_address_or_slices_leads_to_the_pods_that_it_selects() {
    let answer = ask(DRAFTS, "shop/cronjob/report", "shop/service/web", "80 --cluster-cidr 172.16.0.0/24");
    assert_eq!((&answer["verdict"], &answer["service"]), (&json!("allow"), &json!("shop/web")));
    let connection = &answer["connections"][0];
    assert_eq!(connection["destination"], json!({"address": "172.16.0.254", "pod": "shop/deployment/web"}));
    assert_eq!(connection["port"], 8080);
    assert!(
        ask(DRAFTS, "shop/report", "shop/web", "80")["notes"][0].to_string().contains("shop/service/web")
    );
}

#[test]
fn a_name_that_does_not_fit_says_why() {
    let twins = format!(
        "{DRAFTS}---\n{{apiVersion: batch/v1, kind: Job, metadata: {{name: web, namespace: shop}}, spec: {{template: {{}}}}}}"
    );
    for (arguments, reason) in [
        (
            "--from shop/report --to shop/web",
            "both a Deployment shop/web and a Job shop/web; write shop/deployment/web",
        ),
        ("--from shop/svc/web --to shop/report", "Service shop/web opens no connections"),
        ("--from shop/report --to shop/svc/web", "has no port 81/TCP"),
        ("--from shop/report --to shop/job/absent", "the manifests have no Job shop/absent"),
        (
            "--from shop/report --to shop/job/web --cluster-cidr 10.0.0.0/31",
            "10.0.0.0/31 has too few addresses",
        ),
    ] {
        let (succeeded, _, stderr) = explain(&twins, "", &format!("{arguments} --port 81"));
        assert!(!succeeded && stderr.contains(reason), "{stderr}");
    }
}

#[test]
fn a_service_is_judged_at_each_backend() {
    let answer = ask(SHOP, "shop/client", "10.96.0.10", "80/tcp");
    assert_eq!((&answer["verdict"], &answer["service"]), (&json!("allow"), &json!("shop/web")));
    assert_eq!(answer["connections"][1]["destination"]["pod"], "shop/web-2");
    assert_eq!(answer["connections"][1]["port"], 8080);

    let mixed = ask(SHOP, "shop/web-1", "10.96.0.10", "80");
    assert_eq!((&mixed["verdict"], &mixed["connections"][0]["verdict"]), (&json!("deny"), &json!("allow")));

    let without_endpoints = SHOP.replace("service-name: web", "service-name: other");
    assert_eq!(ask(&without_endpoints, "shop/stranger", "10.96.0.10", "80")["verdict"], "deny");
}

#[test]
fn a_local_service_keeps_to_the_clients_node() {
    let local = SHOP.replace("  clusterIP:", "  internalTrafficPolicy: Local\n  clusterIP:");
    for (client, backend) in [("shop/client", "shop/web-1"), ("shop/stranger", "shop/web-2")] {
        let answer = ask(&local, client, "10.96.0.10", "80");
        assert_eq!(answer["connections"].as_array().unwrap().len(), 1);
        assert_eq!(answer["connections"][0]["destination"]["pod"], backend);
    }
}

#[test]
fn probes_are_answered_row_for_row_however_they_were_saved() {
    let table = "\
from to protocol port verdict
shop/client shop/web-1 UDP 8080 deny
10.244.1.1 shop/web-2 TCP 8080 allow
shop/web-2 shop/client SCTP 1 allow
shop/web-1 shop/web-1 TCP 1 allow
203.0.113.7 shop/web-1 SCTP 1 allow
203.0.113.200 shop/web-1 TCP 8080 deny
shop/monitor 198.51.100.1 TCP 1 allow
shop/monitor shop/web-1 TCP 1 allow
shop/monitor shop/web-2 TCP 8080 deny
shop/client shop/monitor TCP 8080 deny
"
    .replace(' ', "\t");
    let probes = table.replace("allow", "ignored");
    let headerless = probes.split_once('\n').unwrap().1.to_owned();
    let windows = format!("\u{feff}{}", probes.replace('\n', "\r\n\r\n"));
    let exported = format!("Must work\t\t\t\n\t\t\t\n{}", probes.replace("8080", "8080.0"));
    for saved in
        [exported, probes.replace('\t', ","), probes.replace('\t', "  "), headerless, windows, probes]
    {
        assert_eq!(
            explain(SHOP, &saved, "--probes probes.tsv"),
            (true, table.clone(), String::new()),
            "{saved}"
        );
    }
}

#[test]
fn a_bad_probe_names_its_line() {
    for (row, reason) in [
        ("shop/client\tshop/web-1\tTCP\t0", "\"0\" is not a port"),
        ("shop/client\tshop/web-1\tTCP", "has no `port`"),
        ("shop/client\tshop/absent\tTCP\t80", "the manifests have no Pod shop/absent"),
        ("fd00::9\tshop/web-1\tTCP\t80", "fd00::9 and shop/web-1 have no address family in common"),
    ] {
        let probes = format!("from\tto\tprotocol\tport\n\n{row}\n");
        let (succeeded, stdout, stderr) = explain(SHOP, &probes, "--probes probes.tsv");
        assert!(!succeeded && stdout.is_empty());
        assert!(stderr.contains(&format!("probes.tsv, line 3: {reason}")), "{stderr}");
    }
}

#[test]
fn a_manifest_problem_fails_the_command_after_the_answer() {
    let (succeeded, stdout, stderr) = explain(&SHOP.replace("- from:", "- form:"), "", QUESTION);
    assert!(!succeeded && stdout.starts_with("deny: "), "{stdout}");
    assert!(stderr.contains("NetworkPolicy shop/web: spec.ingress[0]: unknown field `form`"), "{stderr}");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let output = explain_with(SHOP, "", QUESTION, |command| {
        command.stdout(std::io::pipe().unwrap().1);
    });
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn a_domain_name_is_judged_as_after_its_lookup() {
    let manifests = "
{apiVersion: v1, kind: Pod, metadata: {name: client, namespace: shop}, status: {podIP: 10.244.1.5}}
---
{apiVersion: policy.networking.k8s.io/v1alpha1, kind: AdminNetworkPolicy, metadata: {name: outward}, spec: {
  priority: 1, subject: {namespaces: {}}, egress: [
    {action: Deny, to: [networks: [0.0.0.0/0]], ports: [portNumber: {port: 22}]},
    {action: Allow, to: [domainNames: ['*.example.com'], networks: [192.0.2.0/24]]},
    {action: Deny, to: [networks: [0.0.0.0/0]]}]}}";
    let rule = |to, port| ask(manifests, "shop/client", to, port)["connections"][0]["egress"]["rule"].clone();
    let questions = [
        ("API.example.com.", "443"),
        ("192.0.2.1", "443"),
        ("api.example.com", "22"),
        ("example.com", "443"),
    ];
    assert_eq!(questions.map(|(to, port)| rule(to, port)), [1, 1, 0, 2]);

    let probes = "from\tto\tprotocol\tport\nshop/client\ta.b.example.com\tTCP\t80\n";
    assert!(explain(manifests, probes, "--probes probes.tsv").1.ends_with("80\tallow\n"));
    for (question, complaint) in [
        ("--from example.com --to shop/client --port 80", "only a server can be"),
        ("--from shop/client --to *.example.com --port 80", "nor a domain name"),
        ("--from shop/client --to 10.0.0 --port 80", "nor an IP address"),
    ] {
        let (succeeded, _, stderr) = explain(manifests, "", question);
        assert!(!succeeded && stderr.contains(complaint), "{stderr}");
    }
}
