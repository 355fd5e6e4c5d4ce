# kind: the node is a container, so its uplink is a veth. The `ptp` plugin, and routes by node address.
steps:
  - use: outside
  - wire per node: ip link add port0-$N up master switch0 type veth peer name eth0 netns @node
  - node: ip link set eth0 up
  - use: address device=eth0
  - use: ptp mtu=1500
  - node: ip+ route add 10.1.$PEER.0/24 via 10.0.0.1$PEER
