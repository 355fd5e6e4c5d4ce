# A block of the family that the cluster lacks matches nothing, and all else is programmed.
singleStack: true
steps:
  - pods:
      server: {node: a}
      friend: {node: b}
      stranger: {node: b}
    services:
      web: {backends: [server]}
    policies:
      mixed:
        podSelector: {matchLabels: {name: server}}
        ingress:
          - from: [{foreignBlock: {cidr: 0.0.0.0/0}}]
          - from: [{foreignBlock: {cidr: 10.0.0.0/8}}, {podSelector: {matchLabels: {name: friend}}}]
    expect:
      - friend -> web:80 = server
      - stranger -> web:80 = dropped
      - outside -> server:80 = dropped
