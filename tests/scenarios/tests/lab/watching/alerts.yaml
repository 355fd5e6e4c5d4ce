# For `promtool test rules`. In each case the node `bad` must fire, and the node `good` must not.
rule_files: [../../../../../deploy/helm/tidegate/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tidegate",instance="bad"}', values: 0x40}
      - {series: 'up{job="tidegate",instance="good"}', values: 1x25 0x2 1x12}
    alert_rule_test:
      - alertname: TidegateAgentDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: tidegate}
            exp_annotations:
              summary: The agent on bad does not answer.
              runbook: docs/operations.md#tidegateagentdown
  - interval: 1m
    input_series:
      - {series: 'tidegate_syncs_total{instance="bad"}', values: 0x40}
      - {series: 'tidegate_syncs_total{instance="good"}', values: 0x3 1x37}
    alert_rule_test:
      - alertname: TidegateNeverSynced
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: The agent on bad has not programmed its node.
              runbook: docs/operations.md#tidegateneversynced
  - interval: 1m
    input_series:
      - {series: 'tidegate_sync_failures_total{instance="bad"}', values: 0+6x40}
      - {series: 'tidegate_sync_failures_total{instance="good"}', values: 0x26 1x14}
    alert_rule_test:
      - alertname: TidegateSyncFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: Writes to the maps on bad keep failing.
              runbook: docs/operations.md#tidegatesyncfailing
  - interval: 1m
    input_series:
      - {series: 'tidegate_unenforced_pods{instance="bad"}', values: 0x20 1x20}
      - {series: 'tidegate_unenforced_pods{instance="good"}', values: 0x27 3x3 0x8}
    alert_rule_test:
      - alertname: TidegatePodsUnenforced
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: Network policy is not in force for some pods on bad.
              runbook: docs/operations.md#tidegatepodsunenforced
  - interval: 1m
    input_series:
      - {series: 'tidegate_api_staleness_seconds{instance="bad"}', values: 0+60x40}
      - {series: 'tidegate_api_staleness_seconds{instance="good"}', values: 0x26 60+60x3}
    alert_rule_test:
      - alertname: TidegateApiStale
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: The agent on bad has lost the API server for over five minutes.
              runbook: docs/operations.md#tidegateapistale
  - interval: 1m
    input_series:
      - {series: 'tidegate_api_failures_total{instance="bad",reason="throttled"}', values: 0+2x40}
      - {series: 'tidegate_api_failures_total{instance="good",reason="expired"}', values: 0+2x40}
    alert_rule_test:
      - alertname: TidegateApiThrottled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, reason: throttled}
            exp_annotations:
              summary: The API server keeps throttling the agent on bad.
              runbook: docs/operations.md#tidegateapithrottled
  - interval: 1m
    input_series:
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="tidegate",instance="bad",le="10"}', values: 0x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="tidegate",instance="bad",le="30"}', values: 0+5x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="tidegate",instance="bad",le="+Inf"}', values: 0+5x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="tidegate",instance="good",le="10"}', values: 0+5x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="tidegate",instance="good",le="+Inf"}', values: 0+5x40}
    alert_rule_test:
      - alertname: TidegateProgrammingSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Endpoint changes take over 10 s to reach bad.
              runbook: docs/operations.md#tidegateprogrammingslow
  - interval: 1m
    input_series:
      - {series: 'tidegate_refused_objects{instance="bad", kind="service"}', values: 1x40}
      - {series: 'tidegate_refused_objects{instance="good", kind="service"}', values: 0x27 1x12}
    alert_rule_test:
      - alertname: TidegateObjectsRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, kind: service}
            exp_annotations:
              summary: A service is left out on bad, to keep to a quota.
              runbook: docs/operations.md#tidegateobjectsrefused
  - interval: 1m
    input_series:
      - {series: 'tidegate_kernel_map_entries{instance="bad",map="flows"}', values: 81x40}
      - {series: 'tidegate_map_capacity{instance="bad",map="flows"}', values: 100x40}
      - {series: 'tidegate_kernel_map_entries{instance="good",map="flows_pending"}', values: 100x40}
      - {series: 'tidegate_map_capacity{instance="good",map="flows_pending"}', values: 100x40}
      - {series: 'tidegate_map_entries{instance="good",map="frontends"}', values: 79x40}
      - {series: 'tidegate_map_capacity{instance="good",map="frontends"}', values: 100x40}
    alert_rule_test:
      - alertname: TidegateMapNearlyFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, map: flows}
            exp_annotations:
              summary: The map flows on bad is over 80% full.
              runbook: docs/operations.md#tidegatemapnearlyfull
  - interval: 1m
    input_series:
      - {series: 'tidegate_flow_table_full_total{instance="bad"}', values: 0x40}
      - {series: 'tidegate_flow_quota_reached_total{instance="bad"}', values: 0+9x40}
      - {series: 'tidegate_flow_table_full_total{instance="good"}', values: 7x40}
      - {series: 'tidegate_flow_quota_reached_total{instance="good"}', values: 0x40}
    alert_rule_test:
      - alertname: TidegateFlowsUnprotected
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Connections on bad find no room in the flow table.
              runbook: docs/operations.md#tidegateflowsunprotected
  - interval: 1m
    input_series:
      - {series: 'tidegate_flows_evicted_total{instance="bad",kind="live"}', values: 0x25 1x15}
      - {series: 'tidegate_flows_evicted_total{instance="good",kind="live"}', values: 7x40}
      - {series: 'tidegate_flows_evicted_total{instance="good",kind="spent"}', values: 0+900x40}
    alert_rule_test:
      - alertname: TidegateFlowsEvicted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, kind: live}
            exp_annotations:
              summary: New flows on bad push out others that are still in use.
              runbook: docs/operations.md#tidegateflowsevicted
  - interval: 1m
    input_series:
      - {series: 'tidegate_drops_total{instance="bad",reason="no_source_port"}', values: 0+9x40}
      - {series: 'tidegate_drops_total{instance="good",reason="policy_ingress"}', values: 0+900x40}
    alert_rule_test:
      - alertname: TidegateDroppingPackets
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, reason: no_source_port}
            exp_annotations:
              summary: bad drops wanted packets as no_source_port.
              runbook: docs/operations.md#tidegatedroppingpackets
  - interval: 1m
    input_series:
      - {series: 'tidegate_repaired_entries_total{instance="bad",map="frontends"}', values: 0x20 1x20}
      - {series: 'tidegate_repaired_hooks_total{instance="bad"}', values: 0x40}
      - {series: 'tidegate_repaired_entries_total{instance="good",map="frontends"}', values: 1x40}
      - {series: 'tidegate_repaired_hooks_total{instance="good"}', values: 0x40}
    alert_rule_test:
      - alertname: TidegateTampered
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Something else changed the maps or hooks on bad.
              runbook: docs/operations.md#tidegatetampered
  - interval: 1m
    input_series:
      - {series: 'tidegate_problems{instance="bad"}', values: 2x40}
      - {series: 'tidegate_problems{instance="good"}', values: 0x25 1x15}
    alert_rule_test:
      - alertname: TidegateHasProblems
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The agent on bad lists problems.
              runbook: docs/operations.md#tidegatehasproblems
