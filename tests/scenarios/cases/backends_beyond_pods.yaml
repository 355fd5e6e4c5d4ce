# A backend may be a node, as for the `kubernetes` Service, or an address outside the cluster.
steps:
  - pods:
      client: {node: a}
    outside: {database: 198.51.100.8}
    services:
      here: {type: NodePort, backends: [node-a]}
      there: {type: NodePort, backends: [node-b]}
      beyond: {type: NodePort, externalIp: true, backends: [database]}
    expect:
      - client -> here:80 = node-a:8080 from client
      - client -> there:80 = node-b:8080 from client
      - client -> beyond:80 = database:8080 from client
      - outside -> here@node-a:80 = node-a:8080 from outside
      - outside -> there@node-a:80 = node-b:8080 from node-a
      - outside -> beyond@external:80 = database:8080 from node-a
