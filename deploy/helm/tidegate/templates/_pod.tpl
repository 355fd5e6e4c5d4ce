{{/* What the DaemonSets' pods and the test's have in common. Each takes the root, with the values of one pool. */}}

{{/* The configuration is kept in the pod, and not in a ConfigMap, so that it rolls out and back with the pod. */}}
{{- define "tidegate.annotations" -}}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- with include "tidegate.config" . }}
{{- $_ := set $annotations "tidegate.io/config" . }}
{{- end }}
{{- toJson $annotations }}
{{- end }}

{{- define "tidegate.podSettings" -}}
serviceAccountName: {{ include "tidegate.fullname" . }}
hostNetwork: true
# The cluster's DNS is behind a Service.
dnsPolicy: Default
enableServiceLinks: false
securityContext:
  runAsUser: 0
  # The runtimes' default profiles forbid writing to the bpffs.
  appArmorProfile: {type: Unconfined}
  seLinuxOptions: {type: spc_t, level: s0}
{{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* For each container that reads the agent's flags, which may name a file in any of them. */}}
{{- define "tidegate.volumes" -}}
- {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
- {name: state, hostPath: {path: /var/lib/tidegate, type: DirectoryOrCreate}}
{{- if .Values.config }}
- name: config
  downwardAPI:
    items: [{path: config.json, fieldRef: {fieldPath: "metadata.annotations['tidegate.io/config']"}}]
{{- end }}
{{- include "tidegate.items" .Values.extraVolumes }}
{{- end }}

{{- define "tidegate.mounts" -}}
- {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
- {name: state, mountPath: /var/lib/tidegate}
{{- if .Values.config }}
- {name: config, mountPath: /run/tidegate-config, readOnly: true}
{{- end }}
{{- include "tidegate.items" .Values.extraVolumeMounts }}
{{- end }}

{{- define "tidegate.env" -}}
- {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
- {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
{{- include "tidegate.items" .Values.extraEnv }}
{{- end }}

{{- define "tidegate.flags" -}}
- --node-name=$(NODE_NAME)
{{- if .Values.config }}
- --config=/run/tidegate-config/config.json
{{- else }}
- --metrics-port={{ include "tidegate.metricsPort" . }}
{{- if .Values.metrics.serviceMonitor.enabled }}
- --metrics-bind-address=$(HOST_IP)
{{- end }}
{{- if eq .Values.mode "policy" }}
- --healthz-port=0
{{- end }}
{{- with .Values.clusterCIDRs }}
- {{ printf "--cluster-cidr=%s" (join "," .) | quote }}
{{- end }}
{{- end }}
{{- if eq .Values.mode "services" }}
- --only=services
{{- else if eq .Values.mode "policy" }}
- --only=policy
- --xdp=off
{{- end }}
{{- include "tidegate.serverFlags" . }}
{{- if .Values.hostRouting }}
- --host-routing
{{- end }}
{{- with .Values.algorithm }}
- --algorithm={{ . }}
{{- end }}
{{- with .Values.forwarding }}
- --forwarding={{ . }}
{{- end }}
{{- if .Values.maglev }}
- --maglev
{{- end }}
{{- if .Values.startupTaint.enabled }}
- {{ printf "--startup-taint=%s" .Values.startupTaint.key | quote }}
{{- end }}
{{- range .Values.extraArgs }}
{{- if regexMatch "^--(pin|state)-dir($|=)" . }}
{{- fail "extraArgs: the chart mounts and cleans up only the default --pin-dir and --state-dir" }}
{{- end }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "tidegate.agentPrivileges" -}}
{{ include "tidegate.confined" (list "BPF" "NET_ADMIN" "NET_BROADCAST" "PERFMON") }}
{{- end }}
