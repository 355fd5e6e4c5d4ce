//! Against a scripted server, which can say things that a real one will not.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{StatusCode, Uri};
use serde_json::{Value, json};
use tidegate_core::model::{Event, Name, NetworkPolicy};
use tokio::sync::mpsc;

use super::{ApiOptions, Servers};
use crate::{Key, Kind, Update};

/// Text that the request's query must hold, and the status and body of the answer.
type Step = (&'static str, u16, String);

/// Answers requests for Services from the script. The other kinds are empty, and their watches stay silent.
async fn serve(script: Vec<Step>) -> Servers {
    let script = Arc::new(Mutex::new(VecDeque::from(script)));
    let answer = move |uri: Uri| async move {
        let query = uri.query().unwrap_or_default();
        let step = match uri.path().ends_with("/services") {
            true => script.lock().unwrap().pop_front(),
            false => (!query.contains("watch=true")).then(|| ("", 200, page("1", "", &[]))),
        };
        match step {
            Some((wanted, status, body)) if query.contains(wanted) => {
                (StatusCode::from_u16(status).unwrap(), body)
            }
            Some((wanted, ..)) => (StatusCode::IM_A_TEAPOT, format!("expected {wanted} in {query}")),
            None => std::future::pending().await,
        }
    };
    client_of(axum::Router::new().fallback(answer)).await
}

async fn client_of(routes: axum::Router) -> Servers {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    Servers::new(None, Some(&url), &ApiOptions { api_timeout: 50, api_tls_name: None }).await.unwrap()
}

/// Compares each update's start, leaving out `Listed` and the empty lists of the other kinds.
async fn expect(script: Vec<Step>, expected: &[&str]) {
    expect_from(serve(script).await, expected).await;
}

async fn expect_from(servers: Servers, expected: &[&str]) {
    let (sender, mut updates) = mpsc::channel(16);
    let following = tokio::spawn(super::follow(servers, "node".into(), sender));
    let (mut expected, mut listed, mut changes) = (expected.iter().peekable(), false, 0);
    while expected.peek().is_some() || !listed {
        let found =
            match tokio::time::timeout(Duration::from_secs(30), updates.recv()).await.unwrap().unwrap() {
                Update::Listed => {
                    assert!(!listed && changes >= 9, "Listed came twice, or before all nine lists");
                    listed = true;
                    continue;
                }
                Update::Changes(events) => {
                    changes += 1;
                    events.iter().map(describe).collect()
                }
                Update::Problem { key, message } => message.unwrap_or(format!("cleared {key}")),
            };
        if !found.is_empty() {
            let wanted = expected.next().unwrap();
            assert!(found.starts_with(wanted), "expected {wanted}, found {found}");
        }
    }
    drop(updates);
    following.await.unwrap().unwrap();
}

fn describe(event: &Event) -> String {
    let Event::Service(name, service) = event else { panic!("{event:?}") };
    format!("{}{};", if service.is_some() { "+" } else { "-" }, name.name)
}

fn service(name: &str, version: &str, port: Value) -> Value {
    json!({
        "metadata": {"name": name, "namespace": "default", "resourceVersion": version},
        "spec": {"clusterIP": "10.96.0.1", "ports": [{"port": port}]},
    })
}

fn page(version: &str, next: &str, items: &[Value]) -> String {
    json!({"metadata": {"resourceVersion": version, "continue": next}, "items": items}).to_string()
}

fn line(r#type: &str, object: Value) -> String {
    format!("{}\n", json!({"type": r#type, "object": object}))
}

#[tokio::test]
async fn pages_make_one_change_and_a_relist_finds_deletions() {
    let good = |name, version| service(name, version, json!(80));
    let bookmark = line("BOOKMARK", json!({"metadata": {"resourceVersion": "7"}}));
    let script = vec![
        ("limit=", 200, page("5", "more", &[good("a", "1")])),
        ("continue=more", 200, page("5", "", &[good("b", "2")])),
        ("resourceVersion=5", 200, line("MODIFIED", good("a", "6")) + &bookmark + r#"{"type":"ADD"#),
        ("metadata.name%3Da", 200, page("7", "", &[good("a", "6")])),
        ("resourceVersion=7", 200, line("ERROR", json!({"code": 410, "metadata": {}}))),
        ("limit=", 200, page("9", "", &[good("b", "2")])),
        ("resourceVersion=9", 200, line("DELETED", good("b", "10"))),
    ];
    expect(script, &["+a;+b;", "+a;", "+b;-a;", "-b;"]).await;
}

#[tokio::test]
async fn a_broken_protobuf_object_spoils_only_itself() {
    use crate::protobuf::sample::{bytes, envelope, event, list, number};
    let service = |name: &str, port: Vec<u8>| {
        [bytes(1, bytes(1, name)), bytes(2, [bytes(1, port), bytes(3, "10.96.0.1")].concat())].concat()
    };
    let good = |name| service(name, number(3, 80));
    let listed =
        [good("a"), service("b", bytes(3, "80")), service("c", vec![0xff]), service("d", number(3, -1))];
    let status = |code| [bytes(3, "go away"), number(6, code)].concat();
    let script = Arc::new(Mutex::new(VecDeque::from([
        (200, list("5", &listed)),
        (200, [event("ADDED", &good("e")), event("ERROR", &status(410))].concat()),
        (200, list("x", &[good("a"), good("b"), good("c"), good("d"), good("e")])),
        (200, [&event("DELETED", &good("a"))[..], &event("DELETED", &good("b"))[..20]].concat()),
        (403, envelope("Status", &status(403))),
    ])));
    let answer = move |uri: Uri| async move {
        let step = script.lock().unwrap().pop_front_if(|_| uri.path().ends_with("/services"));
        let (media_type, status, body) = match step {
            Some((status, body)) => (crate::protobuf::MEDIA_TYPE, status, body),
            None if uri.to_string().contains("watch=true") => std::future::pending().await,
            None => ("application/json", 200, page("1", "", &[]).into()),
        };
        (StatusCode::from_u16(status).unwrap(), [("content-type", media_type)], body)
    };
    let expected = [
        "Service default/b: spec.ports[0].port: it has another protobuf type",
        "Service default/c: spec.ports[0]: the protobuf message is broken",
        "Service default/d: spec.ports[0].port: -1 is not a port",
        "+a;",
        "+e;",
        "cleared Service default/b",
        "cleared Service default/c",
        "cleared Service default/d",
        "+a;+b;+c;+d;+e;",
        "-a;",
        "cannot watch services: go away; grant",
    ];
    expect_from(client_of(axum::Router::new().fallback(answer)).await, &expected).await;
}

#[tokio::test]
async fn only_a_first_list_comes_in_parts_and_one_that_starts_over_takes_them_back() {
    let many = Vec::from_iter((0..200).map(|number| service(&format!("s{number}"), "1", json!(80))));
    let changes = |sign: &str, numbers: std::ops::Range<usize>| {
        String::from_iter(numbers.map(|it| format!("{sign}s{it};")))
    };
    let script = vec![
        ("limit=", 200, page("5", "more", &many)),
        ("continue=more", 410, "expired".into()),
        ("", 200, page("6", "", &many[1..])),
        ("resourceVersion=6", 200, line("ERROR", json!({"code": 410, "metadata": {}}))),
        ("limit=", 200, page("7", "", &many)),
    ];
    let expected =
        [changes("+", 0..128), changes("+", 1..129), changes("+", 129..200) + "-s0;", changes("+", 0..200)];
    expect(script, &expected.each_ref().map(String::as_str)).await;
}

#[tokio::test]
async fn only_the_first_list_may_come_from_the_servers_cache() {
    let mut servers = serve(vec![
        ("resourceVersion=0", 200, page("5", "", &[service("a", "1", json!(80))])),
        ("resourceVersion=5", 200, line("ERROR", json!({"code": 410, "metadata": {}}))),
        ("limit=", 200, page("9", "", &[])),
    ])
    .await;
    servers.first_lists_may_lag = true;
    expect_from(servers, &["+a;", "-a;"]).await;
}

#[tokio::test]
async fn a_busy_server_costs_neither_the_pages_so_far_nor_a_new_list() {
    let good = |name, version| service(name, version, json!(80));
    let script = vec![
        ("limit=", 200, page("5", "more", &[good("a", "1")])),
        ("continue=more", 429, "Too many requests".into()),
        ("continue=more", 200, page("5", "", &[good("b", "2")])),
        ("resourceVersion=5", 503, "shutting down".into()),
        ("metadata.name%3Db", 200, page("6", "", &[good("b", "6")])),
        ("resourceVersion=5", 200, line("DELETED", good("b", "7"))),
    ];
    let expected = [
        "cannot watch services: the API server is throttling",
        "+a;+b;",
        "cannot watch services: the API server answered 503: shutting down",
        "cleared watch of services",
        "-b;",
    ];
    expect(script, &expected).await;
}

#[tokio::test]
async fn a_server_that_has_lost_changes_is_listed_anew() {
    let good = |name, version| service(name, version, json!(80));
    let restored = async |event: String, sample: String| {
        let script = vec![
            ("limit=250", 200, page("5", "", &[good("a", "1"), good("b", "2")])),
            ("resourceVersion=5", 200, event),
            ("metadata.name%3Db", 200, sample),
            ("limit=250", 200, page("20", "", &[good("c", "3")])),
        ];
        expect(script, &["+a;+b;", "", "+c;"]).await;
    };
    let (changed, deleted) = (line("MODIFIED", good("b", "9")), line("DELETED", good("b", "9")));
    tokio::join!(
        restored(deleted.clone(), page("8", "", &[])),
        // These servers have counted past the watch's version again.
        restored(deleted, page("20", "", &[good("b", "2")])),
        restored(changed, page("20", "", &[good("b", "2")])),
    );
}

#[tokio::test]
async fn a_missing_object_costs_a_list_only_if_the_watch_tells_of_no_deletion() {
    let good = |name, version| service(name, version, json!(80));
    let resumed = async |events: String, rest: Vec<Step>, expected: &[&str]| {
        let script = vec![
            ("limit=250", 200, page("5", "", &[good("a", "1"), good("b", "2")])),
            ("resourceVersion=5", 200, String::new()),
            ("metadata.name%3Db", 200, page("20", "", &[])),
            ("resourceVersion=5", 200, events),
        ];
        expect([script, rest].concat(), &[&["+a;+b;"], expected].concat()).await;
    };
    let list = || vec![("limit=250", 200, page("30", "", &[good("a", "1")]))];
    let (deleted, later) = (line("DELETED", good("b", "9")), line("ADDED", good("c", "21")));
    let bookmark = line("BOOKMARK", json!({"metadata": {"resourceVersion": "20"}}));
    tokio::join!(
        resumed(deleted + &bookmark + &later, Vec::new(), &["-b;", "+c;"]),
        resumed(bookmark + &later, list(), &["+a;-b;"]),
        resumed(String::new(), list(), &["+a;-b;"]),
    );
}

#[tokio::test]
async fn an_outage_of_etcd_costs_no_list() {
    let good = |version| service("a", version, json!(80));
    let script = vec![
        ("limit=250", 200, page("5", "", &[good("1")])),
        ("resourceVersion=5", 200, String::new()),
        ("metadata.name%3Da", 500, "etcdserver: request timed out".into()),
        ("metadata.name%3Da", 200, page("5", "", &[good("1")])),
        ("resourceVersion=5", 200, line("DELETED", good("6"))),
    ];
    expect(script, &["+a;", "cannot watch services: the API server answered 500", "cleared watch", "-a;"])
        .await;
}

#[tokio::test]
async fn a_kind_without_a_crd_is_stale_only_since_the_last_look_for_it() {
    let (sender, mut looks) = mpsc::unbounded_channel();
    let steps = Arc::new(Mutex::new([StatusCode::NOT_FOUND; 2].into_iter()));
    let answer = move |uri: Uri| async move {
        if !uri.path().ends_with(Kind::POLICY_GROUP) {
            let is_definition = uri.path().ends_with("customresourcedefinitions");
            return if is_definition { StatusCode::FORBIDDEN } else { StatusCode::NOT_FOUND };
        }
        let step = steps.lock().unwrap().next();
        step.inspect(|_| sender.send(std::time::Instant::now()).unwrap()).unwrap_or(StatusCode::BAD_GATEWAY)
    };
    let servers = client_of(axum::Router::new().fallback(answer)).await;
    let (contact, kind) = (servers.contact.clone(), Kind::called("adminnetworkpolicies").unwrap());
    let (sender, mut updates) = mpsc::channel(16);
    tokio::spawn(async move { super::follow_kinds(servers, "node".into(), &[kind], sender).await });
    while !says(&updates.recv().await.unwrap(), "502") {}
    let (staleness, last_look) = (contact.staleness(), [(); 2].map(|()| looks.try_recv().unwrap())[1]);
    assert!(!staleness.is_zero() && staleness <= last_look.elapsed(), "{staleness:?}");
}

#[tokio::test]
async fn an_object_without_a_name_deletes_no_other() {
    let good = service("a", "1", json!(80));
    let script = vec![
        ("limit=", 200, page("5", "", std::slice::from_ref(&good))),
        ("resourceVersion=5", 200, line("MODIFIED", json!({"metadata": {"name": 7}}))),
        ("limit=", 200, page("6", "", &[json!({"metadata": {"name": 7}})])),
        ("limit=", 200, page("7", "", &[good])),
    ];
    expect(script, &["+a;", "cannot watch services: the answer of", "+a;"]).await;
}

/// The events and problems of one resource, which lists `first` and then sends `later` as a change.
async fn first_and_later(resource: &'static str, first: Value, later: Value) -> Vec<Update> {
    with_notes(None, resource, first, later).await
}

async fn with_notes(
    state_dir: Option<&Path>,
    resource: &'static str,
    first: Value,
    later: Value,
) -> Vec<Update> {
    let answer = move |uri: Uri| async move {
        let (query, is_ours) = (uri.query().unwrap_or_default(), uri.path().ends_with(resource));
        match query.contains("watch=true") {
            false => page("1", "", &Vec::from_iter(is_ours.then_some(first))),
            true if is_ours => {
                line("MODIFIED", later) + &line("DELETED", json!({"metadata": {"name": "end"}}))
            }
            true => std::future::pending().await,
        }
    };
    let (sender, mut updates) = mpsc::channel(16);
    let servers = client_of(axum::Router::new().fallback(answer)).await;
    let kind = Kind::called(resource).unwrap();
    let state_dir = state_dir.map(Path::to_owned);
    tokio::spawn(async move {
        super::follow_noting(servers, "node".into(), &[kind], state_dir, Default::default(), sender).await
    });
    let (mut seen, end) = (Vec::new(), Update::Changes(vec![Key::new(kind, "", "end").removal()]));
    loop {
        match tokio::time::timeout(Duration::from_secs(30), updates.recv()).await.unwrap().unwrap() {
            update if update == end => return seen,
            Update::Changes(events) if events.is_empty() => {}
            update => seen.push(update),
        }
    }
}

fn with_spec(spec: Value) -> Value {
    json!({"metadata": {"name": "p"}, "spec": spec, "status": {"podIP": "10.0.0.1"}})
}

fn says(update: &Update, text: &str) -> bool {
    matches!(update, Update::Problem { message: Some(message), .. } if message.contains(text))
}

#[tokio::test]
async fn a_cluster_policy_that_cannot_be_read_holds_up_the_start_and_keeps_its_last_version() {
    let [good, bad] =
        ["namespaces", "tenants"].map(|it| with_spec(json!({"priority": 1, "subject": {it: {}}})));
    let seen = first_and_later("adminnetworkpolicies", bad.clone(), good.clone()).await;
    assert!(says(&seen[0], "writes nothing"), "{seen:?}");
    assert!(matches!(seen[1..], [Update::Problem { .. }, Update::Changes(_), Update::Listed]), "{seen:?}");

    let seen = first_and_later("adminnetworkpolicies", good, bad).await;
    assert!(
        matches!(&seen[..], [Update::Changes(_), Update::Listed, last] if says(last, "last version stays"))
    );
}

#[tokio::test]
async fn a_cluster_policy_that_never_was_in_force_holds_up_no_start() {
    let [good, bad] =
        ["namespaces", "tenants"].map(|it| with_spec(json!({"priority": 1, "subject": {it: {}}})));
    let folder = tempfile::tempdir().unwrap();
    for (object, starts) in [(&bad, true), (&bad, true), (&good, true), (&bad, false), (&bad, false)] {
        let seen =
            with_notes(Some(folder.path()), "adminnetworkpolicies", object.clone(), object.clone()).await;
        assert_eq!(seen.contains(&Update::Listed), starts, "{seen:?}");
    }
}

#[tokio::test]
async fn a_network_policy_that_cannot_be_read_isolates_its_namespace_and_holds_up_nobody() {
    let selector = json!({"matchExpressions": [{"key": "a", "operator": "Resembles"}]});
    let bad = with_spec(json!({"podSelector": selector, "ingress": [{}]}));
    let seen = first_and_later("networkpolicies", bad.clone(), bad).await;
    let closed = NetworkPolicy { ingress: Some(vec![]), egress: Some(vec![]), ..NetworkPolicy::default() };
    let closed = Update::Changes(vec![Event::NetworkPolicy(Name::new("default", "p"), Some(closed))]);
    assert!(says(&seen[0], "isolates every pod"), "{seen:?}");
    assert_eq!(seen[1..3], [closed, Update::Listed]);
}

#[tokio::test]
async fn a_pod_with_a_port_that_cannot_be_read_is_still_known() {
    let port = |protocol| json!({"name": "a", "containerPort": 80, "protocol": protocol});
    let pod = with_spec(json!({"containers": [{"ports": [port("QUIC"), port("UDP")]}]}));
    let seen = first_and_later("pods", pod.clone(), pod).await;
    let Update::Changes(events) = &seen[1] else { panic!("{seen:?}") };
    assert!(
        says(&seen[0], "QUIC") && matches!(&events[..], [Event::Pod(_, Some(pod))] if pod.ports.len() == 1)
    );
}

#[tokio::test]
async fn no_request_is_repeated_before_its_retry_after() {
    let (sender, mut arrivals) = mpsc::unbounded_channel();
    let refuse = move || async move {
        sender.send(std::time::Instant::now()).unwrap();
        (StatusCode::TOO_MANY_REQUESTS, [("Retry-After", "1")])
    };
    let servers = client_of(axum::Router::new().fallback(refuse)).await;
    let error = super::list_peer_nodes(servers).await.unwrap_err().to_string();
    assert!(error.contains("throttling"), "{error}");
    let (first, second) = (arrivals.try_recv().unwrap(), arrivals.try_recv().unwrap());
    assert!(second - first > Duration::from_secs(1) && arrivals.is_empty());
}

#[tokio::test]
async fn a_bad_object_stops_neither_the_list_nor_the_watch() {
    let events =
        line("ADDED", service("c", "6", json!([]))) + &line("MODIFIED", service("a", "7", json!(80)));
    let script = vec![
        (
            "limit=",
            200,
            page("5", "", &[service("a", "1", json!("x")), json!(7), service("b", "2", json!(80))]),
        ),
        ("resourceVersion=5", 200, events),
    ];
    let expected = [
        "Service default/a: spec.ports[0].port",
        "+b;",
        "Service default/c: ",
        "cleared Service default/a",
        "+a;",
    ];
    expect(script, &expected).await;
}

#[tokio::test]
async fn a_refusal_is_reported_once_and_cleared() {
    let script = vec![
        ("spec.clusterIP", 400, "field label not supported".into()),
        ("limit=", 403, "forbidden".into()),
        ("limit=", 403, "forbidden".into()),
        ("limit=", 200, page("5", "", &[service("a", "1", json!(80))])),
        ("resourceVersion=5", 200, String::new()),
    ];
    expect(
        script,
        &["cannot watch services: forbidden; grant list and watch", "+a;", "cleared watch of services"],
    )
    .await;
}

#[tokio::test]
async fn nodes_come_before_the_policy_that_names_them_and_go_after_it() {
    let requests = Arc::new(AtomicUsize::new(0));
    let answer = move |uri: Uri| async move {
        let query = uri.query().unwrap_or_default();
        if uri.path().ends_with("/adminnetworkpolicies") {
            let egress = json!([{"action": "Allow", "to": [{"nodes": {}}]}]);
            let spec = json!({"priority": 1, "subject": {"namespaces": {}}, "egress": egress});
            return match requests.fetch_add(1, Ordering::Relaxed) {
                0 => (StatusCode::OK, page("1", "", &[])),
                1 => (StatusCode::OK, line("ADDED", json!({"metadata": {"name": "p"}, "spec": spec}))),
                // The CRD went while the watch was down.
                _ => (StatusCode::NOT_FOUND, "404 page not found".into()),
            };
        }
        if query.contains("watch=true") {
            return std::future::pending().await;
        }
        let is_all_nodes = uri.path().ends_with("/nodes") && !query.contains("fieldSelector");
        let items = Vec::from_iter(is_all_nodes.then(|| json!({"metadata": {"name": "other"}})));
        (StatusCode::OK, page("1", "", &items))
    };
    let (sender, mut updates) = mpsc::channel(16);
    tokio::spawn(super::follow(client_of(axum::Router::new().fallback(answer)).await, "node".into(), sender));
    let mut seen = Vec::new();
    while seen.len() < 4 {
        match tokio::time::timeout(Duration::from_secs(30), updates.recv()).await.unwrap().unwrap() {
            Update::Changes(events) => seen.extend(events.iter().map(|event| match event {
                Event::PeerNode(_, node) => ("node", node.is_some()),
                Event::ClusterPolicy(_, _, policy) => ("policy", policy.is_some()),
                other => panic!("{other:?}"),
            })),
            Update::Listed => {}
            problem => panic!("{problem:?}"),
        }
    }
    assert_eq!(seen, [("node", true), ("policy", true), ("policy", false), ("node", false)]);
}

#[tokio::test]
async fn a_proxy_that_answers_404_to_everything_deletes_no_policy() {
    let has_listed = Arc::new(AtomicUsize::new(0));
    let answer = move |uri: Uri| async move {
        let is_admin = uri.path().ends_with("/adminnetworkpolicies");
        if is_admin && has_listed.fetch_add(1, Ordering::Relaxed) == 0 {
            let spec = json!({"priority": 1, "subject": {"namespaces": {}}});
            (StatusCode::OK, page("1", "", &[json!({"metadata": {"name": "p"}, "spec": spec})]))
        } else {
            (StatusCode::NOT_FOUND, "no route".into())
        }
    };
    let (sender, mut updates) = mpsc::channel(16);
    tokio::spawn(super::follow(client_of(axum::Router::new().fallback(answer)).await, "node".into(), sender));
    let mut changes = Vec::new();
    loop {
        match tokio::time::timeout(Duration::from_secs(30), updates.recv()).await.unwrap().unwrap() {
            Update::Changes(events) => changes.extend(events),
            Update::Problem { key, .. } if key.contains("of adminnetworkpolicies") => break,
            _ => {}
        }
        assert!(matches!(changes[..], [] | [Event::ClusterPolicy(_, _, Some(_))]), "{changes:?}");
    }
    assert_eq!(changes.len(), 1);
}

#[tokio::test]
async fn the_watch_of_all_nodes_leaves_this_nodes_problem_alone() {
    let answer = |uri: Uri| async move {
        if uri.query().unwrap_or_default().contains("watch=true") {
            return std::future::pending().await;
        }
        let egress = json!([{"action": "Allow", "to": [{"nodes": {}}]}]);
        let spec = match uri.path().ends_with("/nodes") {
            true => json!({"podCIDR": "bad"}),
            false => json!({"priority": 1, "subject": {"namespaces": {}}, "egress": egress}),
        };
        page("1", "", &[with_spec(spec)])
    };
    let servers = client_of(axum::Router::new().fallback(answer)).await;
    let ((sender, mut updates), problems) = (mpsc::channel(16), tidegate_core::Problems::default());
    let kinds = &[Kind::Node, Kind::AdminNetworkPolicy];
    tokio::spawn(super::follow_noting(servers, "p".into(), kinds, None, problems.clone(), sender));
    while updates.recv().await.unwrap() != Update::Listed {}
    assert!(matches!(&problems.list()[..], [only] if only.starts_with("Node p: spec.podCIDR")));
}
