# Rendered from deploy/helm/tidegate by `cargo xtask manifests`. See docs/install.md.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tidegate
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: tidegate
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tidegate
rules:
  - {apiGroups: [""], resources: [nodes, services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces, pods], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  # These need not be installed.
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies, adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list, watch]
  # To tell a CRD that is deleted from one that is not served.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - clusternetworkpolicies.policy.networking.k8s.io
      - adminnetworkpolicies.policy.networking.k8s.io
      - baselineadminnetworkpolicies.policy.networking.k8s.io
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tidegate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tidegate}
subjects:
  - {kind: ServiceAccount, namespace: "kube-system", name: tidegate}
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
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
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
        - name: prepare-node
          image: "localhost/tidegate:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [prepare-node]
          # Kubernetes lets only a privileged container mount for the node, or write to /proc/sys.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources: {"requests":{"cpu":"100m","memory":"192Mi"}}
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
        - name: conntrack
          image: "localhost/tidegate:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - agent
            - --init-only
            - --node-name=$(NODE_NAME)
            - --metrics-port=10249
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources: {"requests":{"cpu":"100m","memory":"192Mi"}}
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/tidegate}
      containers:
        - name: agent
          image: "localhost/tidegate:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - agent
            - --probe-socket=/run/tidegate/probe.sock
            - --node-name=$(NODE_NAME)
            - --metrics-port=10249
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [BPF, NET_ADMIN, NET_BROADCAST, PERFMON]}
          # In a surge the node's health port is the other pod's. The socket is this pod's own.
          startupProbe:
            exec: {command: [/usr/bin/tidegate, probe, live, --socket=/run/tidegate/probe.sock]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec: {command: [/usr/bin/tidegate, probe, live, --socket=/run/tidegate/probe.sock]}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            exec: {command: [/usr/bin/tidegate, probe, ready, --socket=/run/tidegate/probe.sock]}
            periodSeconds: 5
            timeoutSeconds: 10
          resources: {"requests":{"cpu":"100m","memory":"192Mi"}}
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/tidegate}
            - {name: probe, mountPath: /run/tidegate}
      volumes:
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: state, hostPath: {path: /var/lib/tidegate, type: DirectoryOrCreate}}
        - {name: probe, emptyDir: {}}
