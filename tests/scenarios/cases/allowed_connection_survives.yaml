# A policy isolates both ends of open connections, but allows them: they live on, whichever end speaks first.
steps:
  - pods:
      client: {node: a}
      near: {node: a}
      far: {node: b}
    services:
      web: {backends: [far]}
    expect:
      - client -> near:80 on near-1 = near
      - client -> near:80/tcp on near-2 = near
      - client -> web:80 on far-1 = far
      - client -> web:80/tcp on far-2 = far
  - policies:
      deny-all: {podSelector: {}, policyTypes: [Ingress, Egress]}
      egress: {podSelector: {matchLabels: {name: client}}, policyTypes: [Egress], egress: [{to: [{podSelector: {}}]}]}
      ingress: {podSelector: {}, ingress: [{from: [{podSelector: {matchLabels: {name: client}}}]}]}
    expect:
      - client -> near:80 on near-1 = near
      - client <- near:80/tcp on near-2 = near
      - client -> near:80/tcp on near-2 = near
      - client -> web:80 on far-1 = far
      - client <- web:80/tcp on far-2 = far
      - client -> web:80/tcp on far-2 = far
      - far -> client:80 = dropped
