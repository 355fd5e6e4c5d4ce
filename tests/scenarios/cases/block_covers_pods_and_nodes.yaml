# An `ipBlock` matches a pod's or a node's address like any other.
steps:
  - pods:
      pod: {node: a}
      neighbour: {node: a}
      remote: {node: b}
    policies:
      blocks:
        podSelector: {matchLabels: {name: pod}}
        ingress: [{from: &blocks [{ipBlock: {cidr: 10.244.2.0/24}}, {ipBlock: {cidr: node-b}}]}]
        egress: [{to: *blocks}]
    expect:
      - remote -> pod:80 = pod
      - node-b -> pod:80 = pod
      - neighbour -> pod:80 = dropped
      - outside -> pod:80 = dropped
      - pod -> remote:80 = remote
      - pod -> node-b:80 = node-b
      - pod -> neighbour:80 = dropped
