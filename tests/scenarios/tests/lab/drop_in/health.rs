//! The expected bodies and headers are those of kube-proxy 1.34.3.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_lab::address::{Node, OUTSIDE};
use tidegate_lab::{Family, TIMEOUT, Transport, eventually};

use super::node::*;

const JSON: &str = "Content-Type: application/json";
const NOSNIFF: &str = "X-Content-Type-Options: nosniff";

/// The body with `T` for each time.
fn timeless(page: &Page) -> String {
    let is_time = |part: &str| part.starts_with(|first: char| first.is_ascii_digit()) && part.ends_with('Z');
    page.body.split('"').map(|part| if is_time(part) { "T" } else { part }).collect::<Vec<_>>().join("\"")
}

#[test]
fn the_fixed_routes_answer_as_kube_proxys_do() -> Result<()> {
    let mut node = TestNode::new(&[node_object()])?;
    node.start("")?;
    let body = |eligible: &str| {
        let family = r#"{"lastUpdated":"T","healthy":true}"#;
        let status = format!(r#""status":{{"IPv4":{family},"IPv6":{family}}}"#);
        format!(r#"{{"lastUpdated":"T","currentTime":"T",{eligible}"healthy":true,{status}}}"#)
    };
    for family in Family::ALL {
        let page = get(&node.cluster.outside, (node.host().ip(family), HEALTH_PORT).into(), "/healthz")?;
        assert_eq!((page.status, timeless(&page)), (200, body(r#""nodeEligible":true,"#)));
        assert_eq!(page.headers, [&format!("Content-Length: {}", page.body.len()), JSON, NOSNIFF]);
    }
    node.await_metric(r#"kubeproxy_proxy_healthz_total{code="200"}"#, 2)?;
    let mode = node.local_page(METRICS_PORT, "/proxyMode")?;
    assert_eq!(mode.body, "iptables");
    assert_eq!(mode.headers, ["Content-Length: 8", "Content-Type: text/plain; charset=utf-8", NOSNIFF]);

    let mut leaving = node_object();
    leaving["spec"]["taints"] = json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    node.publish(&[leaving])?;
    let page = await_status(503, || node.local_page(HEALTH_PORT, "/healthz"))?;
    assert_eq!(timeless(&page), body(r#""nodeEligible":false,"#));
    let page = node.local_page(HEALTH_PORT, "/livez")?;
    assert_eq!((page.status, timeless(&page)), (200, body("")));
    let metrics = node.await_metric(r#"kubeproxy_proxy_healthz_total{code="503"}"#, 1)?;
    assert_eq!(metrics.sum(r#"kubeproxy_proxy_livez_total{code="200"}"#)?, 1);
    Ok(())
}

#[test]
fn a_terminating_endpoint_gets_traffic_while_the_health_check_fails() -> Result<()> {
    let address = Node::A.pods().host(10);
    let mut slice = web_slice(Node::A, address);
    let mut node = TestNode::new(&[web_service(), slice.clone()])?;
    let _pod = node.cluster.add_pod("web", Node::A, address)?;
    node.start("")?;
    let [ipv4, ipv6] = Family::ALL.map(|family| node.host().ip(family));

    let page = await_status(200, || node.check(ipv4))?;
    let body = "{\n\t\"service\": {\n\t\t\"namespace\": \"default\",\n\t\t\"name\": \"web\"\n\t},\n\
        \t\"localEndpoints\": 1,\n\t\"serviceProxyHealthy\": true\n}";
    assert_eq!(page.body, body);
    assert_eq!(page.headers, ["Content-Length: 114", JSON, NOSNIFF, "X-Load-Balancing-Endpoint-Weight: 1"]);
    // The Service has IPv6 too, but no endpoint in it.
    await_status(503, || node.check(ipv6))?;

    slice["endpoints"][0]["conditions"] = json!({"ready": false, "serving": true, "terminating": true});
    node.publish(&[web_service(), slice])?;
    assert_eq!(await_status(503, || node.check(ipv4))?.body, body.replace('1', "0"));
    let answer = node.cluster.outside.ask(Transport::Tcp, (ipv4, NODE_PORT).into(), TIMEOUT)?.answer()?;
    assert_eq!((answer.server.as_str(), answer.peer.ip()), ("web", OUTSIDE.into()));

    node.publish(&[])?;
    eventually(|| {
        ensure!(is_refused(node.check(ipv4)) && is_refused(node.check(ipv6)), "the port is still open");
        Ok(())
    })
}

#[test]
fn a_busy_health_check_port_is_shown_and_retried() -> Result<()> {
    let mut node = TestNode::new(&[web_service()])?;
    let holder = node.host().netns.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, CHECK_PORT)))?;
    node.start("")?;
    let await_complaint = |expected: bool| {
        eventually(|| {
            let problems = node.status()?["problems"].to_string();
            ensure!(problems.contains("Service default/web on 0.0.0.0:32000") == expected, "{problems}");
            Ok(())
        })
    };
    await_complaint(true)?;
    node.publish(&[])?;
    await_complaint(false)?;
    node.publish(&[web_service()])?;
    await_complaint(true)?;
    drop(holder);
    await_complaint(false)?;
    assert_eq!(node.check(node.host().ip(Family::V4))?.status, 503);
    Ok(())
}
