# With `policyTypes: [Egress]`, an `ingress` section neither isolates nor allows.
steps:
  - pods:
      server: {node: a}
      friend: {node: b}
      stranger: {node: b}
    policies:
      egress-only:
        podSelector: {matchLabels: {name: server}}
        policyTypes: [Egress]
        ingress: [{from: [{podSelector: {matchLabels: {name: friend}}}]}]
    expect:
      - stranger -> server:80 = server
      - server -> friend:80 = dropped
  - policies:
      deny-ingress: {podSelector: {matchLabels: {name: server}}}
    expect:
      - friend -> server:80 = dropped
