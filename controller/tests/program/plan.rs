//! `tidegate plan --manifests`, as a user runs it.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

const SHOP: &str = include_str!("../shop.yaml");
const DRAFTS: &str = include_str!("../drafts.yaml");
const PROBES: &str =
    "from to protocol port\nshop/report shop/service/web TCP 80\nshop/web shop/report TCP 80\n";

/// The exit status, and the answer or else the complaint.
fn plan(manifests: &str, change: &str, arguments: &str) -> (i32, Value) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("base.yaml", manifests), ("change.yaml", change), ("probes.tsv", PROBES)] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let output = Command::new(env!("CARGO_BIN_EXE_tidegate"))
        .current_dir(&folder)
        .args(["plan", "--manifests", "base.yaml", "-o", "json"])
        .args(arguments.split(' '))
        .stdin(File::open(folder.path().join("change.yaml")).unwrap())
        .output()
        .unwrap();
    let complaint = |_| String::from_utf8_lossy(&output.stderr).into();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap_or_else(complaint))
}

#[test]
fn the_same_objects_cost_nothing() {
    for manifests in [SHOP, DRAFTS] {
        let (code, forecast) = plan(manifests, manifests, "-f -");
        assert_eq!(
            (code, &forecast["maps"], &forecast["cut"]),
            (0, &json!([]), &Value::Null),
            "{forecast:#}"
        );
    }
}

#[test]
fn the_cost_is_that_of_one_node() {
    let replica = "{apiVersion: v1, kind: Pod, metadata: {name: two, namespace: shop, labels: {app: client}},
                    spec: {nodeName: node-c}, status: {podIP: 10.244.3.1}}";
    let (_, forecast) = plan(SHOP, replica, "-f change.yaml --node-name node-a");
    assert_eq!(forecast["maps"], json!([{"map": "policy_peers", "written": 1, "deleted": 0}]));

    let deletion = |node| plan(SHOP, "", &format!("--delete shop/netpol/client --node-name {node}")).1;
    assert!(deletion("node-a")["deleted"].as_u64() > Some(0));
    assert_eq!(deletion("node-b")["maps"], json!([]));
}

#[test]
fn a_probe_that_stops_working_fails_the_gate() {
    let gate = "-f change.yaml --probes probes.tsv";
    for (old, new, reason) in [
        (
            "- port: http",
            "- port: 81",
            "ingress: isolated by shop/web, and no rule matches (peer matches, port 8080 is not listed)",
        ),
        ("labels: {app: report}", "labels: {app: audit}", "peer is not selected"),
        ("selector: {app: web}", "selector: {app: www}", "the Service no longer serves this client"),
        ("port: 80,", "port: 88,", "has no port 80/TCP"),
    ] {
        let (code, forecast) = plan(DRAFTS, &DRAFTS.replacen(old, new, 1), gate);
        assert_eq!((code, &forecast["cut"]), (3, &json!(1)), "{forecast:#}");
        let cut = &forecast["connections"][0];
        assert_eq!(
            (&cut["client"]["pod"], &cut["service"]),
            (&json!("shop/cronjob/report"), &json!("shop/web"))
        );
        assert!(cut["reason"].to_string().contains(reason), "{cut}");
    }
    let (code, audited) =
        plan(DRAFTS, &DRAFTS.replace("- port: http", "- port: 81"), &format!("{gate} --policy-audit"));
    assert_eq!((code, &audited["connections"][0]["fate"]), (0, &json!("would_drop")));
    assert_eq!(plan(DRAFTS, "", "--delete cnp/guard --probes probes.tsv").0, 0);
    assert_eq!(plan(DRAFTS, "", "--delete Deployment/shop/web --probes probes.tsv").1["cut"], 2);
}

#[test]
fn a_mistake_never_passes_the_gate() {
    for (change, arguments, reason) in [
        ("", "-f change.yaml", "holds no object"),
        ("", "-f absent.yaml", "absent.yaml"),
        (&SHOP.replace("- from:", "- form:"), "-f change.yaml", "unknown field `form`"),
        ("", "--delete shop/netpol/absent", "the manifests have no NetworkPolicy shop/absent"),
        ("", "--delete web", "expected NAMESPACE/KIND/NAME"),
        ("", "--delete namespace/shop", "name the objects in Namespace shop"),
    ] {
        let (code, printed) = plan(SHOP, change, arguments);
        assert!(code == 1 && printed.to_string().contains(reason), "{arguments}: {code} {printed}");
    }
}
