# The outside client's route to load balancer addresses leads to node a.
steps:
  - pods:
      client: {node: b}
      web-a: {node: a}
      web-b: {node: b}
    services:
      local: {type: LoadBalancer, backends: [web-a]}
      remote: {type: LoadBalancer, backends: [web-b]}
      both: {type: LoadBalancer, backends: [web-a, web-b]}
    expect:
      - outside -> remote@lb:80 = web-b:8080 from node-a
      - outside -> local@lb:80 = web-a:8080 from gateway-a
      - outside -> both@lb:80 = web-a web-b
      - outside -> both@node-b:80 = web-a web-b
      - client -> both@lb:80 = web-a web-b
      - outside -> both@lb:81 = ignored
  - services: {both: null}
    expect:
      - outside -> both@lb:80 = ignored
      - client -> both:80 = ignored
      - outside -> remote@lb:80 = web-b
