# The card has the node's address, and also carries a VLAN with a second subnet.
guest: true
side_host: true
second_addresses: [172.16.0.11, 172.16.0.12]
steps:
  - use: one-card
  - wire: ip link add switch1 up type bridge mcast_snooping 0
  - wire per node: ip link add link port0-$N name tagged-$N up master switch1 type vlan id 4000
  - node: ip link add link eth0 name eth0.4000 up type vlan id 4000
  - use: side switch=switch1 device=eth0.4000
  - use: routed-pods
