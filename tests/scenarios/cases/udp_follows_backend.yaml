# UDP from one fixed port: the very next datagram reaches a live backend.
steps:
  - pods:
      client: {node: a}
      old: {node: b}
      new: {node: a}
    services:
      dns: {type: NodePort, backends: [old]}
    expect:
      - client -> dns:80/udp on inner = old
      - outside -> dns@node-a:80/udp on outer = old
  - services:
      dns: {type: NodePort, backends: [new]}
    expect:
      - client -> dns:80/udp on inner = new
      - outside -> dns@node-a:80/udp on outer = new
