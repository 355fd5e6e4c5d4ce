# UDP from one fixed port, while the endpoints go from 1 to 0 to 1. kube-proxy goes on sending to the one that left.
unlikeKubeProxy: true
steps:
  - pods:
      client: {node: a}
      first: {node: a}
      second: {node: b}
    services:
      dns: {type: NodePort, backends: [first]}
    expect:
      - client -> dns:80/udp on inner = first
      - outside -> dns@node-a:80/udp on outer = first
  - services:
      dns: {type: NodePort, backends: []}
    expect:
      - client -> dns:80/udp on inner = refused
      - outside -> dns@node-a:80/udp on outer = refused
  - services:
      dns: {type: NodePort, backends: [second]}
    expect:
      - client -> dns:80/udp on inner = second
      - outside -> dns@node-a:80/udp on outer = second
