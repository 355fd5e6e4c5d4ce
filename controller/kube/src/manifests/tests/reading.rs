use std::fs;

use serde_json::json;

use super::super::{LARGEST_FILE, documents, load, parse};
use super::{service, summary};
use crate::Scope;

fn read(bytes: impl AsRef<[u8]>) -> (String, Vec<String>) {
    let loaded = parse("f.yaml", bytes.as_ref(), "node");
    (summary(&loaded.events), loaded.problems.into_iter().map(|problem| problem.message).collect())
}

fn json(name: &str, port: u32, header: &str) -> String {
    format!(
        r#"{{{header}"metadata":{{"name":"{name}"}},"spec":{{"clusterIP":"10.96.0.1","ports":[{{"port":{port}}}]}}}}"#
    )
}

#[test]
fn every_way_to_save_two_services_reads_the_same() {
    let (a, b) = (service("a", 1), service("b", 2));
    let yaml = format!("{a}---\n{b}");
    let header = r#""apiVersion":"v1","kind":"Service","#;
    let (json_a, json_b) = (json("a", 1, header), json("b", 2, header));
    let texts = [
        yaml.replace('\n', "\r\n"),
        yaml.replace('\n', "\r"),
        format!("\u{feff}{a}\u{feff}---\n{b}"),
        format!("# note\n%YAML 1.1\n---\n---\n# empty\n--- # first\n{a}...\n---\nnull\n---\n{b}---"),
        format!("{yaml}---\napiVersion: serving.knative.dev/v1\nkind: Service\n---\nkind: Deployment\nitems: [1]"),
        format!("{json_a}{json_b}"),
        format!("{json_a} # note\n--- {json_b}"),
        format!(r#"{{"items":[{json_a},{json_b}],"kind":"List"}}"#),
        format!("apiVersion: v1\nitems:\n- {}\n- {}\nkind: ServiceList", json("a", 1, ""), json("b", 2, "")),
        "kind: List
items:
- &a {apiVersion: v1, kind: Service, metadata: {name: a}, spec: &spec {clusterIP: 10.96.0.1, ports: [port: 0x1]}}
- {metadata: {name: b}, <<: *a, spec: {<<: [*spec], ports: [port: 2.0]}}"
            .into(),
    ];
    let with_bom = format!("\u{feff}{yaml}");
    let encoded = [
        with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        yaml.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        yaml.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        [b"# caf\xe9\n", yaml.as_bytes()].concat(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        assert_eq!(read(&bytes), ("a:1 b:2".into(), vec![]), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_broken_document_names_its_line_and_spares_the_others() {
    for (broken, expected) in [
        ("kind: Service\nspec: a: b\n", "f.yaml, line 11: bad YAML"),
        ("{\"kind\":\n\"Service\" \"a\"}\n", "f.yaml, line 11: bad JSON"),
        ("kind: Service\nkind: Service\n", "f.yaml, line 11: bad YAML: \"kind\" is there twice"),
        (
            "kind:\u{a0}Service\nspec: {}\n",
            "f.yaml, line 11: bad YAML: mapping values are not allowed in this context; line 10 has a no-break",
        ),
        ("a: 1\nb: {{ .Values.b }}\n", "f.yaml, line 11: bad YAML: a key must be plain text"),
        ("// note\n{}\n", "f.yaml, line 10: neither JSON nor YAML has comments"),
        ("kind: Service\n", "f.yaml, line 10: Service: metadata.name: is required"),
        ("kind: Service.\n", "f.yaml, line 10: kind: \"Service.\" is not"),
        ("name: a\n", "f.yaml, line 10: kind: is required"),
        (
            "kind: Service\nmetadata: {name: c}\n",
            "f.yaml, line 10: Service default/c: apiVersion: must be v1",
        ),
    ] {
        let text = format!("{}---\n{broken}---\n{}", service("a", 1), service("b", 2));
        for text in [text.replace('\n', "\r\n"), text] {
            let (events, problems) = read(text);
            assert_eq!(events, "a:1 b:2");
            assert!(problems.len() == 1 && problems[0].starts_with(expected), "{problems:?}");
        }
    }
}

#[test]
fn a_policy_with_a_misspelt_kind_is_reported_and_isolates() {
    let text = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolcy, metadata: {name: p}, spec: {podSelector: {}}}";
    let (events, problems) = read(text);
    assert!(events.contains("ingress: Some([])"), "{events}");
    assert!(problems[0].contains("kind: must be NetworkPolicy"), "{problems:?}");
}

#[test]
fn control_characters_in_a_problem_are_escaped() {
    let (_, problems) = read(service(r#""a\e[2J""#, 1));
    assert!(problems[0].contains(r"default/a\u{1b}[2J: metadata.name"), "{problems:?}");
}

#[test]
fn alias_bombs_and_deep_nesting_are_refused() {
    let levels =
        (1..30).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    let bomb = format!("a0: &a0 [x]\n{}", levels.collect::<String>());
    assert!(read(bomb).1[0].contains("aliases expand to too much"));
    for deep in ["[".repeat(100_000), "- ".repeat(100_000), "{\"a\":".repeat(100_000)] {
        assert_eq!(read(deep).1.len(), 1);
    }
}

#[test]
fn the_documents_of_a_file_share_one_alias_allowance() {
    let document = format!("kind: A\na: &a {}\nb: [{}]\n---\n", "x".repeat(10_000), "*a,".repeat(600));
    assert_eq!(read(&document).1, [""; 0]);
    let (events, problems) = read(document.repeat(3) + &service("a", 1));
    assert_eq!((events.as_str(), problems.len()), ("a:1", 2));
}

#[test]
fn tags_that_tools_write_lose_no_document() {
    let text = "[!!timestamp 2024-05-01T10:00:00Z, !!int '80', !!bool no, !int 7, 0X50, 80_]";
    assert_eq!(documents(text.as_bytes()).unwrap(), [json!(["2024-05-01T10:00:00Z", 80, "no", 7, 80, 80])]);
}

#[test]
fn scalars_are_read_as_kubectl_reads_them() {
    let text = "{a: [010, 0x10, 1_000, 1e3, 12e3456, .inf, no, True, ~, '1', !!str 1], 80: x, b: 1, c: {d: 1, d: 2}}";
    let list = json!([8, 16, 1000, 1e3, "12e3456", ".inf", "no", true, null, "1", "1"]);
    assert_eq!(documents(text.as_bytes()).unwrap(), [json!({"a": list, "80": "x", "b": 1, "c": {"d": 2}})]);
}

#[test]
fn a_folder_is_read_without_its_leftovers() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::create_dir(path("sub")).unwrap();
    std::os::unix::fs::symlink("..", path("sub/loop")).unwrap();
    fs::write(path("a.yaml"), service("a", 1)).unwrap();
    fs::write(path("sub/b.YML"), service("b", 2)).unwrap();
    for leftover in [".a.yaml", "a.yaml~", "a.yaml.bak", "#a.yaml#", "README.md"] {
        fs::write(path(leftover), "{").unwrap();
    }
    fs::File::create(path("huge.json")).unwrap().set_len(LARGEST_FILE + 1).unwrap();

    let loaded = load(folder.path(), Scope::agent("node")).unwrap();
    assert_eq!(summary(&loaded.events), "a:1 b:2");
    assert!(
        loaded.problems.len() == 1
            && loaded.problems[0].message.contains("huge.json: is larger than 128 MiB")
    );
    assert!(load(&path("absent"), Scope::agent("node")).unwrap_err().to_string().contains("absent"));
}
