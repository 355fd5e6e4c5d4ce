# Two servers that only `client` and hosts on the wire may ask, and a Service whose backend is no pod.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: no-strangers}
spec:
  podSelector: {matchLabels: {app: web}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: client}}
        - ipBlock: {cidr: 192.168.100.0/24}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: confined}
spec:
  podSelector: {matchLabels: {app: confined}}
  policyTypes: [Egress]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  clusterIP: 10.96.0.10
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080, nodePort: 30080}]
---
apiVersion: v1
kind: Service
metadata: {name: far}
spec:
  type: NodePort
  clusterIP: 10.96.0.11
  ports: [{port: 80, nodePort: 30081}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: far, labels: {kubernetes.io/service-name: far}}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [192.168.100.2]}]
