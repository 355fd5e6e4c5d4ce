# The node's address is on a VLAN, and its card has none.
guest: true
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - wire per node: |
      ip link set port0-$N nomaster
      ip link add link port0-$N name tagged-$N up master switch0 type vlan id 100
  - node: ip link add link eth0 name eth0.100 up type vlan id 100
  - use: address device=eth0.100
  - use: routed-pods
