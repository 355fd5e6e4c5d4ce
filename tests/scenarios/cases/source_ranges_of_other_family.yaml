# A family for which a Service lists no range is open to all.
steps:
  - pods:
      server: {node: b}
    services:
      web: {type: LoadBalancer, backends: [server], rangeFamily: 6, sourceRanges: [192.0.2.0/24]}
    expect:
      - outside -> web@lb:80 in 4 = server
      - outside -> web@lb:80 in 6 = filtered
