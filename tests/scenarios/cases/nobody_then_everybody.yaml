# A selector that matches no pod allows nobody. An empty `from` allows everybody.
steps:
  - pods:
      client: {node: b}
      server: {node: a}
    policies:
      peers: {podSelector: {}, ingress: [{from: [{podSelector: {matchLabels: {name: absent}}}]}]}
    expect:
      - client -> server:80 = dropped
      - outside -> server:80 = dropped
  - policies:
      peers: {podSelector: {}, ingress: [{from: []}]}
    expect:
      - client -> server:80 = server
      - outside -> server:80 = server
