apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "tidegate.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tidegate.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    {{- if .Values.cleanup }}
    # The agent must have gone before its node can be cleaned.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 100%}
    {{- else }}
    rollingUpdate: {maxSurge: {{ .Values.maxSurge }}, maxUnavailable: 0}
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "tidegate.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: tidegate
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
      {{- include (.Values.cleanup | ternary "tidegate.cleanup" "tidegate.agent") . | nindent 6 }}
      volumes:
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: state, hostPath: {path: /var/lib/tidegate, type: DirectoryOrCreate}}
        - {name: probe, emptyDir: {}}
        {{- if .Values.cni.enabled }}
        - {name: cni-conf, hostPath: {path: {{ quote .Values.cni.confDir }}, type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}}
        {{- end }}
