# `NotIn` alone selects the pods of the other namespaces, and never an outside address.
steps:
  - pods:
      server: {node: a}
      staging/client: {node: b}
      unlabelled/client: {node: b}
      banned/client: {node: b}
    namespaces: {staging: {tier: staging}, banned: {tier: banned}}
    policies:
      not-banned:
        podSelector: {}
        ingress: [{from: [{namespaceSelector: {matchExpressions: [{key: tier, operator: NotIn, values: [banned]}]}}]}]
    expect:
      - staging/client -> server:80 = server
      - unlabelled/client -> server:80 = server
      - banned/client -> server:80 = dropped
      - outside -> server:80 = dropped
      - node-b -> server:80 = dropped
