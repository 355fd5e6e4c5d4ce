{{- $name := include "tidegate.fullname" . -}}
{{- if .Values.startupTaint.enabled -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  validations:
    # The server vouches for this: it is in the token of a pod that is bound to a node.
    - message: an agent may change only its own Node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    - message: an agent may only remove the taint {{ .Values.startupTaint.key }}
      expression: >-
        object.spec.?taints.orValue([]) ==
        oldObject.spec.?taints.orValue([]).filter(taint, taint.key != '{{ .Values.startupTaint.key }}')
    # Field by field, so that it also covers those of a later Kubernetes.
    - message: an agent may change nothing but taints
      expression: >-
        [[dyn(object.spec), dyn(oldObject.spec)], [dyn(object.metadata), dyn(oldObject.metadata)]].all(pair,
          pair.all(side, side.all(field,
            field in ['taints', 'managedFields'] ||
            field in pair[0] && field in pair[1] && pair[0][field] == pair[1][field])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
