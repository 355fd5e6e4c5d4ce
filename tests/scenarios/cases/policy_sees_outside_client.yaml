# On the node that masquerades it, ingress policy sees an outside client's own address. Further on, the node's.
steps:
  - pods:
      server: {node: a}
    outside: {trusted: 198.51.100.7}
    services:
      web: {type: NodePort, backends: [server]}
    policies:
      trusted: {podSelector: {}, ingress: [{from: [{ipBlock: {cidr: trusted}}]}]}
    expect:
      - trusted -> web@node-a:80 = server
      - outside -> web@node-a:80 = dropped
      - trusted -> web@node-b:80 = dropped
