# The scrape job must be called `tidegate`, as that of the chart's ServiceMonitor is.
groups:
  - name: tidegate
    rules:
      - alert: TidegateAgentDown
        expr: up{job="tidegate"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
          runbook: docs/operations.md#tidegateagentdown
      - alert: TidegateNeverSynced
        expr: tidegate_syncs_total == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} has not programmed its node."
          runbook: docs/operations.md#tidegateneversynced
      - alert: TidegateSyncFailing
        expr: increase(tidegate_sync_failures_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Writes to the maps on {{ $labels.instance }} keep failing."
          runbook: docs/operations.md#tidegatesyncfailing
      - alert: TidegatePodsUnenforced
        expr: tidegate_unenforced_pods > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Network policy is not in force for some pods on {{ $labels.instance }}."
          runbook: docs/operations.md#tidegatepodsunenforced
      - alert: TidegateApiStale
        expr: tidegate_api_staleness_seconds > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} has lost the API server for over five minutes."
          runbook: docs/operations.md#tidegateapistale
      - alert: TidegateApiThrottled
        expr: increase(tidegate_api_failures_total{reason="throttled"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The API server keeps throttling the agent on {{ $labels.instance }}."
          runbook: docs/operations.md#tidegateapithrottled
      - alert: TidegateProgrammingSlow
        expr: >-
          histogram_quantile(0.99, sum by (instance, le)
            (rate(kubeproxy_network_programming_duration_seconds_bucket{job="tidegate"}[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Endpoint changes take over 10 s to reach {{ $labels.instance }}."
          runbook: docs/operations.md#tidegateprogrammingslow
      - alert: TidegateObjectsRefused
        expr: tidegate_refused_objects > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} is left out on {{ $labels.instance }}, to keep to a quota."
          runbook: docs/operations.md#tidegateobjectsrefused
      - alert: TidegateMapNearlyFull
        expr: >-
          (tidegate_map_entries or tidegate_kernel_map_entries{map!~"flows_pending|fragments|affinity"})
            / (tidegate_map_capacity > 0) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The map {{ $labels.map }} on {{ $labels.instance }} is over 80% full."
          runbook: docs/operations.md#tidegatemapnearlyfull
      - alert: TidegateFlowsUnprotected
        expr: increase(tidegate_flow_table_full_total[5m]) + increase(tidegate_flow_quota_reached_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Connections on {{ $labels.instance }} find no room in the flow table."
          runbook: docs/operations.md#tidegateflowsunprotected
      - alert: TidegateFlowsEvicted
        expr: increase(tidegate_flows_evicted_total{kind="live"}[10m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "New flows on {{ $labels.instance }} push out others that are still in use."
          runbook: docs/operations.md#tidegateflowsevicted
      - alert: TidegateDroppingPackets
        expr: >-
          increase(tidegate_drops_total{
            reason=~"no_source_port|no_source_address|flow_insert_failed|flow_rate|rewrite_failed"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops wanted packets as {{ $labels.reason }}."
          runbook: docs/operations.md#tidegatedroppingpackets
      - alert: TidegateTampered
        expr: >-
          sum without (map) (increase(tidegate_repaired_entries_total[30m]))
            + increase(tidegate_repaired_hooks_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Something else changed the maps or hooks on {{ $labels.instance }}."
          runbook: docs/operations.md#tidegatetampered
      - alert: TidegateHasProblems
        expr: tidegate_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} lists problems."
          runbook: docs/operations.md#tidegatehasproblems
