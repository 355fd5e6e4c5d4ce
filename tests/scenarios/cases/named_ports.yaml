# A port's name is resolved on each destination pod, for ingress and for egress.
steps:
  - pods:
      client: {node: a}
      low: {node: a, ports: {http: 80}}
      high: {node: b, ports: {http: 8080}}
      none: {node: b, ports: {admin: 80}}
    policies:
      http: {podSelector: {}, ingress: [{ports: [{port: http}]}]}
    expect: &by-name
      - client -> low:80/tcp = low
      - client -> low:80/udp = dropped
      - client -> low:8080 = dropped
      - client -> high:8080/tcp = high
      - client -> high:80 = dropped
      - client -> none:80 = dropped
      - client -> none:8080 = dropped
  - policies:
      http: {podSelector: {}, policyTypes: [Egress], egress: [{ports: [{port: http}]}]}
    expect: *by-name
