{{/* The containers with `cleanup: true`. Init containers do the work, so a pod is ready only once its node is clean. */}}
{{- define "tidegate.cleanup" -}}
initContainers:
  {{- if .Values.cni.enabled }}
  - name: remove-cni
    {{- include "tidegate.image" . | nindent 4 }}
    args:
      - remove-cni
      {{- include "tidegate.cniFlags" . | nindent 6 }}
    {{- include "tidegate.confined" list | nindent 4 }}
    volumeMounts:
      {{- include "tidegate.cniMounts" . | nindent 6 }}
  {{- end }}
  - name: cleanup
    {{- include "tidegate.image" . | nindent 4 }}
    args: [cleanup]
    # It restores sysctls.
    securityContext: {privileged: true, readOnlyRootFilesystem: true}
    volumeMounts:
      - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
      - {name: state, mountPath: /var/lib/tidegate}
containers:
  # With none of the node's folders, it finds nothing to do.
  - name: done
    {{- include "tidegate.image" . | nindent 4 }}
    args: [cleanup, --stay]
    {{- include "tidegate.confined" (list "BPF" "NET_ADMIN" "PERFMON") | nindent 4 }}
{{- end }}
