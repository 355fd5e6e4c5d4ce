# docs/install.md says more about each value.

image:
  # As `cargo xtask dist` names it.
  repository: localhost/tidegate
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The label app.kubernetes.io/name, and the name of every object. Both are `tidegate` by default.
nameOverride: ""
fullnameOverride: ""

# bottlerocket, k3s, microk8s, rke2 or talos: sets the CNI's folders.
platform: ""

# `both`, `services` (no policy is enforced) or `policy` (kube-proxy stays).
mode: both

apiServer:
  # The real addresses, such as https://192.0.2.1:6443. Needed wherever kube-proxy does not run.
  addresses: []
  # The name to expect in the server's certificate, if that lacks the addresses.
  tlsName: ""

# The pod ranges. Other clients of a ClusterIP are masqueraded.
clusterCIDRs: []
# How Services pick a backend: random (the default), round-robin, least-connection or maglev.
algorithm: ""
# How outside clients reach a backend on another node: snat (the default), or dsr for direct server return.
forwarding: ""
# Maglev hashing for outside clients of every Service. An annotation can choose it for one.
maglev: false
# Let connections between pods skip the node's stack, and so its firewall. It needs clusterCIDRs, and `mode: both`.
hostRouting: false
# Further flags of `tidegate agent`.
extraArgs: []
# The fields of a KubeProxyConfiguration.
config: {}
# For the agent, as in a Pod's spec.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Groups of nodes with a DaemonSet and values of their own, such as
#   - {name: canary, nodeSelector: {canary: "true"}, image: {tag: next}, extraArgs: [--v=4]}
pools: []

# `helm test` runs `tidegate doctor` on a node of each pool.
doctor:
  # Leaves the agents out, so that it can run before anything is attached.
  only: false
  nodeSelector: {}

# Privileged init containers mount bpffs if the node has none, and set net.ipv4.conf.lo.accept_local and netfilter's limits.
prepareNode:
  enabled: true

# Holds each new pod until its policy is in force.
cni:
  enabled: false
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin
  timeoutSeconds: 30

# The agent takes this taint off its node once that is programmed.
startupTaint:
  enabled: false
  key: node.tidegate/not-ready

# A priority level of the agents' own in the API server.
flowSchema:
  enabled: false

podDisruptionBudget:
  enabled: false
  # A whole number of pods. Nothing else works for a DaemonSet.
  minAvailable: 1

metrics:
  # 0 means 10249, or 10349 in `policy` mode, where kube-proxy has the first.
  port: 0
  # Also moves the port from 127.0.0.1 to the node's address. It needs the Prometheus operator, as do the alerts.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# Replaces the agents by pods that take everything of Tidegate's off their nodes.
cleanup: false

# No memory limit: the maps are charged to the pod that made them.
resources:
  requests:
    cpu: 100m
    memory: 192Mi
priorityClassName: system-node-critical
maxSurge: 10%
# As in a DaemonSet. The default is a rolling update by maxSurge.
updateStrategy: {}
minReadySeconds: 0
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podLabels: {}
podAnnotations: {}
