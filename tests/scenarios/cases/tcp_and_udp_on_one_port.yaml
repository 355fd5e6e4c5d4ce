# One port number, with other backends and target ports for each protocol.
steps:
  - pods:
      client: {node: a}
      streams: {node: b}
      datagrams: {node: b}
    services:
      dns: {type: NodePort, ports: ["53:80/tcp", "53:81/udp"]}
    slices:
      tcp: {service: dns, ports: ["53:80/tcp"], backends: [streams]}
      udp: {service: dns, ports: ["53:81/udp"], backends: [datagrams]}
    expect:
      - client -> dns:53/tcp = streams:80
      - client -> dns:53/udp = datagrams:81
      - outside -> dns@node-a:53/tcp = streams:80
      - outside -> dns@node-a:53/udp = datagrams:81
  - slices: {tcp: null}
    expect:
      - client -> dns:53/tcp = refused
      - client -> dns:53/udp = datagrams:81
