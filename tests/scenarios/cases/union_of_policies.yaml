# One policy has only peers, another only ports: that peer on any port, and anyone on those ports.
steps:
  - pods:
      server: {node: a}
      friend: {node: b}
      stranger: {node: b}
      client: {node: a}
    policies:
      in-1: &from-friend
        podSelector: {matchLabels: {name: server}}
        ingress: [{from: [{podSelector: {matchLabels: {name: friend}}}]}]
      in-2: &on-80
        podSelector: {matchLabels: {name: server}}
        ingress: [{ports: [{port: 80}]}]
      out-1: &to-friend
        podSelector: {matchLabels: {name: client}}
        policyTypes: [Egress]
        egress: [{to: [{podSelector: {matchLabels: {name: friend}}}]}]
      out-2: &to-80
        podSelector: {matchLabels: {name: client}}
        policyTypes: [Egress]
        egress: [{ports: [{port: 80}]}]
    expect: &union
      - friend -> server:81 = server
      - stranger -> server:80/tcp = server
      - outside -> server:80/tcp = server
      - stranger -> server:80/udp = dropped
      - stranger -> server:81 = dropped
      - client -> friend:81 = friend
      - client -> stranger:80/tcp = stranger
      - client -> stranger:81 = dropped
  - policies: {in-1: *on-80, in-2: *from-friend, out-1: *to-80, out-2: *to-friend}
    expect: *union
  - policies:
      deny-all:
        podSelector: {matchExpressions: [{key: name, operator: In, values: [server, client]}]}
        policyTypes: [Ingress, Egress]
    expect: *union
