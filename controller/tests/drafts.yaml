# A folder of manifests as it is before any cluster has seen it.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
      - name: web
        ports:
        - {name: http, containerPort: 8080}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: report, namespace: shop}
spec:
  jobTemplate:
    spec:
      template:
        metadata:
          labels: {app: report}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  selector: {app: web}
  ports:
  - {port: 80, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web, namespace: shop}
spec:
  podSelector:
    matchLabels: {app: web}
  ingress:
  - from:
    - podSelector:
        matchLabels: {app: report}
    ports:
    - port: http
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: guard}
spec:
  tier: Admin
  priority: 10
  subject:
    namespaces: {}
  egress:
  - name: own-pods
    action: Pass
    to:
    - namespaces: {}
  - name: no-mail
    action: Deny
    to:
    - networks: [0.0.0.0/0, "::/0"]
    protocols:
    - tcp:
        destinationPort: {number: 25}
