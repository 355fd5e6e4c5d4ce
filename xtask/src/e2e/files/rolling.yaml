# Two servers that are replaced under load. Each answers with its pod's name.
apiVersion: apps/v1
kind: Deployment
metadata: {name: rolling}
spec:
  replicas: 2
  selector: {matchLabels: {app: rolling}}
  template:
    metadata: {labels: {app: rolling}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 20
      containers:
        - name: main
          image: localhost/busybox:lab
          args: [nc, -ll, -p, "8080", -e, busybox, sh, -c, "while read -r line; do echo $HOSTNAME 8080 0.0.0.0:0; done"]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 5, timeoutSeconds: 10}
          lifecycle: {preStop: {sleep: {seconds: 15}}}
---
apiVersion: v1
kind: Service
metadata: {name: rolling}
spec:
  type: NodePort
  selector: {app: rolling}
  ports: [{port: 80, targetPort: 8080, nodePort: 30082}]
