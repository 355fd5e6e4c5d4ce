{{- $name := include "tidegate.fullname" . -}}
{{- if .Values.flowSchema.enabled -}}
# Optional: with it, `tidegate status` and the metrics show names in place of UIDs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-flow-control
rules:
  - apiGroups: [flowcontrol.apiserver.k8s.io]
    resources: [flowschemas, prioritylevelconfigurations]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-flow-control
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-flow-control}
subjects:
  - {{ include "tidegate.subject" . }}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: {{ $name }}
spec:
  type: Limited
  limited:
    # As many as the built-in level for kubelets, `system`.
    nominalConcurrencyShares: 30
    # Open watches take no seat, so the level is idle most of the time.
    lendablePercent: 50
    # A crowd of lists may double the level, and no more.
    borrowingLimitPercent: 100
    limitResponse:
      type: Queue
      # All agents are one user, and so one flow. Past this length they get 429 and a Retry-After.
      queuing: {queues: 1, handSize: 1, queueLengthLimit: 1000}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ $name }}
spec:
  priorityLevelConfiguration: {name: {{ $name }}}
  # Before the built-in `kube-system-service-accounts`, at 900.
  matchingPrecedence: 850
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {namespace: {{ quote .Release.Namespace }}, name: {{ $name }}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], clusterScope: true, namespaces: ["*"]}
      nonResourceRules:
        - {verbs: [get], nonResourceURLs: ["*"]}
{{- end }}
