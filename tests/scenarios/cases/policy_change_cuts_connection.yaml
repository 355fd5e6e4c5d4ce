# A connection that a new policy denies is cut, whichever end speaks next. Others carry on.
steps:
  - pods:
      friend: {node: a}
      stranger: {node: a}
      leaver: {node: b}
      server: {node: b}
      other: {node: a}
    services:
      web: {backends: [server]}
    expect:
      - friend -> web:80 on kept = server
      - stranger -> web:80 on cut = server
      - stranger -> web:80/tcp on idle = server
      - leaver -> other:80 on outgoing = other
  - policies:
      friends-only:
        podSelector: {matchLabels: {name: server}}
        ingress: [{from: [{podSelector: {matchLabels: {name: friend}}}]}]
      no-egress: {podSelector: {matchLabels: {name: leaver}}, policyTypes: [Egress]}
    expect:
      - friend -> web:80 on kept = server
      - stranger -> web:80 on cut = dropped
      - stranger <- web:80/tcp on idle = dropped
      - leaver -> other:80 on outgoing = dropped
  - policies: {friends-only: null, no-egress: null}
    expect:
      - stranger -> web:80 = server
      - leaver -> other:80 = other
