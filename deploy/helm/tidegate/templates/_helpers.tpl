{{/* The release's name is no part of these: a node has room for one installation, so Helm should refuse a second. */}}
{{- define "tidegate.name" -}}
{{ .Values.nameOverride | default "tidegate" }}
{{- end }}

{{- define "tidegate.fullname" -}}
{{ .Values.fullnameOverride | default (include "tidegate.name" .) }}
{{- end }}

{{- define "tidegate.selector" -}}
app.kubernetes.io/name: {{ include "tidegate.name" . }}
{{- end }}

{{/* Takes the root, and further labels. */}}
{{- define "tidegate.metadata" -}}
name: {{ include "tidegate.fullname" (first .) }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- merge (include "tidegate.selector" (first .) | fromYaml) (last . | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "tidegate.subject" -}}
{kind: ServiceAccount, namespace: {{ .Release.Namespace | quote }}, name: {{ include "tidegate.fullname" . }}}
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

{{/* The runtime's two folders. A platform's stand in for the usual ones, and not for any that the user has named. */}}
{{- define "tidegate.cniFolders" -}}
{{- $usual := dict "conf" "/etc/cni/net.d" "bin" "/opt/cni/bin" }}
{{- $folders := get (.Files.Get "files/platforms.yaml" | fromYaml) (.Values.platform | default "") | default $usual }}
{{- range $key, $named := dict "conf" .Values.cni.confDir "bin" .Values.cni.binDir }}
{{ $key }}: {{ eq $named (get $usual $key) | ternary (get $folders $key) $named | quote }}
{{- end }}
{{- end }}

{{- define "tidegate.cniMounts" -}}
{{- $folders := include "tidegate.cniFolders" . | fromYaml -}}
- {name: cni-conf, mountPath: {{ quote $folders.conf }}}
- {name: cni-bin, mountPath: {{ quote $folders.bin }}}
{{- end }}

{{- define "tidegate.cniFlags" -}}
{{- $folders := include "tidegate.cniFolders" . | fromYaml -}}
- {{ printf "--conf-dir=%s" $folders.conf | quote }}
- {{ printf "--bin-dir=%s" $folders.bin | quote }}
{{- end }}

{{/* Takes a list, and makes an item of each element, on a new line. */}}
{{- define "tidegate.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}
