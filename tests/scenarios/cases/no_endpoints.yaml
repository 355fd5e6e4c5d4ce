# A Service without a usable endpoint refuses, on every kind of address.
steps:
  - pods:
      client: {node: a}
      starting: {node: b}
    services:
      sliceless: {}
      web: {type: LoadBalancer, backends: [starting unready]}
    expect:
      - client -> sliceless:80 = refused
      - client -> web:80 = refused
      - client -> web@lb:80 = refused
      - outside -> web@node-a:80 = refused
      - outside -> web@lb:80 = refused
  - services:
      web: {type: LoadBalancer, backends: [starting]}
    expect:
      - client -> web:80 = starting
      - outside -> web@lb:80 = starting
