# A deleted pod's address goes to a new pod. The live pod's labels decide, whichever event comes first.
steps:
  - pods:
      server: {node: a}
      first: {node: b, number: 50, labels: {role: friend}}
    policies:
      friends-only:
        podSelector: {}
        ingress: [{from: [{podSelector: {matchLabels: {role: friend}}}]}]
      open-second: {podSelector: {matchLabels: {name: second}}, ingress: [{}]}
    expect:
      - first -> server:80 = server
      - server -> first:80 = dropped
  # The new pod comes while the old one's object is still there.
  - pods:
      first: {node: b, number: 50, labels: {role: friend}, terminated: true}
      second: {node: b, number: 50}
    expect:
      - second -> server:80 = dropped
      - server -> second:80 = second
  # The late deletion takes nothing from the new pod.
  - pods: {first: null}
    expect:
      - second -> server:80 = dropped
      - server -> second:80 = second
  # The old pod goes first.
  - pods:
      second: null
      third: {node: b, number: 50, labels: {role: friend}}
    expect:
      - third -> server:80 = server
      - server -> third:80 = dropped
