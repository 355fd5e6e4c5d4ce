# Egress policy sees the backend and its target port, not the Service's address and port.
steps:
  - pods:
      client: {node: a}
      near: {node: a, labels: {app: web}}
      far: {node: b, labels: {app: web}}
      other: {node: b}
    services:
      web: {ports: ["80:8080", "8080:81"], backends: [near, far]}
      elsewhere: {backends: [other]}
    policies:
      to-web:
        podSelector: {matchLabels: {name: client}}
        policyTypes: [Egress]
        egress:
          - to: [{podSelector: {matchLabels: {app: web}}}]
            ports: [{port: 8080}, {port: 8080, protocol: UDP}]
    expect:
      - client -> web:80 = near:8080 far:8080
      - client -> web:8080 = dropped
      - client -> elsewhere:80 = dropped
