# As on GCE and Hetzner: the node's address is a /32, and all else, the other node included, is behind the gateway.
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - router per node: ip+ route add 10.1.$N.0/24 via 10.0.0.1$N
  - use: all-by-router
  - node: |
      ip+ address add 10.0.0.1$N/32 dev eth0
      ip+ route add 0.0.0.0/0 via 10.0.0.1 dev eth0 onlink
  - use: ptp mtu=1500
  - use: strict
