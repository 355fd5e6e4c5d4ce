# Rendered from deploy/helm/tidegate by `cargo xtask manifests`. See docs/install.md.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tidegate
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: tidegate
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tidegate
  updateStrategy:
    type: RollingUpdate
    # The agent must have gone before its node can be cleaned.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 100%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tidegate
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
      priorityClassName: "system-node-critical"
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"operator":"Exists"}]
      initContainers:
        - name: cleanup
          image: "localhost/tidegate:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [cleanup]
          # It restores sysctls.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/tidegate}
      containers:
        # With none of the node's folders, it finds nothing to do.
        - name: done
          image: "localhost/tidegate:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [cleanup, --stay]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [BPF, NET_ADMIN, PERFMON]}
      volumes:
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: state, hostPath: {path: /var/lib/tidegate, type: DirectoryOrCreate}}
        - {name: probe, emptyDir: {}}
