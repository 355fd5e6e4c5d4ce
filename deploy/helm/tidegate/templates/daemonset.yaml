{{- if not (.Values.doctor).only }}
{{- range $values := (include "tidegate.pools" . | fromJson).pools }}
{{- with dict "Values" $values "Release" $.Release "Chart" $.Chart "Files" $.Files }}
{{- $selector := include "tidegate.selector" . | fromYaml }}
{{- with .Values.pool }}
{{- $_ := set $selector "tidegate.io/pool" . }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Values.daemonSet }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- toYaml $selector | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  {{- if .Values.cleanup }}
  updateStrategy:
    type: RollingUpdate
    # The agent must have gone before its node can be cleaned.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 100%}
  {{- else }}
  updateStrategy:
    {{- $strategy := .Values.updateStrategy | default dict }}
    {{- if eq ($strategy.type | default "") "OnDelete" }}
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    {{- $given := $strategy.rollingUpdate | default dict }}
    {{- $surges := has (toString ($given.maxUnavailable | default 0)) (list "0" "0%") }}
    {{- $surge := dig "maxSurge" ($surges | ternary .Values.maxSurge 0) $given }}
    {{- $unavailable := dig "maxUnavailable" (has (toString $surge) (list "0" "0%") | ternary 1 0) $given }}
    {{- if eq (has (toString $surge) (list "0" "0%")) (has (toString $unavailable) (list "0" "0%")) }}
    {{- fail "updateStrategy.rollingUpdate: exactly one of maxSurge and maxUnavailable must be above 0" }}
    {{- end }}
    rollingUpdate: {maxSurge: {{ $surge }}, maxUnavailable: {{ $unavailable }}}
    {{- end }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- merge (deepCopy $selector) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with include "tidegate.annotations" . | fromJson }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "tidegate.podSettings" . | nindent 6 }}
      {{- include (.Values.cleanup | ternary "tidegate.cleanup" "tidegate.agent") . | nindent 6 }}
      volumes:
        {{- include "tidegate.volumes" . | nindent 8 }}
        - {name: probe, emptyDir: {}}
        {{- if .Values.cni.enabled }}
        {{- $folders := include "tidegate.cniFolders" . | fromYaml }}
        - {name: cni-conf, hostPath: {path: {{ quote $folders.conf }}, type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: {{ quote $folders.bin }}, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}
