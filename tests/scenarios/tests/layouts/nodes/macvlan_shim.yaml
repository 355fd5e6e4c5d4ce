# A macvlan of the node's own on its card, with a second address in the same subnet, as for reaching macvlan pods.
second_addresses: [10.0.0.21, 10.0.0.22]
steps:
  - use: outside
  - wire per node: ip link add port0-$N up master switch0 type veth peer name eth0 netns @node
  - node: ip link set eth0 up
  - use: address device=eth0
  - use: ptp mtu=1500
  - node: |
      ip+ route add 10.1.$PEER.0/24 via 10.0.0.1$PEER
      ip link add link eth0 name shim up type macvlan mode bridge
      ip+ address add 10.0.0.2$N/24 dev shim metric 2000
