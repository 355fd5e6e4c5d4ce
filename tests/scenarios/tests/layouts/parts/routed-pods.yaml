# The simplest pod network, on a strict node.
- use: ptp mtu=1500
- use: strict
- node: ip+ route add 10.1.$PEER.0/24 via 10.0.0.1$PEER
