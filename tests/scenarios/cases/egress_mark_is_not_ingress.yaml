# On one node, the source's egress allows and the destination's ingress does not. And the other way round.
steps:
  - pods:
      client: {node: a}
      server: {node: a}
    services:
      web: {ports: ["80:80"], backends: [server]}
    policies:
      egress: {podSelector: {matchLabels: {name: client}}, policyTypes: [Egress], egress: [{ports: [{port: 80}, {port: 8080}]}]}
      ingress: {podSelector: {matchLabels: {name: server}}, ingress: [{ports: [{port: 81}, {port: 8080}]}]}
    expect:
      - client -> server:80/tcp = dropped
      - client -> web:80/tcp = dropped
      - client -> server:81/tcp = dropped
      - client -> server:8080/tcp = server
