apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {webhook: {enabled: false}, x509: {clientCAFile: /etc/kubernetes/ca.crt}}
authorization: {mode: AlwaysAllow}
cgroupDriver: systemd
clusterDNS: [10.96.0.2]
clusterDomain: cluster.local
evictionHard: {memory.available: 10Mi}
makeIPTablesUtilChains: false
runtimeRequestTimeout: 5m
