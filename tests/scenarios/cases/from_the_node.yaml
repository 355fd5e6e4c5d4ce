# The node's own processes get the Cluster set under an external `Local` policy.
steps:
  - pods:
      near: {node: a}
      far: {node: b}
    services:
      local: {type: NodePort, backends: [near]}
      remote: {type: LoadBalancer, backends: [far], spec: {externalTrafficPolicy: Local}}
      itself: {backends: [node-a]}
      empty: {}
    expect:
      - node-a -> local:80 = near from gateway-a
      - node-a -> local@node-a:80 = near from gateway-a
      - node-a -> remote:80 = far from node-a
      - node-a -> remote@lb:80 = far from node-a
      - node-a -> remote@node-a:80 = far from node-a
      - node-a -> itself:80 = node-a:8080
      - node-a -> empty:80/tcp = refused
