# An air-gapped node: it has routes to the networks that it knows, and none to the Services.
unanswered:
  # Netfilter sees the node's own connection only once it has a route.
  - node-a>|node-b> clusterip|balancer|external
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - node: |
      ip+ address add 10.0.0.1$N/24 dev eth0
      ip+ route add 198.51.100.0/24 via 10.0.0.1
  - use: routed-pods
