# An overlay on Geneve.
guest: true
steps:
  - use: one-card
  - use: ptp mtu=1450
  - use: strict
  - node: |
      ip link add geneve0 up mtu 1450 type geneve id 1 remote 10.0.0.1$PEER
      ip+ address add 10.1.$N.0/32 dev geneve0
      ip+ route add 10.1.$PEER.0/24 via 10.1.$PEER.0 dev geneve0 onlink
