apiVersion: v1
kind: PodList
items:
- metadata: {name: client, namespace: shop, labels: {app: client}}
  spec: {nodeName: node-a}
  status: {podIPs: [{ip: 10.244.1.1}, {ip: "fd00::1"}]}
- metadata: {name: stranger, namespace: shop}
  spec: {nodeName: node-b}
  status: {podIP: 10.244.2.9}
- metadata: {name: web-1, namespace: shop, labels: {app: web}}
  spec: {nodeName: node-a, containers: [{name: web, ports: [{name: http, containerPort: 8080}]}]}
  status: {podIP: 10.244.1.2}
- metadata: {name: web-2, namespace: shop, labels: {app: web}}
  spec: {nodeName: node-b, containers: [{name: web, ports: [{name: http, containerPort: 8080}]}]}
  status: {podIPs: [{ip: "fd00::2"}, {ip: 10.244.2.2}]}
- metadata: {name: monitor, namespace: shop, labels: {app: client}}
  spec: {nodeName: node-a, hostNetwork: true}
  status: {hostIP: 192.168.0.1}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  clusterIP: 10.96.0.10
  ports:
  - {port: 80, targetPort: http}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web-1, namespace: shop, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports:
- port: 8080
endpoints:
- {addresses: [10.244.1.2], nodeName: node-a}
- {addresses: [10.244.2.2], nodeName: node-b}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web, namespace: shop}
spec:
  podSelector:
    matchLabels: {app: web}
  ingress:
  - from:
    - ipBlock: {cidr: 203.0.113.0/24, except: [203.0.113.128/25]}
  - from:
    - podSelector:
        matchLabels: {app: client}
    ports:
    - port: http
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: client, namespace: shop}
spec:
  podSelector:
    matchLabels: {app: client}
  policyTypes: [Egress]
  egress:
  - to:
    - podSelector:
        matchLabels: {app: web}
    ports:
    - port: 8080
