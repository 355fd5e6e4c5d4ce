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
  {{- if ne .Values.mode "policy" }}
  - name: conntrack
    {{- include "tidegate.image" . | nindent 4 }}
    args:
      - agent
      - --init-only
      {{- include "tidegate.flags" . | nindent 6 }}
    env:
      {{- include "tidegate.env" . | nindent 6 }}
    securityContext: {privileged: true, readOnlyRootFilesystem: true}
    resources: {{ toJson .Values.resources }}
    volumeMounts:
      {{- include "tidegate.mounts" . | nindent 6 }}
  {{- end }}
{{ end -}}
containers:
  - name: agent
    {{- include "tidegate.image" . | nindent 4 }}
    args:
      - agent
      - --probe-socket=/run/tidegate/probe.sock
      {{- include "tidegate.flags" . | nindent 6 }}
    env:
      {{- include "tidegate.env" . | nindent 6 }}
      {{- if .Values.cni.enabled }}
      - {name: TIDEGATE_GATE_REPORT, value: /run/tidegate/gate}
      {{- end }}
    {{- include "tidegate.agentPrivileges" . | nindent 4 }}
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
      {{- include "tidegate.mounts" . | nindent 6 }}
      - {name: probe, mountPath: /run/tidegate}
  {{- if .Values.cni.enabled }}
  - name: cni
    {{- include "tidegate.image" . | nindent 4 }}
    args:
      - install-cni
      {{- include "tidegate.cniFlags" . | nindent 6 }}
      - --timeout={{ int .Values.cni.timeoutSeconds }}
      - --keep
      {{- /* Also in a pool: when that goes, its nodes get this one's pods. */}}
      - --daemon-set={{ .Release.Namespace }}/{{ include "tidegate.fullname" . }}
      - --api-timeout=20
      {{- include "tidegate.serverFlags" . | replace "\n" "\n      " }}
    env:
      {{- include "tidegate.env" . | nindent 6 }}
      - {name: TIDEGATE_GATE_REPORT, value: /run/tidegate/gate}
    {{- include "tidegate.confined" list | nindent 4 }}
    resources: {requests: {cpu: 1m, memory: 8Mi}}
    volumeMounts:
      {{- include "tidegate.cniMounts" . | nindent 6 }}
      - {name: probe, mountPath: /run/tidegate}
  {{- end }}
{{- end }}
