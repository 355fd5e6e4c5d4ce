# The routes to other nodes' pods have a smaller MTU than any device, so a sender must learn it.
steps:
  - use: one-card
  - use: routed-pods
  - node: ip+ route replace 10.1.$PEER.0/24 via 10.0.0.1$PEER mtu 1300
