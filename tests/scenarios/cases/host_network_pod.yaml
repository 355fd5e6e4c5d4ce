# Selecting a hostNetwork pod isolates nothing, and gives its node's address no rights.
steps:
  - pods:
      daemon: {node: b, hostNetwork: true, labels: {role: monitor}}
      monitor: {node: b, labels: {role: monitor}}
      server: {node: a}
      client: {node: b}
    policies:
      isolate-daemon: {podSelector: {matchLabels: {name: daemon}}, policyTypes: [Ingress, Egress]}
      monitors:
        podSelector: {matchLabels: {name: server}}
        ingress: [{from: [{podSelector: {matchLabels: {role: monitor}}}]}]
    expect:
      - outside -> node-b:80 = node-b
      - client -> node-b:80 = node-b
      - node-b -> outside:80 = outside
      - node-b -> client:80 = client
      - monitor -> server:80 = server
      - node-b -> server:80 = dropped
