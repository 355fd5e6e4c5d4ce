apiVersion: v2
name: tidegate
description: An eBPF/XDP dataplane for Kubernetes Services and NetworkPolicy
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
