//! The `kubeproxy_` metrics that dashboards and alerts read.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{eventually, output_of};

use super::node::*;

fn remote_slice(host: u8, trigger_time: &str) -> Value {
    let mut slice = web_slice(Node::B, Node::B.pods().host(host));
    slice["metadata"]["annotations"] =
        json!({"endpoints.kubernetes.io/last-change-trigger-time": trigger_time});
    slice
}

#[test]
fn every_metric_has_kube_proxys_type_labels_and_buckets() -> Result<()> {
    let mut node = TestNode::new(&[web_service(), remote_slice(10, "")])?;
    node.start("")?;
    let text = node.local_page(METRICS_PORT, "/metrics")?.body;
    let (family, table) = (r#"{ip_family="IPv6"}"#, r#"{ip_family="IPv4",table="nat"}"#);
    for (name, kind, series) in [
        ("sync_proxy_rules_iptables_total", "gauge", table),
        ("sync_proxy_rules_iptables_last", "gauge", table),
        ("sync_proxy_rules_duration_seconds", "histogram", r#"_bucket{ip_family="IPv4",le="16.384"}"#),
        ("sync_full_proxy_rules_duration_seconds", "histogram", r#"_count{ip_family="IPv4"} 1"#),
        ("sync_partial_proxy_rules_duration_seconds", "histogram", r#"_bucket{ip_family="IPv6",le="0.001"}"#),
        ("network_programming_duration_seconds", "histogram", r#"_bucket{ip_family="IPv4",le="115"} 0"#),
        ("sync_proxy_rules_last_timestamp_seconds", "gauge", family),
        ("sync_proxy_rules_last_queued_timestamp_seconds", "gauge", family),
        ("sync_proxy_rules_service_changes_total", "counter", " 1"),
        ("sync_proxy_rules_service_changes_pending", "gauge", " 0"),
        ("sync_proxy_rules_endpoint_changes_total", "counter", " 1"),
        ("sync_proxy_rules_endpoint_changes_pending", "gauge", " 0"),
        (
            "sync_proxy_rules_no_local_endpoints_total",
            "gauge",
            r#"{ip_family="IPv4",traffic_policy="external"} 1"#,
        ),
        ("sync_proxy_rules_iptables_restore_failures_total", "counter", family),
        ("proxy_healthz_total", "counter", r#"{code="503"} 0"#),
        ("proxy_livez_total", "counter", r#"{code="200"} 0"#),
    ] {
        for line in [format!("# TYPE kubeproxy_{name} {kind}\n"), format!("\nkubeproxy_{name}{series}")] {
            assert!(text.contains(&line), "no {line} in:\n{text}");
        }
    }
    Ok(())
}

#[test]
fn a_periodic_sync_moves_only_kube_proxys_clock() -> Result<()> {
    let mut node = TestNode::new(&[web_service(), remote_slice(10, "")])?;
    node.start("--iptables-sync-period=100ms")?;
    node.publish(&[web_service(), remote_slice(11, "")])?;
    node.await_metric("kubeproxy_sync_proxy_rules_endpoint_changes_total", 2)?;
    let before = node.await_metric("kubeproxy_sync_proxy_rules_endpoint_changes_pending", 0)?;
    let queued = r#"kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{ip_family="IPv4"}"#;
    let after = eventually(|| {
        let metrics = node.metrics()?;
        let synced = metrics.sum(r#"kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv4"}"#)?;
        ensure!(synced > before.sum(queued)? + 1, "the time of the last sync stands still");
        Ok(metrics)
    })?;
    assert_ne!(after.sum("tidegate_last_sync_written_entries")?, 0);
    for name in [
        queued,
        "kubeproxy_sync_proxy_rules_iptables_last",
        "tidegate_last_sync_written_entries",
        "tidegate_last_sync_deleted_entries",
        "tidegate_last_sync_timestamp_seconds",
        "tidegate_syncs_total",
    ] {
        assert_eq!(after.sum(name)?, before.sum(name)?, "{name}");
    }
    Ok(())
}

#[test]
fn a_trigger_time_counts_once_and_only_if_it_is_after_the_start() -> Result<()> {
    let mut node = TestNode::new(&[web_service(), remote_slice(10, "2020-01-01T00:00:00Z")])?;
    node.start("")?;
    let count = "kubeproxy_network_programming_duration_seconds_count";
    assert_eq!(node.metrics()?.sum(count)?, 0);

    let now = output_of(Command::new("date").args(["--utc", "+%FT%T.%NZ"]))?;
    for (changes, host) in [(2, 11), (3, 12)] {
        node.publish(&[web_service(), remote_slice(host, now.trim())])?;
        node.await_metric("kubeproxy_sync_proxy_rules_endpoint_changes_total", changes)?;
        let metrics = node.await_metric("kubeproxy_sync_proxy_rules_endpoint_changes_pending", 0)?;
        assert_eq!(metrics.by("ip_family", count)?, [("IPv4".into(), 1), ("IPv6".into(), 0)].into());
    }
    Ok(())
}
