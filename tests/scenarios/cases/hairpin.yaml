# A pod reaches itself through its Service, under deny-all too.
steps:
  - pods:
      pod: {node: a}
      neighbour: {node: a}
    services:
      self: {backends: [pod]}
    expect:
      - pod -> self:80 = pod:8080 from gateway-a
  - policies:
      deny-all: {podSelector: {matchLabels: {name: pod}}, policyTypes: [Ingress, Egress]}
    expect:
      - pod -> self:80 = pod:8080
      - neighbour -> self:80 = dropped
