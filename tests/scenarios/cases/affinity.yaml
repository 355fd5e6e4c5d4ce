steps:
  - pods:
      client: {node: a}
      one: {node: a}
      two: {node: b}
      three: {node: b}
    services:
      web: {type: NodePort, spec: {sessionAffinity: ClientIP}}
    slices:
      web: {service: web, backends: [one]}
    expect:
      - client -> web:80 = one
  - slices:
      web: {service: web, backends: [one, two, three]}
    expect:
      - client -> web:80 = one of one two three
      - outside -> web@node-a:80 = one of one two three
  - slices:
      web: {service: web, backends: [one terminating, two, three]}
    expect:
      - client -> web:80 = one of two three
