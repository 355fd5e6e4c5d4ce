# `except` narrows its own peer. Another policy may still allow part of the hole.
steps:
  - pods:
      pod: {node: a}
    outside: {wide: 10.2.0.1, hole: 10.1.3.3, island: 10.1.2.3}
    policies:
      wide:
        podSelector: {}
        ingress: [{from: &wide [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}}]}]
        egress: [{to: *wide}]
      island:
        podSelector: {}
        ingress: [{from: &island [{ipBlock: {cidr: 10.1.2.0/24}}]}]
        egress: [{to: *island}]
    expect:
      - wide -> pod:80 = pod
      - island -> pod:80 = pod
      - hole -> pod:80 = dropped
      - outside -> pod:80 = dropped
      - pod -> wide:80 = wide
      - pod -> island:80 = island
      - pod -> hole:80 = dropped
