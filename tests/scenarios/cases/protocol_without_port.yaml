# A protocol with no port number means every port of that protocol, and no other protocol.
steps:
  - pods:
      client: {node: a}
      server: {node: b}
    policies:
      udp: {podSelector: {}, ingress: [{ports: [{protocol: UDP}]}]}
    expect:
      - client -> server:53/udp = server
      - client -> server:8080/udp = server
      - client -> server:53/tcp = dropped
      - client -> server:8080/tcp = dropped
