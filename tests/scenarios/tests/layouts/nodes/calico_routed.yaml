# Calico without an overlay: BGP brings a route to the other node's block.
steps:
  - use: one-card
  - use: calico mtu=1500
  - node: ip+ route add 10.1.$PEER.0/24 via 10.0.0.1$PEER proto bird
