{{- $budget := .Values.podDisruptionBudget }}
{{- if $budget.enabled }}
{{- $reason := "needs the expected number of pods, which the disruption controller cannot get from a DaemonSet, so every eviction would be refused. Give minAvailable a whole number" }}
{{- if not (kindIs "invalid" $budget.maxUnavailable) }}
{{- fail (print "podDisruptionBudget.maxUnavailable " $reason) }}
{{- else if hasSuffix "%" (toString $budget.minAvailable) }}
{{- fail (print "podDisruptionBudget.minAvailable: a percentage " $reason) }}
{{- else if not (regexMatch "^[1-9][0-9]*$" (toString $budget.minAvailable)) }}
{{- fail (printf "podDisruptionBudget.minAvailable: %q is not a whole number above 0" (toString $budget.minAvailable)) }}
{{- end -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tidegate.metadata" (list . dict) | nindent 2 }}
spec:
  minAvailable: {{ int $budget.minAvailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tidegate.selector" . | nindent 6 }}
{{- end }}
