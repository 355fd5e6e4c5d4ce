# The health check port's 503 for this state is in tests/lab/differential/controller_manager.rs.
steps:
  - pods:
      client: {node: a}
      web-a: {node: a}
      web-b: {node: b}
    services:
      web: {type: LoadBalancer, backends: [web-a terminating, web-b], spec: {externalTrafficPolicy: Local}}
    expect:
      - outside -> web@lb:80 = web-a from outside
      - outside -> web@node-a:80 = web-a from outside
      - client -> web:80 = web-b
  - services:
      web: {type: LoadBalancer, backends: [web-a stopped, web-b], spec: {externalTrafficPolicy: Local}}
    expect:
      - outside -> web@lb:80 = stranded
