# The internal policy governs the ClusterIP, the external one every other address.
steps:
  - pods:
      client-a: {node: a}
      client-b: {node: b}
      web-a: {node: a}
      web-b: {node: b}
    services:
      inner: {type: NodePort, backends: [web-b], spec: {internalTrafficPolicy: Local}}
      outer: {type: LoadBalancer, backends: [web-b], spec: {externalTrafficPolicy: Local}}
      both: {type: LoadBalancer, externalIp: true, backends: [web-a, web-b], spec: {externalTrafficPolicy: Local}}
    expect:
      - client-a -> inner:80 = stranded
      - client-b -> inner:80 = web-b from client-b
      - outside -> inner@node-a:80 = web-b from node-a
      - outside -> outer@lb:80 = stranded
      - outside -> outer@node-b:80 = web-b from outside
      - client-a -> outer@lb:80 = web-b from client-a
      - outside -> both@lb:80 = web-a from outside
      - outside -> both@external:80 = web-a from outside
      - client-a -> both@lb:80 = web-a web-b from client-a
