# A NodePort answers on every node. The backend sees the address of the interface that the packet left by.
steps:
  - pods:
      client: {node: a}
      web-a: {node: a}
      web-b: {node: b}
    outside: {distant: 198.51.100.7}
    services:
      one: {type: NodePort, backends: [web-b]}
      both: {type: NodePort, backends: [web-a, web-b]}
    expect:
      - outside -> one@node-a:80 = web-b:8080 from node-a
      - distant -> one@node-a:80 = web-b:8080 from node-a
      - outside -> one@node-b:80 = web-b:8080 from gateway-b
      - outside -> both@node-a:80 = web-a web-b
      - outside -> both@node-b:80 = web-a web-b
      - client -> both@node-a:80 = web-a web-b
      - client -> both@node-b:80 = web-a web-b
      - outside -> node-a:80 = node-a from outside
