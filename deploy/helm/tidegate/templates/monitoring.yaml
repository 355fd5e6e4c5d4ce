{{- $metrics := .Values.metrics }}
{{- if $metrics.serviceMonitor.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidegate.metadata" (list . dict) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "tidegate.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ include "tidegate.metricsPort" . }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tidegate.metadata" (list . $metrics.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tidegate.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $metrics.serviceMonitor.interval }}
      # A node is one target, also while two pods share its port.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: pod}
        # The alerts know it by this name, whatever the Service is called.
        - {action: replace, replacement: tidegate, targetLabel: job}
{{- end }}
{{- if $metrics.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tidegate.metadata" (list . $metrics.alerts.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tidegate.metadata" (list . $metrics.dashboard.labels) | nindent 2 }}
data:
  tidegate.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
