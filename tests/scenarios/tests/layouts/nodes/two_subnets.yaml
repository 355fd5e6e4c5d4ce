# Two subnets on one card. Masquerade must choose the address that fits the next hop.
side_host: true
second_addresses: [172.16.0.11, 172.16.0.12]
steps:
  - use: one-card
  - use: side switch=switch0 device=eth0
  - use: routed-pods
