# An address in two slices has one share, which the run in memory sees as one slot. It outlives either slice.
steps:
  - pods:
      client: {node: a}
      twice: {node: b}
      once: {node: b}
    services:
      web: {}
    slices:
      first: {service: web, backends: [twice]}
      second: {service: web, backends: [twice, once]}
    expect:
      - client -> web:80 = twice once
  - slices: {second: null}
    expect:
      - client -> web:80 = twice
