# A change of labels, on a pod or its namespace, changes what a policy allows.
steps:
  - pods:
      server: {node: a}
      team/client: {node: b, labels: {role: reader}}
    namespaces: {team: {trusted: "true"}}
    policies:
      readers:
        podSelector: {}
        ingress:
          - from: [{namespaceSelector: {matchLabels: {trusted: "true"}}, podSelector: {matchLabels: {role: reader}}}]
    expect:
      - team/client -> server:80 = server
  - namespaces: {team: {}}
    expect:
      - team/client -> server:80 = dropped
  - namespaces: {team: {trusted: "true"}}
    pods: {team/client: {node: b, labels: {role: guest}}}
    expect:
      - team/client -> server:80 = dropped
