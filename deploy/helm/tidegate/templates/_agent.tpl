{{/* The containers of the DaemonSet. None declares a port: on the host network that would keep a surge pod off the node. */}}
{{- define "tidegate.agent" -}}
{{- if and .Values.cni.enabled (eq .Values.mode "services") }}
{{- fail "cni.enabled: the gate waits for a pod's policy, and mode `services` enforces none" }}
{{- end }}
{{- if .Values.prepareNode.enabled -}}
initContainers:
  - name: prepare-node
    {{- include "tidegate.image" . | nindent 4 }}
    args: [prepare-node]
    # Kubernetes lets only a privileged container mount for the node, or write to /proc/sys.
    securityContext: {privileged: true, readOnlyRootFilesystem: true}
    resources: {{ toJson .Values.resources }}
    volumeMounts:
      - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
{{ end -}}
containers:
  - name: agent
    {{- include "tidegate.image" . | nindent 4 }}
    args:
      - agent
      - --node-name=$(NODE_NAME)
      - --probe-socket=/run/tidegate/probe.sock
      - --metrics-port={{ include "tidegate.metricsPort" . }}
      {{- if .Values.metrics.serviceMonitor.enabled }}
      - --metrics-bind-address=$(HOST_IP)
      {{- end }}
      {{- if eq .Values.mode "services" }}
      - --only=services
      {{- else if eq .Values.mode "policy" }}
      - --only=policy
      - --healthz-port=0
      - --xdp=off
      {{- end }}
      {{- include "tidegate.serverFlags" . | replace "\n" "\n      " }}
      {{- with .Values.clusterCIDRs }}
      - {{ printf "--cluster-cidr=%s" (join "," .) | quote }}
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
    env:
      - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
    {{- include "tidegate.confined" (list "BPF" "NET_ADMIN" "NET_BROADCAST" "PERFMON") | nindent 4 }}
    # In a surge the node's health port is the other pod's. The socket is this pod's own.
    startupProbe:
      exec: {command: [/usr/bin/tidegate, probe, live, --socket=/run/tidegate/probe.sock]}
      periodSeconds: 2
      timeoutSeconds: 10
      failureThreshold: 60
    livenessProbe:
      exec: {command: [/usr/bin/tidegate, probe, live, --socket=/run/tidegate/probe.sock]}
      periodSeconds: 30
      timeoutSeconds: 10
    readinessProbe:
      exec: {command: [/usr/bin/tidegate, probe, ready, --socket=/run/tidegate/probe.sock]}
      periodSeconds: 5
      timeoutSeconds: 10
    resources: {{ toJson .Values.resources }}
    volumeMounts:
      - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
      - {name: state, mountPath: /var/lib/tidegate}
      - {name: probe, mountPath: /run/tidegate}
  {{- if .Values.cni.enabled }}
  - name: cni
    {{- include "tidegate.image" . | nindent 4 }}
    args:
      - install-cni
      {{- include "tidegate.cniFlags" . | nindent 6 }}
      - --timeout={{ int .Values.cni.timeoutSeconds }}
      - --keep
      - --daemon-set={{ .Release.Namespace }}/tidegate
      - --api-timeout=20
      {{- include "tidegate.serverFlags" . | replace "\n" "\n      " }}
    {{- include "tidegate.confined" list | nindent 4 }}
    resources: {requests: {cpu: 1m, memory: 8Mi}}
    {{- include "tidegate.cniMounts" . | nindent 4 }}
  {{- end }}
{{- end }}
