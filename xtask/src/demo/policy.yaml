apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: no-strangers}
spec:
  podSelector: {matchLabels: {app: web}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: client}}
        - ipBlock: {cidr: 192.168.100.0/24}
