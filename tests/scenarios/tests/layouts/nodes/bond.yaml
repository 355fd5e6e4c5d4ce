# The node's address is on a bond of two cards, one of them in reserve.
guest: true
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - use: card card=1 switch=switch0
  - node: |
      ip link add uplink type bond mode active-backup miimon 100
      ip link set eth0 down
      ip link set eth1 down
      ip link set eth0 master uplink
      ip link set eth1 master uplink
      ip link set uplink up
  - use: address device=uplink
  - use: routed-pods
