{{/* Every object is called `tidegate`: a node has room for one installation, so Helm should refuse a second. */}}

{{- define "tidegate.selector" -}}
app.kubernetes.io/name: tidegate
{{- end }}

{{/* Takes the root, and further labels. */}}
{{- define "tidegate.metadata" -}}
name: tidegate
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- merge (include "tidegate.selector" . | fromYaml) (last . | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "tidegate.subject" -}}
{kind: ServiceAccount, namespace: {{ .Release.Namespace | quote }}, name: tidegate}
{{- end }}

{{- define "tidegate.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Takes the capabilities. */}}
{{- define "tidegate.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: [{{ join ", " . }}]}
{{- end }}

{{- define "tidegate.metricsPort" -}}
{{ .Values.metrics.port | default (eq .Values.mode "policy" | ternary 10349 10249) | int }}
{{- end }}

{{- define "tidegate.serverFlags" -}}
{{- with .Values.apiServer.addresses }}
- {{ printf "--master=%s" (join "," .) | quote }}
{{- end }}
{{- with .Values.apiServer.tlsName }}
- {{ printf "--api-tls-name=%s" . | quote }}
{{- end }}
{{- end }}

{{- define "tidegate.cniMounts" -}}
volumeMounts:
  - {name: cni-conf, mountPath: {{ .Values.cni.confDir | quote }}}
  - {name: cni-bin, mountPath: {{ .Values.cni.binDir | quote }}}
{{- end }}

{{- define "tidegate.cniFlags" -}}
- {{ printf "--conf-dir=%s" .Values.cni.confDir | quote }}
- {{ printf "--bin-dir=%s" .Values.cni.binDir | quote }}
{{- end }}
