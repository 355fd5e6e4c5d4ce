# A ClusterIP reaches backends on either node, spreads over all of them, and keeps the pod's address.
steps:
  - pods:
      client: {node: a}
      near: {node: a}
      far-1: {node: b}
      far-2: {node: b}
    services:
      local: {backends: [near]}
      remote: {backends: [far-1]}
      web: {backends: [near, far-1, far-2]}
    expect:
      - client -> local:80 = near:8080 from client
      - client -> remote:80 = far-1:8080 from client
      - client -> web:80 = near far-1 far-2 from client
      - client -> far-1:80 = far-1 from client
      - client -> outside:80 = outside from client
