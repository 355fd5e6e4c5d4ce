{{- /* It lacks the agents' label, or their DaemonSet would take it for one of its own. */}}
{{- range $values := (include "tidegate.pools" . | fromJson).pools }}
{{- $_ := set $values "nodeSelector" (merge ($values.nodeSelector | default dict) (($.Values.doctor).nodeSelector | default dict)) }}
{{- with dict "Values" $values "Release" $.Release "Chart" $.Chart "Files" $.Files }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Values.daemonSet }}-doctor
  namespace: {{ quote .Release.Namespace }}
  annotations: {{ set (include "tidegate.annotations" . | fromJson) "helm.sh/hook" "test" | toJson }}
spec:
  restartPolicy: Never
  {{- include "tidegate.podSettings" . | nindent 2 }}
  containers:
    - name: doctor
      {{- include "tidegate.image" . | nindent 6 }}
      args:
        - doctor
        {{- if and .Values.prepareNode.enabled (.Values.doctor).only }}
        - --before-prepare-node
        {{- end }}
        {{- include "tidegate.flags" . | nindent 8 }}
      env:
        {{- include "tidegate.env" . | nindent 8 }}
      {{- include "tidegate.agentPrivileges" . | nindent 6 }}
      resources: {requests: {cpu: 10m, memory: 32Mi}}
      volumeMounts:
        {{- include "tidegate.mounts" . | nindent 8 }}
  volumes:
    {{- include "tidegate.volumes" . | nindent 4 }}
{{- end }}
{{- end }}
