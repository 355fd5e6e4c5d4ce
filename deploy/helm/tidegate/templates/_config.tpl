{{/*
The KubeProxyConfiguration, or nothing. As in kube-proxy it replaces most flags, so it also gets what the chart would
have said with those.
*/}}
{{- define "tidegate.config" -}}
{{- with .Values.config }}
{{- $config := merge (dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration") (deepCopy .) }}
{{- $metrics := $.Values.metrics }}
{{- with $.Values.clusterCIDRs }}
  {{- $_ := set $config "clusterCIDR" (join "," .) }}
{{- end }}
{{- if or $metrics.port $metrics.serviceMonitor.enabled (eq $.Values.mode "policy") }}
  {{- $host := $metrics.serviceMonitor.enabled | ternary "0.0.0.0" "127.0.0.1" }}
  {{- $_ := set $config "metricsBindAddress" (printf "%s:%s" $host (include "tidegate.metricsPort" $)) }}
{{- end }}
{{- if eq $.Values.mode "policy" }}
  {{- /* A file cannot switch it off, and kube-proxy has the usual port. */}}
  {{- $_ := set $config "healthzBindAddress" "127.0.0.1:10356" }}
{{- end }}
{{- /* kubeadm's names a file of kube-proxy's own pod. */}}
{{- $connection := $config.clientConnection | default dict }}
{{- $isMounted := false }}
{{- range $.Values.extraVolumeMounts }}
  {{- $isMounted = or $isMounted (hasPrefix .mountPath ($connection.kubeconfig | default "")) }}
{{- end }}
{{- if not $isMounted }}
  {{- $_ := unset $connection "kubeconfig" }}
{{- end }}
{{- toJson $config }}
{{- end }}
{{- end }}
