# A second card, with no default route and no address that the Node lists. A client and a backend are behind it.
side_host: true
second_addresses: [172.16.0.11, 172.16.0.12]
steps:
  - use: one-card
  - wire: ip link add switch1 up type bridge mcast_snooping 0
  - use: card card=1 switch=switch1
  - use: side switch=switch1 device=eth1
  - use: routed-pods
