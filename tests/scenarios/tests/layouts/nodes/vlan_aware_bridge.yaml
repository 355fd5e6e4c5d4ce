# The card is a trunk of a bridge that filters VLANs. The node's address is on a veth, whose other end is an access port.
guest: true
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - wire per node: |
      ip link set port0-$N nomaster
      ip link add link port0-$N name tagged-$N up master switch0 type vlan id 21
  - node: |
      ip link add br0 up type bridge vlan_filtering 1 mcast_snooping 0
      ip link set eth0 master br0
      ip link add access up master br0 type veth peer name uplink
      ip link set uplink up
      bridge vlan add dev eth0 vid 21
      bridge vlan add dev access vid 21 pvid untagged
  # The node's reverse path rule would drop its own frames on the bridge.
  - node: sysctl net.bridge.bridge-nf-call-ip6tables=0
  - use: address device=uplink
  - use: routed-pods
