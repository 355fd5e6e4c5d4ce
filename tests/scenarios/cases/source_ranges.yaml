# Source ranges guard the load balancer's address alone, against pods too.
steps:
  - pods:
      client: {node: a}
      server: {node: b}
    outside: {friend: 198.51.100.7}
    services:
      web: {type: LoadBalancer, externalIp: true, backends: [server], sourceRanges: [" 198.51.100.0/24 ", 192.0.2.0/24]}
    expect:
      - friend -> web@lb:80 = server
      - outside -> web@lb:80 = filtered
      - client -> web@lb:80 = filtered
      - outside -> web@node-a:80 = server
      - outside -> web@external:80 = server
      - client -> web:80 = server
  - services:
      web: {type: LoadBalancer, backends: [server], sourceRanges: [outside]}
    expect:
      - friend -> web@lb:80 = filtered
      - outside -> web@lb:80 = server
  - services:
      web: {type: LoadBalancer, backends: [], sourceRanges: [outside]}
    expect:
      - friend -> web@lb:80 = refused
